"""Opens and runs pgsonde's own SQL session, within limits that keep it harmless to the server."""
