"""Runs the sources of events against a server, and hands out or stores what they find."""
