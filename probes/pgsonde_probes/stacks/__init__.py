"""Unwinds stacks, and names their frames."""
