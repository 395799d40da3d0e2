"""Print with rich on a terminal, and plainly when piped. Text from a model is never markup."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from symdims._cli.wrapping import wrapped

Row = Sequence[str]

_INDENT = 2
_LABEL_WIDTH = 9


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on, or could not encode, spelled out."""
    spelled = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


@dataclass(frozen=True)
class Rows:
    """Indented lines, each with optional remarks: the first beside it if the screen is wide enough, else below it."""

    rows: Sequence[Row]
    indent: int = _INDENT
    style: str = ""

    def lines(self, width: int) -> Iterator[Text]:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        width -= self.indent
        column = max((cell_len(first) for first, *remarks in rows if remarks), default=0) + _INDENT
        fits = all(column + cell_len(remarks[0]) <= width for _, *remarks in rows if remarks)
        for first, *remarks in rows:
            if remarks and fits:
                first = set_cell_size(first, column) + remarks.pop(0)
            for text in (first, *(" " * _INDENT + remark for remark in remarks)):
                for line in wrapped(text, width, hang=2 * _INDENT):
                    yield Text(" " * self.indent + line, self.style)


@dataclass(frozen=True)
class Field:
    """A label, and a text in a column beside it."""

    label: str
    text: str
    style: str = ""

    def lines(self, width: int) -> Iterator[Text]:
        for number, line in enumerate(wrapped(printable(self.text), width - _LABEL_WIDTH)):
            yield Text.assemble((("" if number else self.label).ljust(_LABEL_WIDTH), "bold"), (line, self.style))


@dataclass(frozen=True)
class Verbatim:
    """One line to be copied, however narrow the screen."""

    text: str

    def lines(self, width: int) -> Iterator[Text]:
        yield Text(printable(self.text))


class Part(Protocol):
    def lines(self, width: int) -> Iterator[Text]: ...


Screen = Sequence[Part]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """After `| head`, rich would exit with 1, which means a mismatch."""
        with suppress(SystemExit):
            super().on_broken_pipe()


class Terminal:
    def __init__(self) -> None:
        self.quiet = False
        self._out = _Console(highlight=False)
        self._err = Console(highlight=False, stderr=True)

    def show(self, screen: Screen, *, even_if_quiet: bool = False) -> None:
        if even_if_quiet or not self.quiet:
            for part in screen:
                for line in part.lines(self._out.width):
                    self._out.print(line, soft_wrap=True)

    def complain(self, message: str) -> None:
        """Always on one line, however narrow the terminal."""
        self._err.print(Text(printable(message)), soft_wrap=True)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        if self.quiet or not self._err.is_terminal:
            yield
            return
        with self._err.status(Text(printable(activity)), spinner="line"):
            yield
