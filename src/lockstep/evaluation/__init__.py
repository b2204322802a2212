"""One loop that runs a network over data sets, and the table of rows that it gives, and what is computed from them."""
