"""The queries of a poll, which reads the server's statistics views once per second."""
