"""Findings on connections, CPU time, memory, reads, temporary files and other waits."""
