"""This package determines which sizes of its input dims a model takes, and chooses among them."""
