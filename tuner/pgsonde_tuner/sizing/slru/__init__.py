"""Sizes the SLRUs, from a trace of their misses or else from SQL alone."""
