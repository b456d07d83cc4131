"""Findings on logical decoding."""
