"""What the server's processes did: waits, queries, locks, slots and decoders."""
