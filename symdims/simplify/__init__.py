"""Rewrites that remove shape arithmetic and layout operators. Internal."""

from symdims.simplify.driver import simplify

__all__ = ["simplify"]
