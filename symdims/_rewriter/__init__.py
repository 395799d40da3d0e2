"""This package holds what all rewrites share: the graph's facts, plans, the editor and the worklist."""
