"""The flight recorder, which keeps the last minutes in memory and saves them on a trigger."""
