"""Predicts each cache's reads at other sizes, and chooses a size within one memory budget."""
