"""Refuse a command that would write where the user did not mean to, and say what was probably meant."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from symdims import _files
from symdims._cli import values
from symdims._cli.options import PAGE_SUFFIXES, CommandOptions
from symdims._errors import SymdimsError
from symdims._files.folders import Folder
from symdims._report.page.rendering import PAGE_START

_REPEATABLE_FLAGS = ("--dim", "--range", "--dynamic", "--assume", "--skip", "--keep", "--cut")
_FLAGS_WITH_SPACES = ("--assume", "--keep", "--fit", "--fold-limit", "--explain")
# A plain word after the value of one of these cannot be a second value, so it may name a folder.
_FLAGS_BEFORE_A_FOLDER = ("--dim", "--range", "--target", "--opset", "--report")
_SWITCH_VALUES = ("true", "false", "yes", "no", "on", "off", "0", "1")


def check_words(words: Sequence[str], model: str, takes_value: Callable[[str], bool]) -> None:
    """Refuse a word that belongs to the flag before it, and that would be taken for MODEL or OUTPUT."""
    is_folder = os.path.isdir(os.path.expanduser(model))
    for flag, value, word in _words_after_flags(words, takes_value):
        path = Path(os.path.expanduser(word))
        if _files.has_model_suffix(path) or values.ends_in_slash(word):
            continue
        if word == model and os.path.exists(path):
            continue
        if value is None:
            if word.lower() in _SWITCH_VALUES:
                raise SymdimsError(f"{flag} takes no value: leave out {word!r}")
            continue
        is_plain_word = "=" not in word and not word.isdigit()
        if is_folder and (os.path.isdir(path) or (flag in _FLAGS_BEFORE_A_FOLDER and is_plain_word)):
            continue
        raise SymdimsError(
            f"{word!r} follows the value of {flag}, and is no model's name: {_advice(flag, value, word)}"
            " (if it is the OUTPUT, put it right after MODEL)"
        )


def _words_after_flags(
    words: Sequence[str], takes_value: Callable[[str], bool]
) -> Iterator[tuple[str, str | None, str]]:
    """Yield each flag that a positional word follows, with the flag's value if it has one, and that word."""
    flag, value = None, None
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return
        if word.startswith("--") or word == "-q":
            flag, equals, attached = word.partition("=")
            value = attached if equals else None
            if not equals and takes_value(flag):
                value = next(remaining, "")
        elif flag is not None:
            yield flag, value, word
            flag = None


def _advice(flag: str, value: str, word: str) -> str:
    choices = []
    if flag in _REPEATABLE_FLAGS:
        choices.append(f"write {flag} {shlex.quote(word)} for another value")
    if flag in _FLAGS_WITH_SPACES:
        choices.append(f"quote a value with spaces, as in {flag} {shlex.quote(f'{value} {word}')}")
    return ", or ".join(choices) or f"{flag} takes one value"


def check_output(options: CommandOptions) -> None:
    """Refuse an output file that cannot be written, or that would replace anything but a model."""
    output = options.output
    if output is None:
        return
    _files.check_target(output)
    if options.in_place:
        return
    if output.suffix.lower() == ".npz":
        raise SymdimsError(f"{output} is no name for a model; to verify with these inputs, write --inputs {output}")
    if output.suffix.lower() in PAGE_SUFFIXES:
        raise SymdimsError(f"{output} is no name for a model; for a page, write --report {output}")
    if "=" in output.name and not _files.has_model_suffix(output):
        raise SymdimsError(f"{output} is no name for a model; to pin a dim, write --dim {output}")
    if _has_content(output) and not _files.is_model(output):
        advice = "remove it, or choose another OUTPUT"
        if is_report(output):
            advice = f"for a report, write --report {output}"
        raise SymdimsError(f"{output} exists and is no model, so it is not replaced; {advice}")


def check_report(options: CommandOptions, folder: Folder | None = None) -> None:
    """Refuse a report file that cannot be written, or that would replace anything but a report."""
    report = options.report
    if report is None:
        return
    _files.check_target(report)
    if _is_needed(report, options, folder):
        raise SymdimsError(f"--report would overwrite {report}")
    if report.suffix.lower() in _files.MODEL_SUFFIXES:
        raise SymdimsError(f"--report takes the name of a JSON or HTML file, and {report} is a name for a model")
    if _has_content(report) and not is_report(report):
        raise SymdimsError(f"--report would overwrite {report}, which is no report; remove it, or choose another name")


def is_report(path: Path) -> bool:
    """True if the file holds a report, of one model or of a folder."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            start = file.read(len(PAGE_START))
        if not start.startswith(b"{"):  # Do not read a file of weights to the end.
            return start == PAGE_START.encode()
        keys = set(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return False
    return keys >= {"folder_format", "models"} or keys >= {"format", "inputs", "outputs"}


def _is_needed(path: Path, options: CommandOptions, folder: Folder | None) -> bool:
    """True if the command reads or writes `path`, whether or not it exists yet."""
    if options.output is not None and _files.is_inside(options.output, path):
        return True
    names: Iterable[Path] = [Path()]
    model_names: Iterable[Path] = [Path()]
    if folder is not None:
        names = [*folder.files, *folder.folders, *folder.data_files()]
        model_names = folder.models
    needed = [root / name for root in (options.model, options.output) if root is not None for name in names]
    if folder is None:
        needed += _files.data_paths(options.model)
    needed.extend(options.inputs)
    if _files.is_among(path, needed):
        return True
    if options.output is None:
        return False
    for name in model_names:
        if any(_files.is_data_name(each, options.output / name) for each in (path, _files.real(path))):
            return True
    return False


def _has_content(path: Path) -> bool:
    """An empty file, as mktemp makes it, may be replaced."""
    return os.path.isfile(path) and os.path.getsize(path) > 0
