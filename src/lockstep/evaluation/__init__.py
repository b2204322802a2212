"""One loop that runs a network over data sets, the scores that it gives, and their table."""
