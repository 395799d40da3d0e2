"""Derive the dims of every value in a model. Internal; reads the model and never changes it."""
