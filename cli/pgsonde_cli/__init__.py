"""Commands and views. No analysis of its own."""
