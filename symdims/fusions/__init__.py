"""Rules that replace groups of nodes by fused operators; one module or package for each. None is public."""
