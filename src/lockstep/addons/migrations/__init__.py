"""Rewrites what earlier releases saved into today's form. No other code knows what those releases did."""
