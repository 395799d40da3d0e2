"""This module finds the largest size of one dim that is valid and fits in a memory budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import onnx_ir as ir
import psutil

from symdims._benchmark.memory import MemoryProbe, NotMeasured
from symdims._cost.model import CostModel, weight_bytes
from symdims._cost.units import in_bytes
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._report.records import Fit
from symdims._sizes.ties import OneFreeDim
from symdims._verify.copies import scratch_folder

_ENDLESS = 2**50  # No size that fits comes near.
_MARGIN = 1.06  # Two processes that run the same sizes differ by a few percent.
_AIM, _CLOSE_ENOUGH = 0.96, 0.85  # These are shares of the budget.
_BYTES_PER_LIVE_BYTE = 4  # ONNX Runtime takes two to four times the tensors that are alive at once.
_ROOM_PER_LIVE_BYTE = 3  # A size that depends on data may reach its bound, which the made-up inputs did not show.
_EXTRAPOLATION_MARGIN = 1.25
_RUNTIME_BYTES = 30 << 20

_MAX_MEASUREMENTS = 10
_MAX_MACS = 10**12  # A run with more would keep the user waiting for minutes.
_MAX_SMALL_RUN = 1 << 30  # It bounds the runs from which a budget beyond this machine is extrapolated.
_FIRST_STEP, _MAX_GROWTH = 32 << 20, 16  # The live bytes grow in steps, in case the formula is far off.
_NOISE = 4 << 20


def largest_fit(dim: OneFreeDim, costs: CostModel, memory: int) -> Fit:
    """Find the largest valid size of `dim` at which the model loads and runs in `memory` bytes."""
    with scratch_folder() as folder:
        probe = MemoryProbe(costs.inferred, folder)
        return _FitSearch(dim, costs, probe, memory).run()


class _FitSearch:
    """Guesses a size from the `peak_bytes` formula, measures it, and corrects the guess.

    The memory at the smallest size is the base. What a larger size adds to it is taken to be a power of what it adds
    to the live tensors. The exponent is above 1 where a kernel holds more than its tensors, as attention does.
    """

    def __init__(self, dim: OneFreeDim, costs: CostModel, probe: MemoryProbe, memory: int) -> None:
        self._dim = dim
        self._costs = costs
        self._probe = probe
        self._memory = memory
        self._available: int = psutil.virtual_memory().available
        self._live = cache(self._live_bytes)
        self._points: dict[int, int] = {}  # It maps added live bytes to the memory that they were measured to add.

        first = dim.nearest(1, 1)  # That an empty input fits is no answer.
        if first is None:
            raise SymdimsError(f"found no valid size of {dim.name!r}: the model needs {dim.objection(1)}")
        self._first = first
        self._last = dim.nearest(_ENDLESS, -1) or first
        if self._live(self._last) <= self._live(first):  # Memory falls where `seq` is `total - past`.
            self._first = self._last
        # This holds until it is measured. Loading may hold the weights twice.
        self._base = _RUNTIME_BYTES + 2 * weight_bytes(costs.inferred.model)
        self._base += _BYTES_PER_LIVE_BYTE * self._live(self._first)

    def run(self) -> Fit:
        """Return the largest size that was measured to fit, or an extrapolation if that cannot be measured."""
        try:
            smallest = self._probe.measure(self._dim.sizes(self._first), self._available * 3 // 4)
        except NotMeasured:
            return self._extrapolated(None)
        self._base = smallest.resident
        best = self._within_budget(self._fit(self._first, smallest.peak))

        too_large = _ENDLESS + 1
        for _ in range(_MAX_MEASUREMENTS):
            guess = self._largest(lambda size: self._needed(size, self._estimate(size)) <= _AIM * self._memory)
            if guess >= too_large:  # That run failed, so it has not corrected the estimate.
                guess = self._valid(math.isqrt(best.size * too_large))
            if guess <= best.size or (guess < self._last and best.needed >= _CLOSE_ENOUGH * self._memory):
                break

            size = min(guess, self._largest(self._is_measurable))
            if size < guess and size <= 1.25 * best.size:
                return self._extrapolated(best)
            try:
                peak, resident = self._probe.measure(self._dim.sizes(size), self._cap())
            except NotMeasured:
                too_large = size
                continue

            # The peak of a small run is that of loading, which says nothing about the size.
            taken = peak if peak > smallest.peak + _NOISE else resident
            self._points[self._added(size)] = taken - self._base
            fit = self._fit(size, peak)
            if fit.needed <= self._memory:
                best = fit
            else:
                too_large = size
        return best

    def _estimate(self, size: int) -> float:
        """Predict the peak at `size` from the largest measurement, and one of at most half its size."""
        added = self._added(size)
        known = max(self._points, default=0)
        if known <= 0:
            return self._base + _BYTES_PER_LIVE_BYTE * added
        taken = max(self._points[known], known // 2)
        exponent = 1.0
        earlier = max((each for each in self._points if 2 * each <= known), default=0)
        if earlier > 0 and self._points[earlier] > _NOISE:
            exponent = math.log(taken / self._points[earlier]) / math.log(known / earlier)
        return self._base + taken * math.pow(added / known, min(max(exponent, 1), 3))

    def _extrapolated(self, best: Fit | None) -> Fit:
        """Extend the measurements along the formula. `best` is the largest that fits, if any could be made."""

        def fit_at(size: int) -> Fit:
            growth = self._estimate(size) - self._base
            return self._fit(size, self._base + _EXTRAPOLATION_MARGIN * growth, is_measured=False)

        fit = fit_at(self._largest(lambda size: fit_at(size).needed <= self._memory))
        if best is not None and best.size >= fit.size:
            return best
        return self._within_budget(fit)

    def _is_measurable(self, size: int) -> bool:
        second = self._dim.nearest(self._first + 1, 1) or self._first
        if size > second and self._added(size) > max(_FIRST_STEP, _MAX_GROWTH * max(self._points, default=0)):
            return False
        small = min(self._base + _MAX_SMALL_RUN, self._available // 2)
        if 2 * self._memory > self._available and self._estimate(size) > small:
            return False
        macs = self._costs.at(self._dim.sizes(size), least=True).macs(self._costs.inferred.model.graph)
        return isinstance(macs, int) and macs <= _MAX_MACS

    def _cap(self) -> int:
        """A run may go over the budget, since by how much it does so corrects the next guess."""
        return min(2 * self._memory, self._available * 3 // 4)

    def _fit(self, size: int, peak: float, *, is_measured: bool = True) -> Fit:
        limit = None
        if size == self._last:
            limit = self._dim.objection(size + 1)
        needed = self._needed(size, peak)
        return Fit(self._dim.name, size, self._dim.sizes(size), self._memory, needed, limit, measured=is_measured)

    def _within_budget(self, fit: Fit) -> Fit:
        if fit.needed > self._memory:
            weights = weight_bytes(self._costs.inferred.model)
            raise SymdimsError(
                f"nothing fits in {in_bytes(self._memory)}: {fit.dim}={fit.size} needs about "
                f"{in_bytes(fit.needed)} to load and run, and the weights have {in_bytes(weights)}"
            )
        return fit

    def _needed(self, size: int, peak: float) -> int:
        """Add a margin to a peak, and room for the sizes that depend on data to reach their bounds."""
        graph = self._costs.inferred.model.graph
        costs = self._costs.at(self._dim.sizes(size))
        most = costs.peak(graph)
        if not isinstance(most, int) or costs.uncounted:
            unbounded = [value.name for value in defined_values(graph) if not _has_bound(costs.afresh(), value)]
            raise SymdimsError(f"cannot tell what fits: the input dims give no bound for the size of {unbounded[0]!r}")
        return int(_MARGIN * peak) + _ROOM_PER_LIVE_BYTE * max(most - self._live(size), 0)

    def _added(self, size: int) -> int:
        return max(self._live(size) - self._live(self._first), 0)

    def _live_bytes(self, size: int) -> int:
        """Return `peak_bytes` at `size`, with each size that depends on data taken as 1."""
        live = self._costs.at(self._dim.sizes(size), least=True).peak(self._costs.inferred.model.graph)
        assert isinstance(live, int)
        return live

    def _valid(self, size: int) -> int:
        """Return the largest valid size up to `size`."""
        return self._dim.nearest(size, -1) or self._first

    def _largest(self, holds: Callable[[int], bool]) -> int:
        """Bisect for the largest valid size for which `holds` is true, to within 0.2%."""
        if holds(self._last):
            return self._last
        good, bad = self._first, self._last
        while bad - good > 1 + good // 500:
            middle = max(math.isqrt(good * bad), good + 1)
            if holds(self._valid(middle)):
                good = middle
            else:
                bad = middle
        return self._valid(good)


def _has_bound(costs: CostModel, value: ir.Value) -> bool:
    return isinstance(costs.bytes(value), int) and not costs.uncounted
