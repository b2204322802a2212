"""From rows to batches: splits, the token cache and streams."""
