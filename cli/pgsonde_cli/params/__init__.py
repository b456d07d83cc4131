"""Options that commands share, and values as people type them."""
