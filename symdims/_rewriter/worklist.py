"""The worklist applies rules until none has anything left to do."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import TooLarge
from symdims._ops.tensor import UnknownRank
from symdims._progress import PROGRESS
from symdims._rewriter.budget import OverBudget
from symdims._rewriter.context import RewriteContext, Rule
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import GUARD, Declined, Plan


class Walk(NamedTuple):
    """This rewrite looks at the whole model. Each plan is committed before the next is asked for."""

    name: str
    plans: Callable[[Editor], Iterator[Plan]]


# The keys are the names that `skip` takes, in the order in which they are tried on a node.
RuleSet: TypeAlias = Mapping[str, Sequence[Rule]]
Stage: TypeAlias = RuleSet | Walk
_Plans: TypeAlias = Iterator[tuple[str, Plan]]  # Each plan comes with its rule's name.


def names_in(stages: Sequence[Stage]) -> list[str]:
    """Return the names by which a user may skip parts of these stages."""
    names: list[str] = []
    for stage in stages:
        if isinstance(stage, Walk):
            names.append(stage.name)
        else:
            names.extend(stage)
    return [name for name in dict.fromkeys(names) if name != GUARD]


class Unfinished(NamedTuple):
    """A run reached its limit of edits at this rule. That only happens if rules undo each other."""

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
    """The log holds what the rules fused in one run, and what they declined when they last tried."""

    edits_left: int
    fused: dict[ir.Node, str] = field(default_factory=dict)
    misses: dict[tuple[str, ir.Node], Declined] = field(default_factory=dict)
    unfinished: Unfinished | None = None

    def note_fused(self, editor: Editor, plan: Plan, rule: str) -> None:
        """Note the fused nodes of a plan that has just been committed, and the clones of such nodes."""
        for planned, node in editor.built.items():
            if planned is plan.fused:
                self.fused[node] = rule
            elif planned.clone_of in self.fused:
                self.fused[node] = self.fused[planned.clone_of]


class _Worklist:
    """A worklist tries one rule set on each node that it has not seen since the node was touched."""

    def __init__(self, editor: Editor, rules: RuleSet, log: Log) -> None:
        self._editor = editor
        self._rules = rules
        self._log = log
        self._seen = 0  # So many entries of `editor.touched` have been queued.
        self._rules_for = cache(self._find_rules)

    def _find_rules(self, op: str | None) -> list[tuple[str, Rule]]:
        """Return the rules to try on this kind of node, with their names."""
        found = []
        for name, family in self._rules.items():
            if name not in self._editor.options.skip:
                found += [(name, rule) for rule in family if op in rule.anchors or not rule.anchors]
        return found

    def plans(self) -> _Plans:
        """Yield the rules' plans, for the earliest node first. Each commit may touch more nodes."""
        editor = self._editor
        positions = editor.positions
        touched = editor.touched
        heap: list[tuple[float, ...]] = []
        queued: dict[tuple[float, ...], ir.Node] = {}
        while True:
            if self._seen < len(touched):
                for node in dict.fromkeys(touched[self._seen :]):
                    position = positions.get(node)
                    if position and position not in queued and self._rules_for(editor.kind(node)):
                        queued[position] = node
                        heapq.heappush(heap, position)
                self._seen = len(touched)
            if not heap:
                return
            node = queued.pop(heapq.heappop(heap))
            if node in positions:  # Otherwise it was removed while it waited.
                yield from self._plans_at(node)

    def _plans_at(self, node: ir.Node) -> _Plans:
        """Try the rules on one node, until one of them changes the model."""
        editor = self._editor
        before = editor.edits
        # Most rules need neither of these, so they are made on demand.
        context = sources = None
        for name, (_, after, apply) in self._rules_for(editor.kind(node)):
            if after:
                sources = sources or _source_ops(node)
                if after.isdisjoint(sources):
                    continue
            context = context or RewriteContext(editor, node)
            try:
                plan = apply(context)
            except OverBudget:
                editor.budget.note_refusal()
            except (UnknownRank, TooLarge):
                pass  # The rule needs dims that are not known, and so does not apply.
            except Declined as declined:
                self._log.misses[name, node] = declined.with_traceback(None)
            else:
                if plan is not None:
                    yield name, plan
                    if editor.edits != before:
                        return


def _source_ops(node: ir.Node) -> list[str]:
    """Return the operators that compute the node's inputs."""
    return [source.op_type for value in node.inputs if value and (source := value.producer())]


def run_to_fixpoint(editor: Editor, stages: Sequence[Stage], log: Log) -> None:
    """Run the first stage that has not seen the model as it is now, until there is no such stage."""
    runs: list[Callable[[], _Plans]] = []
    for stage in stages:
        if not isinstance(stage, Walk):
            runs.append(_Worklist(editor, stage, log).plans)
        elif stage.name not in editor.options.skip:
            runs.append(partial(_plans_of_walk, editor, stage))

    edits_seen = dict.fromkeys(runs, -1)
    while stale := [run for run in runs if edits_seen[run] != editor.edits]:
        with editor.removing_at_once():
            for name, plan in stale[0]():
                if name != GUARD and _is_refused(editor, name, plan, log):
                    continue
                if log.edits_left <= 0:
                    log.unfinished = Unfinished(name, plan.anchor)
                    return
                before = editor.edits
                editor.commit(plan, name)
                if editor.edits != before:
                    log.edits_left -= 1
                    PROGRESS.get().rewrites += 1
                log.note_fused(editor, plan, name)
        edits_seen[stale[0]] = editor.edits


def _plans_of_walk(editor: Editor, walk: Walk) -> _Plans:
    for plan in walk.plans(editor):
        yield walk.name, plan


def _is_refused(editor: Editor, name: str, plan: Plan, log: Log) -> bool:
    """Return whether the editor objects to `plan`. A fusion that it refuses is a near miss."""
    objection = editor.objection(plan)
    if objection is None:
        return False
    if not editor.budget.allows(plan.growth):
        editor.budget.note_refusal()
    if plan.fused and plan.anchor:
        log.misses[name, plan.anchor] = Declined(objection)
    return True
