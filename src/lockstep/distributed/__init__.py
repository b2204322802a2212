"""Ranks, their launchers and signals, and the reducers that add up their gradients."""
