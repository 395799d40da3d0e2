"""Make a model take one dim piece by piece, and keep in a state what later pieces still read.

`reach` walks the model once. It gives each tensor along the dim a `Timeline`, and each node a
`Recipe`, or refuses. `step` then follows the recipes to build the step model, and `once` splits off
what no piece changes. A node that is parallel along the dim needs only its axis map. The other
modules hold the rules of the operators that mix along it, and importing them fills `RULES`.
"""

from symdims._transforms.stream import attention, positions, recurrences, signals, windows  # noqa: F401
