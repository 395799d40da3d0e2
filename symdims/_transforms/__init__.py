"""Transforms change a model's inputs or outputs on request. `records` says what each must then give."""
