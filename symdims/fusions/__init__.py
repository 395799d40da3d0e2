"""These rules replace groups of nodes by fused operators. None of them is public."""
