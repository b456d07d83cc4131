"""Removes passwords, literals and comments from query text, which may be cut off anywhere."""

import re
from itertools import count

from .grouping import Parts, fold_lists, shortened
from .passwords import password_start
from .tokens import tokens

__all__ = ["query_text", "strip_literals"]

_BEFORE_SIGN = {*"(,=<>+-*/[", "select", "and", "or", "between", "then", "else", "when", "by"}
_MORE = " ..."


def query_text(text: str, keep_literals: bool) -> str:
    """What may be stored and shown of a statement. It ends where a password may begin."""
    if not keep_literals:
        return shortened(strip_literals(text))
    end = password_start(text, keep_literals=True)
    return shortened(text if end is None else text[:end].rstrip() + _MORE)


def strip_literals(text: str) -> str:
    """Literals become $1, $2 and so on, as in pg_stat_statements, and white space one blank.

    Lists of constants are folded. The text ends where a password may begin, since a mistyped one
    is no literal.
    """
    end = password_start(text, keep_literals=False)
    text, cut = text[:end], end is not None
    parts: Parts = []
    commented = False
    for kind, token, at in tokens(text):
        if kind in ("space", "comment"):
            commented |= kind == "comment" or token.startswith("--")
            if parts and parts[-1] != " ":
                parts.append(" ")
            continue
        if commented and parts and (token in ";,)" or parts[-2] == "("):
            parts.pop()  # without the comment there would have been no blank
        commented = False
        if kind == "other":
            parts.append(token)
        else:
            if kind == "number" and parts[-1:] == ["-"]:
                before = [part for part in parts[-3:-1] if part != " "]
                if before and (before[-1] or "").lower() in _BEFORE_SIGN:
                    parts.pop()
            parts.append(None)
            # Whether \' ends this string depends on a setting, so the rest may be literal too.
            if kind == "plain" and "\\'" in token and text[at:].strip():
                cut = True
                break
    parts = fold_lists(parts)
    used = [int(part[1:6]) for part in parts if part and re.fullmatch(r"\$[0-9]+", part)]
    numbers = count(max(used, default=0) + 1)
    kept = "".join(f"${next(numbers)}" if part is None else part for part in parts)
    return (kept.rstrip() + _MORE * cut).strip()
