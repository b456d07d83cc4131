"""Counts each statement's calls from pg_stat_statements, and finds its text."""
