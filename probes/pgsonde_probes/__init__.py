"""Everything that touches a live server, and the recording file that it produces."""
