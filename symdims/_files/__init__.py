"""Reading and writing model files."""

from symdims._files.loading import load
from symdims._files.saving import runnable_copy, save, save_text
from symdims._files.target import check_target

__all__ = ["check_target", "load", "runnable_copy", "save", "save_text"]
