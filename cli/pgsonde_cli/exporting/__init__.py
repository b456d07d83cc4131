"""Writes a range of a recording or history as CSV, Parquet or JSON lines."""
