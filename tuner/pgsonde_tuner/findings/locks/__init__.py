"""Findings on waits for heavyweight and lightweight locks."""
