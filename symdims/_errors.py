class SymdimsError(Exception):
    """symdims cannot work with a model, a file or an option. The message is one line and names the cause."""
