"""`--dynamic` frees fixed axes. This is what freeing a batch and freeing a length have in common."""
