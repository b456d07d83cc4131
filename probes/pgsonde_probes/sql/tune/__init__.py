"""What `tune` does over SQL: it changes settings, finds pending edits and measures throughput."""
