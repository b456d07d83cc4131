"""Findings on writing, flushing and archiving WAL, and on checkpoints."""
