"""Reads PostgreSQL's structs from the server's shared memory, without taking a lock."""
