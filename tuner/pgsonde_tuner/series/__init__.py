"""Figures over time, and comparisons between recordings."""
