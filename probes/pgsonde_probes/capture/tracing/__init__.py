"""Loads the BPF programs, decodes their messages, and keeps their overhead within its limits."""
