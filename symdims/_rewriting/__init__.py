"""Change a graph while keeping its inferred shapes current. Internal; shared by simplifications and fusions."""
