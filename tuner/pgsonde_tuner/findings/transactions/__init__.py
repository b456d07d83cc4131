"""Findings on transactions and snapshots that stay open, and on wraparound."""
