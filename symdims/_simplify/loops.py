from __future__ import annotations

from symdims._rewriting.site import Rule

RULES: list[Rule] = []
