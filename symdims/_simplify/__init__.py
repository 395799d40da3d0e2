"""Rules that remove shape arithmetic and layout operators."""
