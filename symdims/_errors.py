class SymdimsError(Exception):
    """A model, file or option that symdims cannot work with. The message is one line and names the cause."""
