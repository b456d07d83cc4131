"""Finds a server, and reads its host, binary and memory."""

from .process import Server, find_server, list_servers

__all__ = ["Server", "find_server", "list_servers"]
