"""The recording file, and the flight recorder's."""
