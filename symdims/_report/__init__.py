"""This package turns what inference and the rewrites found into records and text for users."""
