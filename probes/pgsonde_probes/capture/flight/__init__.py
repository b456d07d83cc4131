"""The flight recorder: the last minutes in memory, and a folder of recordings with a cap."""
