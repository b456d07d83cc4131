"""Divides a recording into episodes: the periods in which one problem lasted.

Each finding is then judged on the time of its own episode alone.
"""
