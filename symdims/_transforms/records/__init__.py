"""The records that transforms leave in a model's metadata, and the outputs that each promises.

This package is NumPy alone. It imports none of the code that changes a model, so that a fault there
cannot also be in the reference that verification compares with.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from symdims._transforms.records.base import Record, Run
from symdims._transforms.records.cut import CutRecord
from symdims._transforms.records.dynamic import DynamicRecord
from symdims._transforms.records.keep import KeepRecord
from symdims._transforms.records.pack import PackRecord
from symdims._transforms.records.stream import StreamRecord

_KINDS: dict[str, type[Record]] = {
    kind.KEY: kind for kind in (KeepRecord, CutRecord, DynamicRecord, PackRecord, StreamRecord)
}


def read_record(entry: Mapping[str, Any]) -> Record:
    ((key, data),) = dict(entry).items()
    return _KINDS[key].from_json(data)


def stored_form(record: Record) -> dict[str, Any]:
    return {record.KEY: record.to_json()}


def composed(records: Iterable[Record], run: Run) -> Run:
    """Return what the model `run` must compute after these transforms, in their order."""
    for record in records:
        run = Run(partial(record.expected, run=run), record.outputs(run), run.inner)
    return run
