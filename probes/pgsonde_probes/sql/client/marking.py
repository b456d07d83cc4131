"""Marks pgsonde's own statements, so that they can be told apart in pg_stat_statements."""

from functools import lru_cache

from ..text.tokens import tokens

__all__ = ["MARK", "marked"]

MARK = "/* pgsonde */"


@lru_cache(maxsize=128)
def marked(message: str) -> str:
    """Return the message with a comment after the first word of each of its statements.

    pg_stat_statements would drop a comment that came before that word.
    """
    parts, is_first = [], True
    for kind, token, _ in tokens(message):
        parts.append(token)
        if token == ";":
            is_first = True
        elif is_first and kind == "other" and token.isalpha():
            parts.append(f" {MARK}")
            is_first = False
    return "".join(parts)
