"""Rewrites that remove shape arithmetic and layout operators. Internal."""

from symdims._simplify.driver import simplify

__all__ = ["simplify"]
