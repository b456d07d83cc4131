"""Collects data from a live server, one tick per interval, and hands it out or stores it."""
