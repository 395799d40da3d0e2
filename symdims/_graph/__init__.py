"""This package checks and walks graphs. It knows nothing of shapes."""
