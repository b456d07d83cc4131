"""Reads the server's CPU and memory limits, and its use of them, from /proc and cgroups."""
