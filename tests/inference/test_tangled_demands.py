import onnx_ir as ir
import pytest

from symdims._algebra.condition import equals
from symdims._algebra.expr import minimum, product, symbol
from symdims._inference.scope import Scope
from symdims._inference.table import EquivalenceTable, SymbolSource


@pytest.mark.parametrize(("count", "is_learned"), [(2, True), (4, False)])
def test_a_product_of_many_sizes_that_may_be_copied_is_no_fact(count, is_learned):
    """A Reshape to computed sizes that may be 0 demands this. The prover would try every combination of cases."""
    table, names = EquivalenceTable(), [symbol(name) for name in "abcd"[:count]]
    for name in names:
        table.register(name, SymbolSource.INPUT)
    sizes = [name + 4 * (1 - minimum(name, 1)) for name in names]
    scope = Scope(table, allow_empty=True, tested=set())
    assert scope.demand((equals(product(sizes), product(names)),), ir.node("Reshape", []))
    assert bool(scope.facts) == is_learned
