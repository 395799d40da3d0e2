"""Carry map types, such as ZipMap's output, through onnx_ir, which has none, disguised as opaque types."""

from collections.abc import Iterator

import onnx

from symdims._graphs import MAP_DOMAIN


def has_maps(graph: onnx.GraphProto) -> bool:
    return any(element.HasField("map_type") for element in _element_types(graph))


def hide_maps(graph: onnx.GraphProto) -> None:
    for element in _element_types(graph):
        if element.HasField("map_type"):
            element.opaque_type.name = element.map_type.SerializeToString().hex()
            element.opaque_type.domain = MAP_DOMAIN


def restore_maps(graph: onnx.GraphProto) -> None:
    for element in _element_types(graph):
        if element.HasField("opaque_type") and element.opaque_type.domain == MAP_DOMAIN:
            element.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(element.opaque_type.name)))


def _element_types(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    for value in *graph.input, *graph.output, *graph.value_info:
        element = value.type
        while (kind := element.WhichOneof("value")) in ("sequence_type", "optional_type"):
            element = getattr(element, kind).elem_type
        yield element
