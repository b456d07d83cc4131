"""How the data is kept: in a recording file, in a history, or in memory."""
