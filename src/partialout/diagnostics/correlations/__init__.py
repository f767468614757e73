"""Partial correlations: those of one fit, and those of all pairs of many columns."""
