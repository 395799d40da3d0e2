"""This module fills the page's template."""

from __future__ import annotations

import base64
import gzip
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from symdims._cost.units import in_bytes
from symdims._report.page.view import Data
from symdims._report.records import Report
from symdims._version import __version__

PAGE_START = "<!DOCTYPE html><!-- symdims report -->"  # By this a later run knows that it may replace the file.


@dataclass(frozen=True)
class PageSection:
    """The page shows this of one model. A model that could not be read has only an error."""

    name: str
    status: str
    error: str | None
    report: Report
    view: Data | None
    fusions: Mapping[str, int]
    notes: Sequence[str]


def render_page(title: str, sections: Sequence[PageSection]) -> str:
    import jinja2  # Only a page needs it, and it would slow the start of every command.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("symdims._report.page", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(packed=_packed, in_bytes=in_bytes, quoted=shlex.quote)
    text = environment.get_template("page.html").render(title=title, sections=sections, version=__version__)
    # A file's name need not be valid UTF-8.
    return f"{PAGE_START}\n{text}\n".encode(errors="replace").decode()


def _packed(view: Data) -> str:
    """Compress the data, most of which is names that repeat."""
    text = json.dumps(view, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
