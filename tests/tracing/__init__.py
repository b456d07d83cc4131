"""Real BPF programs on real servers."""
