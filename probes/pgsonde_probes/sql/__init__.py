"""The SQL connection, its polls, and query text."""
