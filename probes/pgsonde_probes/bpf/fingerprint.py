"""The table by which a BPF program hashes a query without its literals and comments.

It only has to give most executions of a query one hash, and different queries different ones.
literals.py does the exact work, on one text for each hash.
"""

import string
from enum import IntEnum

from .bindings import LEXER_HASHED, LEXER_STATES

__all__ = ["lexer_table"]


class _S(IntEnum):
    CODE, END, WORD, LETTER_E, NUMBER, STRING, E_STRING, ESCAPE = range(8)
    QUOTED, DASH, LINE_COMMENT, SLASH, COMMENT, COMMENT_STAR = range(8, 14)


_OPENERS = {"'": _S.STRING, '"': _S.QUOTED, "-": _S.DASH, "/": _S.SLASH}
_OPENERS |= dict.fromkeys("eE", _S.LETTER_E) | dict.fromkeys(string.digits, _S.NUMBER)
# For the states that ignore their text: the characters that leave them, and where else to go.
_SKIPPING = {
    _S.END: ({}, _S.END),
    _S.STRING: ({"'": _S.CODE}, _S.STRING),
    _S.E_STRING: ({"'": _S.LETTER_E, "\\": _S.ESCAPE}, _S.E_STRING),
    _S.ESCAPE: ({}, _S.E_STRING),
    _S.LINE_COMMENT: ({"\n": _S.CODE, "\r": _S.CODE}, _S.LINE_COMMENT),
    _S.COMMENT: ({"*": _S.COMMENT_STAR}, _S.COMMENT),
    _S.COMMENT_STAR: ({"/": _S.CODE, "*": _S.COMMENT_STAR}, _S.COMMENT),
}
_PAIRS = {
    (_S.LETTER_E, "'"): _S.E_STRING,
    (_S.DASH, "-"): _S.LINE_COMMENT,
    (_S.SLASH, "*"): _S.COMMENT,
}


def _step(state: _S, character: str) -> int:
    in_word = character.isalnum() or character in "_$" or character > "\x7f"
    if character == "\0":
        return _S.END
    if state in _SKIPPING:
        exits, otherwise = _SKIPPING[state]
        return exits.get(character, otherwise)
    if (state, character) in _PAIRS:
        return _PAIRS[state, character]
    if state is _S.QUOTED:
        return (_S.CODE if character == '"' else state) | LEXER_HASHED
    if state is _S.NUMBER and (in_word or character == "."):
        return state
    if state in (_S.WORD, _S.LETTER_E) and in_word:
        return _S.WORD | LEXER_HASHED
    after = _OPENERS.get(character, _S.WORD if in_word else _S.CODE)
    return after if after is _S.NUMBER else after | LEXER_HASHED


def lexer_table() -> bytes:
    """For each state and byte, the next state, with the top bit set if the byte is hashed."""
    table = bytes(_step(state, chr(byte)) for state in _S for byte in range(256))
    return table.ljust(LEXER_STATES * 256, b"\0")
