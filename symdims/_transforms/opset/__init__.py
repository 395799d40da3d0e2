"""This transform gives a model another opset: a newer one with `converter.py`, an older one with `downgrade.py`."""
