"""Rules as values, and the loop that applies them until none has anything to do."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._rewriter.budget import OverBudget
from symdims._rewriter.context import RewriteContext, Rule
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Declined, Plan

GUARD = "guard"  # the name of the rules that keep a runtime from going wrong, which cannot be skipped


class Walk(NamedTuple):
    """A rewrite that looks at the whole model. Each of its plans is committed before it is asked for the next."""

    name: str
    plans: Callable[[Editor], Iterator[Plan]]


RuleSet: TypeAlias = Mapping[str, Sequence[Rule]]  # by the name that `skip` takes, in the order tried on a node
Stage: TypeAlias = RuleSet | Walk


def names_in(stages: Sequence[Stage]) -> list[str]:
    names = (name for each in stages for name in ([each.name] if isinstance(each, Walk) else each))
    return [name for name in dict.fromkeys(names) if name != GUARD]


class Unfinished(NamedTuple):
    """The edit at which a run used up its budget, which only happens if rules undo each other."""

    rule: str
    node: ir.Node | None

    @property
    def message(self) -> str:
        return (
            f"the rewrites came to no end and were stopped at {self.rule!r}, which is a bug; "
            "the result is valid, but may not be fully optimized"
        )


@dataclass
class Log:
    """What the rules have done in one run, and what they declined when they last tried."""

    edits_left: int
    fused: dict[ir.Node, str] = field(default_factory=dict)
    misses: dict[tuple[str, ir.Node], Declined] = field(default_factory=dict)
    unfinished: Unfinished | None = None

    def note_refused(self, plan: Plan, rule: str, reason: str) -> None:
        """A fusion that the editor refuses is a near miss."""
        node = plan.anchor if plan.fused else None
        if node is not None:
            self.misses[rule, node] = Declined(reason)

    def note_fused(self, editor: Editor, plan: Plan, rule: str) -> None:
        """After the commit of `plan`."""
        for planned, node in editor.built.items():
            if planned is plan.fused:
                self.fused[node] = rule
            elif planned.restates is not None and planned.restates in self.fused:
                self.fused[node] = self.fused[planned.restates]


class _Index(dict[str | None, list[tuple[str, Rule]]]):
    """The rules to try on each kind of node, with their names."""

    def __init__(self, rules: RuleSet, skipped: Container[str]) -> None:
        self._active = [(name, rule) for name, family in rules.items() if name not in skipped for rule in family]

    def __missing__(self, op: str | None) -> list[tuple[str, Rule]]:
        found = self[op] = [(name, rule) for name, rule in self._active if op in rule.anchors or not rule.anchors]
        return found


def run_to_fixpoint(editor: Editor, stages: Sequence[Stage], log: Log) -> None:
    """A stage runs whenever those before it have nothing to do and the model has changed since it last ran."""
    finished_at = [-1] * len(stages)
    seen = [0] * len(stages)
    indexed = [stage if isinstance(stage, Walk) else _Index(stage, editor.options.skip) for stage in stages]
    while stale := [index for index, edits in enumerate(finished_at) if edits != editor.edits]:
        stage = indexed[index := stale[0]]
        if not isinstance(stage, Walk):
            plans = _worklist(editor, stage, seen[index], log)
        else:
            plans = ((stage.name, plan) for plan in (() if stage.name in editor.options.skip else stage.plans(editor)))
        for name, plan in plans:
            objection = None if name == GUARD else editor.objection(plan)
            if objection is not None:
                log.note_refused(plan, name, objection)
                continue
            if log.edits_left <= 0:
                log.unfinished = Unfinished(name, plan.anchor)
                return
            before = editor.edits
            editor.commit(plan, name)
            log.edits_left -= editor.edits != before
            log.note_fused(editor, plan, name)
        finished_at[index], seen[index] = editor.edits, len(editor.touched)


def _sources(node: ir.Node) -> list[str | None]:
    return [source.op_type if value and (source := value.producer()) else None for value in node.inputs]


def _worklist(editor: Editor, rules: _Index, seen: int, log: Log) -> Iterator[tuple[str, Plan]]:
    """Visit the nodes touched after the first `seen`, the earliest first, and those that the plans touch in turn."""
    heap: list[tuple[float, ...]] = []
    queued: dict[tuple[float, ...], ir.Node] = {}
    positions, touched, kinds = editor.positions, editor.touched, editor.kinds
    while True:
        if seen < len(touched):
            for node in dict.fromkeys(touched[seen:]):
                if (position := positions.get(node)) and position not in queued and rules[kinds[node]]:
                    queued[position] = node
                    heapq.heappush(heap, position)
            seen = len(touched)
        if not heap:
            return
        if (node := queued.pop(heapq.heappop(heap))) not in positions:
            continue
        context, sources, before = None, None, editor.edits
        for name, (_, after, apply) in rules[kinds[node]]:
            if after and after.isdisjoint(sources := sources or _sources(node)):
                continue
            try:
                plan = apply(context := context or RewriteContext(editor, node))
            except OverBudget:
                editor.budget.note_refusal()
                continue
            except Declined as declined:
                log.misses[name, node] = declined.with_traceback(None)
                continue
            if plan is not None:
                yield name, plan
                if editor.edits != before:
                    break
