"""The error that commands show as a message, without a traceback."""

__all__ = ["PgsondeError"]


class PgsondeError(Exception):
    """A failure that the user can act on. The message says what failed, why and what to do."""
