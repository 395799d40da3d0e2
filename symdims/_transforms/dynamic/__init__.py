"""`--dynamic` frees fixed axes. This is what freeing a batch and freeing a length have in common."""

# No value has this name. Under it, the command line numbers the names that come alone, as in `--dynamic batch`.
EVERY_INPUT = ""
