"""Predicts each cache's reads at other sizes, and chooses one."""
