"""Multiply-adds and memory, as formulas of the input dims or as numbers."""
