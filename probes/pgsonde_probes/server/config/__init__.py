"""Reads the server's configuration files, and detects a tool that manages them."""
