"""Findings on the SLRU caches, and on the subtransactions, multixacts and queue that they hold."""
