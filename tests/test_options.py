import inspect

import pytest

import symdims
from tests.support import parse

MODEL = "g (float[n] x) => (float[n] y) { a = Identity(x) y = Neg(a) }"


@pytest.mark.parametrize("function", [symdims.infer, symdims.optimize])
def test_none_stands_for_the_default_of_every_option(function):
    _, *names = inspect.signature(function).parameters
    assert function(parse(MODEL), **dict.fromkeys(names)) == function(parse(MODEL))


@pytest.mark.parametrize("name", ["skip", "assume", "keep"])
def test_an_option_that_is_no_text_is_refused(name):
    with pytest.raises(symdims.SymdimsError):
        symdims.optimize(parse(MODEL), **{name: 5})
