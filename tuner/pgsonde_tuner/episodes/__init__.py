"""Divides a recording into episodes, so that each finding is judged on its own time alone."""
