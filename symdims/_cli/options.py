"""This module holds what the command line asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from symdims._options import options_of
from symdims._ort.targets import ORT
from symdims._rewriter.options import Options

PAGE_SUFFIXES = (".html", ".htm")


@dataclass(frozen=True)
class CommandOptions:
    """The checked arguments. Each model of a folder gets a copy that has its own paths and the flags that fit it."""

    model: Path
    output: Path | None
    compare: Path | None
    is_folder: bool
    in_place: bool

    quiet: bool
    explain: str | None
    fit: int | None
    report: Path | None

    dims: Mapping[str, int | str]
    dynamic: Mapping[str, Mapping[int, str]]
    assume: tuple[str, ...]
    allow_empty: bool

    target: str | None
    skip: tuple[str, ...]
    opset: int | None
    freeze: bool
    fold_limit: int | None
    infer_only: bool
    plain_names: bool
    keep: tuple[str, ...]
    cut: tuple[str, ...]
    pack: bool
    stream: str | None
    asks_for_rewrite: bool  # A flag was given that only a rewrite can honour.

    inputs: tuple[Path, ...]
    no_verify: bool
    ranges: Mapping[str, tuple[int, ...]]
    benchmark: bool

    @property
    def only_inspects(self) -> bool:
        return self.output is None and self.compare is None and not self.benchmark

    @property
    def writes_page(self) -> bool:
        return self.report is not None and self.report.suffix.lower() in PAGE_SUFFIXES

    def for_rewriting(self) -> Options:
        """Check the keywords as the API does, and return them in the form that the pipeline takes."""
        return options_of(**self.keywords())

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for `optimize`, or with `--infer-only` for `infer`."""
        sizes = {"assume": self.assume, "dims": self.dims, "allow_empty": self.allow_empty}
        if self.infer_only:
            return sizes
        return {
            **sizes,
            "target": self.target or ORT.name,
            "skip": self.skip,
            "opset": self.opset,
            "freeze": self.freeze,
            "fold_limit": self.fold_limit,
            "keep": self.keep or None,
            "cut": self.cut,
            "pack": self.pack,
            "dynamic_axes": self.dynamic,
        }
