"""pgsonde's tests."""
