"""Findings on standbys, replication slots and subscriptions."""
