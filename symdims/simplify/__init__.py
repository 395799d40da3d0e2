"""Rewrites that remove shape arithmetic and layout operators. Internal."""

from symdims.rewriting.editor import Editor


def simplify(editor: Editor) -> None:
    """Simplify until nothing more changes."""
