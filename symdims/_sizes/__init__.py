"""This package chooses sizes for a model's input dims, from the formulas of the dims inside it."""
