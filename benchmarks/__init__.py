"""Compare symdims with its peers: `python -m benchmarks`. docs/benchmarks.md has the method and the results."""
