"""What `tune` should change, and whether that did any good."""
