"""A history: a folder with per-second data on a server for days, and per-minute for months."""
