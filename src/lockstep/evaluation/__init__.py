"""One loop that runs a network over data sets, and what is computed from it: scores and calibration."""
