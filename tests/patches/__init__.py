"""The patched PostgreSQL, and the scripts that build it."""
