"""This package fuses rotary position embeddings: half-split, interleaved and partial."""
