"""Free the batch, so that each row of the result is what the original gives for that row."""
