"""The memory that ONNX Runtime really takes, in a process of its own."""

import json
import subprocess
import sys

import onnx
import pytest

import symdims

SCRIPT = """
import json, sys, numpy, onnxruntime
def status(key):
    return 1024 * int(open("/proc/self/status").read().split(key + ":")[1].split()[0])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
rng, sizes, start = numpy.random.default_rng(0), json.loads(sys.argv[2]), status("VmRSS")
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
feed = {}
for given in session.get_inputs():
    shape, dtype = [sizes.get(dim, dim) for dim in given.shape], given.type[7:-1]
    feed[given.name] = rng.random(shape, "f4") if dtype == "float" else numpy.ones(shape, dtype)
for _ in range(2):
    session.run(None, feed)
print(status("VmHWM") - start)
"""


def share_of_budget(model, name, sizes, memory, folder, threads=1):
    """The resident peak of loading and two runs at the largest size that is said to fit."""
    sizes = {**sizes, name: symdims.analyze(model).largest(name, sizes, memory=memory)}
    onnx.save(model, folder / "m.onnx")
    command = [sys.executable, "-c", SCRIPT, folder / "m.onnx", json.dumps(sizes), str(threads)]
    return int(subprocess.check_output(command)) / memory


def about(size):
    """Two searches measure slightly different peaks, and each stops once it is near the budget."""
    return pytest.approx(size, rel=0.15)
