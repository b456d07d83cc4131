"""How `tune` changes a server, and takes a change back."""
