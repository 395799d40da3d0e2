"""`--dynamic` frees fixed axes. This is what freeing a batch and freeing a length have in common."""

EVERY_INPUT = ""  # No value has this name, so the command line's `--dynamic batch` can use it.
