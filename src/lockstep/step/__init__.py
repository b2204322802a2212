"""One update: its loss, and the optimizer."""
