"""Normalises query text, and removes its literals and passwords. It needs no server."""
