"""This package derives the dims of every value in a model. Only `annotate` changes the model.

Start with `result.Inference`. It runs the `engine`, which applies the shape rules of `_ops` and collects what they
demand in a `table`. `annotations` then decides what to write for each value.
"""
