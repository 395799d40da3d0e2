"""Print with rich on a terminal, and plainly when piped. Text from a model is never markup."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

Row = Sequence[str]

_INDENT = 2


def literal(text: str, style: str = "") -> Text:
    """`text` with whatever a terminal would act on, or could not encode, spelled out."""
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable.encode(encoding, "backslashreplace").decode(encoding), style, overflow="fold")


@dataclass(frozen=True)
class Rows:
    """Indented lines, each with an optional remark: beside it if the screen is wide enough, else below it."""

    rows: Sequence[Row]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [[literal(cell) for cell in row] for row in self.rows]
        column = max((first.cell_len for first, *remark in rows if remark), default=0) + _INDENT
        fits = all(
            _INDENT + column + remark.cell_len <= options.max_width for _, *remarks in rows for remark in remarks
        )
        for first, *remarks in rows:
            if remarks and fits:
                first, remarks = Text.assemble(first, " " * (column - first.cell_len), *remarks), []
            for indent, text in ((_INDENT, first), *((2 * _INDENT, remark) for remark in remarks)):
                width = max(options.max_width - indent - 2 * _INDENT, 10)
                lines = [text] if indent + text.cell_len <= options.max_width else list(text.wrap(console, width))
                for number, line in enumerate(lines):
                    line.rstrip()
                    yield Text.assemble(" " * (indent + (2 * _INDENT if number else 0)), line)


class Terminal:
    def __init__(self) -> None:
        self.quiet = False
        self._out = Console(highlight=False)
        self._err = Console(highlight=False, stderr=True)

    def show(self, renderable: RenderableType) -> None:
        if self.quiet:
            return
        for line in self._out.render_lines(renderable, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()  # tables pad their last column
            self._out.print(text, soft_wrap=True)

    def complain(self, message: str) -> None:
        """Always on one line, however narrow the terminal."""
        self._err.print(literal(message), soft_wrap=True)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        if self.quiet or not self._err.is_terminal:
            yield
            return
        with self._err.status(activity, spinner="line"):
            yield
