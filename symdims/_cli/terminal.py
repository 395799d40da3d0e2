"""Print with rich on a terminal, and plainly when piped. Text from a model is never markup."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text


def literal(text: str, style: str = "") -> Text:
    """`text` with whatever a terminal would act on, or could not encode, spelled out."""
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable.encode(encoding, "backslashreplace").decode(encoding), style, overflow="fold")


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
