"""This package counts multiply-adds and bytes, as numbers or as formulas of the input dims."""
