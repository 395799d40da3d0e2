"""ONNX Runtime's two allocators on a CPU, reduced to where they put things."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable

Event = tuple[Hashable, int]  # a buffer and its bytes; the second time that a buffer comes up, it is freed

_MIB = 1 << 20
_GRAIN, _ENTRY_BYTES = 256, 8
_MAX_WASTE = 128 * _MIB
_MAX_GROWTH = 1024 * _MIB


class Arena:
    """Takes regions that double in size, serves the smallest free chunk that fits, and never gives memory back.

    Of two equal chunks it takes the lower, which lies in the newer region, since Linux maps them downwards.
    Only the pages that were written to are resident, and a table with an entry for every grain of every region.
    """

    def __init__(self, first_region: int) -> None:
        self._next_region, self._lowest = first_region, 0
        self._free: dict[int, int] = {}  # from start to end
        self._taken: dict[Hashable, tuple[int, int]] = {}
        self._written: set[tuple[int, int]] = set()

    def play(self, events: Iterable[Event]) -> None:
        for key, size in events:
            if key in self._taken:
                self._release(*self._taken.pop(key))
            elif size:
                self._taken[key] = self._take(-(-size // _GRAIN) * _GRAIN)

    @property
    def resident(self) -> int:
        covered, reached = 0, self._lowest
        for start, end in sorted(self._written):
            covered += max(end - max(start, reached), 0)
            reached = max(reached, end)
        return covered + -self._lowest // _GRAIN * _ENTRY_BYTES

    def _take(self, size: int) -> tuple[int, int]:
        fitting = [(end - start, start) for start, end in self._free.items() if end - start >= size]
        room, start = min(fitting) if fitting else self._grow(size)
        end = self._free.pop(start)
        if room >= 2 * size or room - size >= _MAX_WASTE:
            self._free[start + size], end = end, start + size
        self._written.add((start, start + size))
        return start, end

    def _grow(self, size: int) -> tuple[int, int]:
        room = self._next_region
        while room < size:
            room *= 2
        self._next_region = room if room > self._next_region else min(2 * room, _MAX_GROWTH)
        start = self._lowest = self._lowest - room - 1  # the gap keeps regions from merging
        self._free[start] = start + room
        return room, start

    def _release(self, start: int, end: int) -> None:
        start = next((other for other, reach in self._free.items() if reach == start), start)
        self._free[start] = self._free.pop(end, end)


def block_size(events: Iterable[Event]) -> int:
    """Of the one block that holds these buffers from the second run on. Each takes the tightest gap, or the end."""
    places: dict[Hashable, tuple[int, int]] = {}
    alive: list[tuple[int, int]] = []
    size = 0
    for key, wanted in events:
        if key in places:
            alive.remove(places.pop(key))
            continue
        starts, ends = [0, *(end for _, end in alive)], [*(start for start, _ in alive), size]
        gaps = [(end - start, start) for start, end in zip(starts, ends) if end - start >= wanted]
        start = min(gaps)[1] if gaps else starts[-1]
        places[key] = start, start + wanted
        bisect.insort(alive, places[key])
        size = max(size, start + wanted)
    return size
