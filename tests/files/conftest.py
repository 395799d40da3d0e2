import numpy as np
import onnx
import onnxruntime
import pytest

TEXT = """
<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[n, 256] x) => (float[n, 256] y) <float[1] top = {0}, bool yes = {1}> {
    a = Add(x, top)
    attribute = Constant<value = float[1] {0}>()
    b = Add(a, attribute)
    c = If(yes) <
        then_branch = t () => (float[n, 256] p) <float[1] inner = {0}> { p = Add(b, inner) },
        else_branch = e () => (float[n, 256] q) { q = Neg(b) }>
    y = local.Shift(c)
}
<domain: "local", opset_import: ["": 18]>
Shift (u) => (v) { k = Constant<value = float[1] {0}>() v = Add(u, k) }
"""


@pytest.fixture
def write_model():
    """Write a model with a weight in each kind of place, dealt out to the data files named."""

    def write(path, *locations, scale=1):
        model = onnx.parser.parse_model(TEXT)
        graph = model.graph
        weights = [
            graph.initializer[0],
            graph.node[1].attribute[0].t,
            graph.node[3].attribute[0].g.initializer[0],
            model.functions[0].node[0].attribute[0].t,
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        for i, weight in enumerate(weights):
            weight.CopyFrom(onnx.numpy_helper.from_array(np.full(256, scale * 10**i, "float32"), weight.name))
            if locations:
                location = locations[i % len(locations)]
                with (path.parent / location).open("ab") as file:
                    file.write(b"\xff" * 12)
                    onnx.external_data_helper.set_external_data(weight, location, file.tell(), 1024)
                    file.write(weight.raw_data)
                weight.ClearField("raw_data")
        path.write_bytes(model.SerializeToString())
        return path

    return write


@pytest.fixture
def run():
    """Return the sum of such a model's weights, 1111 times its scale, as ONNX Runtime computes it."""

    def run(path):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (y,) = session.run(None, {"x": np.zeros((1, 256), "float32")})
        return np.unique(y).item()

    return run


@pytest.fixture
def hub_model(tmp_path, write_model):
    path = write_model(tmp_path / "snapshots/main/model.onnx", "model.onnx.data")
    (tmp_path / "blobs").mkdir()
    for i, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / f"blobs/{i}")
        file.symlink_to(f"../../blobs/{i}")
    return path
