"""Print with rich on a terminal, and plainly when piped. Text from a model is never markup."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Protocol, TextIO, cast

from rich.cells import cell_len, set_cell_size
from rich.columns import Columns
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from symdims._cli.wrapping import wrapped
from symdims._progress import PROGRESS, Progress

Row = Sequence[str]

_INDENT = 2
_LABEL_WIDTH = 9
_LONG_SECONDS = 2


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, or could not encode."""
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
    """A field shows a label, and a text in a column beside it."""

    label: str
    text: str
    style: str = ""

    def lines(self, width: int) -> Iterator[Text]:
        for number, line in enumerate(wrapped(printable(self.text), width - _LABEL_WIDTH)):
            label = "" if number else f"{self.label} "
            yield Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), (line, self.style))


@dataclass(frozen=True)
class Verbatim:
    """This line is to be copied, so it stays whole however narrow the screen."""

    text: str

    def lines(self, width: int) -> Iterator[Text]:
        yield Text(printable(self.text))


class ScreenPart(Protocol):
    def lines(self, width: int) -> Iterator[Text]: ...


Screen = Sequence[ScreenPart]


class _TolerantStream:
    """This stream notes a failed write and goes on. A full disk or a closed terminal must not cost the result."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        """Each write has flushed already."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _Activity:
    """This line says what is being done. After two seconds, it also shows the counts and the elapsed time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start = time.monotonic()
        self.progress = Progress()

    def __rich__(self) -> Text:
        seconds = time.monotonic() - self._start
        if seconds < _LONG_SECONDS:
            return Text(self._name)
        counts = [f"{count:,} {name}" for name, count in asdict(self.progress).items() if count]
        return Text(f"{self._name}: {', '.join([*counts, f'{seconds:.0f} s'])}")


class Terminal:
    def __init__(self) -> None:
        self.quiet = False
        self._stdout = _TolerantStream(sys.stdout)
        self._out = Console(file=cast(TextIO, self._stdout), highlight=False)
        self._err = Console(file=cast(TextIO, _TolerantStream(sys.stderr)), highlight=False)

    @property
    def failure(self) -> str | None:
        """This is why output was lost. A reader that stops early, such as `head`, has lost nothing."""
        error = self._stdout.error
        if error is None or isinstance(error, BrokenPipeError):
            return None
        return error.strerror or str(error)

    def show(self, screen: Screen, *, even_if_quiet: bool = False) -> None:
        if even_if_quiet or not self.quiet:
            for part in screen:
                for line in part.lines(self._out.width):
                    self._out.print(line, soft_wrap=True)

    def complain(self, message: str) -> None:
        """Print a message to standard error, on one line however narrow the terminal is."""
        self._err.print(Text(printable(message)), soft_wrap=True)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        if self.quiet or not self._err.is_terminal:
            yield
            return
        status = _Activity(printable(activity))
        token = PROGRESS.set(status.progress)
        try:
            with Live(Columns([Spinner("line"), status]), console=self._err, transient=True, refresh_per_second=8):
                yield
        finally:
            PROGRESS.reset(token)
