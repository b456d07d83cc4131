"""Removes literals and comments from query text, which may have been cut off anywhere."""

import re
from itertools import count

__all__ = ["strip_literals"]

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_CONTINUED = r"'\s*[\r\n]\s*'"  # two strings with a line break between them are one
_TOKEN = re.compile(
    rf"""
      (?P<string>[eE]'(?:[^'\\]|\\.?|''|{_CONTINUED})*+'?)
    | (?P<plain>(?:[bBxXnN]|[uU]&)?'(?:[^']|'')*+'?)
    | (?P<dollar>(?P<tag>\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$).*?(?:(?P=tag)|\Z))
    | (?P<number>(?:\d[\d_]*+\.?[\d_]*+|\.\d[\d_]*+)(?:[eE][+-]?\d+)?\w*+)
    | (?P<space>\s++|--[^\r\n]*+)
    | (?P<comment>/\*)
    | (?P<other>[{_LETTER}][{_LETTER}0-9$]*+|"[^"]*+"?|\$\d++|.)
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_BEFORE_SIGN = {*"(,=<>+-*/[", "select", "and", "or", "between", "then", "else", "when", "by"}


def _comment_end(text: str, at: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, at):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(text)


def strip_literals(text: str) -> str:
    """Literals become $1, $2 and so on, as in pg_stat_statements, and white space one blank."""
    parts: list[str | None] = []  # None is a literal
    at = 0
    while token := _TOKEN.match(text, at):
        kind, at = token.lastgroup, token.end()
        if kind == "comment":
            at = _comment_end(text, at)
        if kind in ("space", "comment"):
            if parts and parts[-1] != " ":
                parts.append(" ")
        elif kind == "other":
            parts.append(token[0])
        else:
            if kind == "number" and parts[-1:] == ["-"]:
                before = [part for part in parts[-3:-1] if part != " "]
                if before and (before[-1] or "").lower() in _BEFORE_SIGN:
                    parts.pop()
            parts.append(None)
            # Whether \' ends this string depends on a setting, so the rest may be literal too.
            if kind == "plain" and "\\'" in token[0] and text[at:].strip():
                parts.append(" ...")
                break
    used = [int(part[1:6]) for part in parts if part and re.fullmatch(r"\$[0-9]+", part)]
    numbers = count(max(used, default=0) + 1)
    return "".join(f"${next(numbers)}" if part is None else part for part in parts).strip()
