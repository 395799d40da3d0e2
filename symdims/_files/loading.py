"""Load a model file."""

import os
from pathlib import Path

import onnx_ir as ir

from symdims._files.data_files import DataFiles
from symdims._files.errors import reporting
from symdims._files.formats import read_proto
from symdims._files.map_types import hide_maps
from symdims._files.sparse import densify
from symdims._files.stored_tensors import check_contents, stored_tensors
from symdims._files.tensor_slots import tensor_slots
from symdims._validation import from_proto


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a binary or text model. External data is checked but stays on disk; the graph's structure is not checked."""
    path = Path(path)
    with reporting("read", path):
        proto = read_proto(path)
        data = DataFiles(path)
        for tensor in stored_tensors(proto):
            if tensor.data_location == tensor.EXTERNAL:
                data.resolve(tensor)
            else:
                check_contents(tensor)
        densify(proto)
        hide_maps(proto.graph)
        model = from_proto(proto)
    if data.folder_of:
        for slot in tensor_slots(model):
            if isinstance(slot.tensor, ir.ExternalTensor):
                slot.tensor.base_dir = data.folder_of[os.fspath(slot.tensor.location)]
    return model
