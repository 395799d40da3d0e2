"""All screens spell names, counts, shapes and long lists in these ways."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from symdims._cli.terminal import Row, Rows
from symdims._report.records import Cost, NodeRef, Shape

MAX_ROWS = 8
MAX_EXAMPLES = 3
_MAX_NAME = 44
_MAX_FORMULA = 200


def short(name: str, limit: int = _MAX_NAME) -> str:
    """Cut a long name at the front, since exporters put the telling part at the end."""
    if len(name) <= limit:
        return name
    tail = name[3 - limit :]
    if "/" in tail:
        tail = tail[tail.index("/") :]
    return f"...{tail}"


def some(items: Sequence[str], limit: int = MAX_EXAMPLES, separator: str = ", ") -> str:
    """Join the first items, and count the rest: "a, b and 3 more"."""
    text = separator.join(items[:limit])
    if len(items) > limit:
        text += f" and {len(items) - limit} more"
    return text


def tally(counts: Mapping[str, int]) -> str:
    """Spell counts as "Gelu x2, Attention x1"."""
    return ", ".join(times(count, what) for what, count in counts.items())


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def times(count: int, what: str) -> str:
    return f"{what} x{count}"


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return ""
    dims = ["?" if dim is None else short(str(dim), _MAX_FORMULA) for dim in shape]
    return f"[{', '.join(dims)}]"


def type_text(dtype: str | None, shape: Shape | None) -> str:
    return f"{dtype or '?'}{shape_text(shape)}"


def node_text(node: NodeRef | None) -> str:
    return "" if node is None else f"{node.op_type} {short(node.name)}"


def bounded(formula: str, is_bound: bool) -> str:
    return f"at most {formula}" if is_bound else formula


def uncounted(cost: Cost) -> str:
    counts = Counter(node.op_type for node in cost.uncounted)
    return some([times(count, op_type) for op_type, count in counts.items()], MAX_ROWS)


def heading(text: str, style: str = "bold cyan") -> Rows:
    return Rows([[text]], indent=0, style=style)


def first_rows(rows: list[Row], limit: int = MAX_ROWS) -> list[Row]:
    """Replace the rows beyond `limit` by one that counts them, unless that would hide only one."""
    if len(rows) <= limit + 1:
        return rows
    return [*rows[:limit], [f"... and {len(rows) - limit} more"]]
