"""The options that commands share, and the parsing of times, sizes and durations."""
