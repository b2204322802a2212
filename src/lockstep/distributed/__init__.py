"""Ranks, their launchers and signals, and the strategies that they train under."""
