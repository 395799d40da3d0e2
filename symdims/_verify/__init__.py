"""Run a model and its rewrite in ONNX Runtime, and compare them."""

from symdims._verify.checking import verify
from symdims._verify.inputs.feeds import read_feeds
from symdims._verify.result import Verification

__all__ = ["Verification", "read_feeds", "verify"]
