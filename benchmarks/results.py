"""What a part of the benchmark measured, as kept in the cache folder."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Score:
    """One tool on one model."""

    tool: str
    model: str
    group: str
    figures: dict[str, float]
    fault: str = ""  # the error, or the first thing that is wrong with the result


@dataclass
class Results:
    setting: str
    scores: list[Score] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # by model or tool, the reason

    @property
    def tools(self) -> list[str]:
        return unique(score.tool for score in self.scores)

    @property
    def models(self) -> list[str]:
        return unique(score.model for score in self.scores)

    def of(self, tool: str, group: str | None = None) -> list[Score]:
        return [score for score in self.scores if score.tool == tool and group in (None, score.group)]

    def on(self, model: str) -> list[Score]:
        return [score for score in self.scores if score.model == model]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> Results:
        stored = json.loads(path.read_text())
        return cls(stored["setting"], [Score(**score) for score in stored["scores"]], stored["skipped"])


def total(scores: Iterable[Score], figure: str) -> float:
    return sum(score.figures.get(figure, 0) for score in scores)


def unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
