"""This package times two models against each other."""
