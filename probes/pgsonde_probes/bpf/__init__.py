"""The BPF programs, their loader, and its binding."""
