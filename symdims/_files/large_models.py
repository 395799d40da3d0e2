"""Write a binary model whose large weights go straight from their tensors to the file.

Protobuf would first copy them into the message, and then into a buffer that it grows by doubling. That
takes longer than optimizing the model, and three times its size in memory.
"""

from collections.abc import Mapping
from typing import BinaryIO

import onnx
import onnx_ir as ir

_LENGTH_DELIMITED = 2  # This wire type is followed by a length and so many bytes.


def write_binary(proto: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol], file: BinaryIO) -> None:
    """Write `proto`, whose main graph lacks the contents of the initializers in `weights`. This takes `proto` apart."""
    starts = {}
    graph_length = 0
    for initializer in proto.graph.initializer:
        start = initializer.SerializeToString()
        content_length = 0
        if initializer.name in weights:
            content_length = weights[initializer.name].nbytes
            start += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, content_length)
        start = _field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + content_length) + start
        starts[initializer.name] = start
        graph_length += len(start) + content_length

    # The fields of a message may come in any order, so the graph goes last, and within it the initializers.
    proto.graph.ClearField("initializer")
    rest_of_graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    file.write(proto.SerializeToString())
    file.write(_field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, len(rest_of_graph) + graph_length))
    file.write(rest_of_graph)
    for name, start in starts.items():
        file.write(start)
        if name in weights:
            file.write(weights[name].tobytes())


def _field_start(number: int, length: int) -> bytes:
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    """Encode seven bits in each byte, the lowest first. The top bit says that another byte follows."""
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
