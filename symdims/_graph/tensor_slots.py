"""Find the places where an ir.Model holds tensors."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir


class TensorSlot(NamedTuple):
    """A slot holds one tensor, and `put` replaces it."""

    tensor: ir.TensorProtocol
    put: Callable[[ir.TensorProtocol], None]
    # A weight is an initializer or a Constant. Runtimes may not look for others in external data.
    is_weight: bool


def tensor_slots(model: ir.Model) -> Iterator[TensorSlot]:
    """Yield the initializers and tensor attributes of all graphs and functions."""
    bodies: list[ir.Graph | ir.Function] = [*model.functions.values(), model.graph]
    while bodies:
        body = bodies.pop()
        owners: list[ir.Node | ir.Function] = list(body)
        if isinstance(body, ir.Function):
            owners.append(body)  # Its attributes may have defaults.
        else:
            for value in body.initializers.values():
                if value.const_value is not None:
                    yield TensorSlot(value.const_value, functools.partial(setattr, value, "const_value"), True)
        for owner in owners:
            for name, attribute in owner.attributes.data.items():
                if attribute.value is None:
                    continue
                if attribute.type is ir.AttributeType.TENSOR:
                    is_constant = isinstance(owner, ir.Node) and owner.op_type == "Constant"
                    yield TensorSlot(attribute.value, functools.partial(_put, owner, attribute), is_constant)
                elif attribute.type is ir.AttributeType.TENSORS:
                    for index, tensor in enumerate(attribute.value):
                        yield TensorSlot(tensor, functools.partial(_put_item, owner, name, index), False)
                elif attribute.type is ir.AttributeType.GRAPH:
                    bodies.append(attribute.value)
                elif attribute.type is ir.AttributeType.GRAPHS:
                    bodies.extend(attribute.value)


def _put(owner: ir.Node | ir.Function, original: ir.Attr, tensor: ir.TensorProtocol) -> None:
    attribute = original
    if tensor is not original.value:
        attribute = ir.AttrTensor(original.name, tensor, original.doc_string)
    owner.attributes[original.name] = attribute


def _put_item(owner: ir.Node | ir.Function, name: str, index: int, tensor: ir.TensorProtocol) -> None:
    tensors = list(owner.attributes[name].value)
    tensors[index] = tensor
    owner.attributes[name] = ir.AttrTensors(name, tensors, owner.attributes[name].doc_string)
