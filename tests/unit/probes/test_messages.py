"""A long text comes from the kernel in pieces."""

from pgsonde_probes.bpf.bindings import QUERY_BYTES, ContextMessage, MessageKind
from pgsonde_probes.capture.tracing.messages import decode_messages
from pgsonde_probes.sql.client.encodings import DatabaseEncodings


def pieces(text, sender):
    starts = range(0, len(text), QUERY_BYTES)
    kinds = [MessageKind.TEXT] * (len(starts) - 1) + [MessageKind.CONTEXT]
    parts = [text[start : start + QUERY_BYTES].encode() for start in starts]
    return [
        bytes(ContextMessage(kind=kind, id=sender, sender=sender, piece=number, query=part))
        for number, (kind, part) in enumerate(zip(kinds, parts, strict=True))
    ]


def queries(messages, unfinished):
    encodings = DatabaseEncodings()
    contexts = decode_messages(b"".join(messages), {}, 0, False, unfinished, encodings).contexts
    return {number: context.query for number, context in contexts.items()}


def test_pieces_of_two_senders_across_two_intervals():
    a, b = (pieces(f"SELECT '{'secret ' * 400}' FROM t{n}", n) for n in (2, 3))
    unfinished = {}
    assert queries([a[0], b[0], b[1]], unfinished) == {}
    assert queries([a[1], b[2], a[2]], unfinished) == {
        2: "SELECT $1 FROM t2",
        3: "SELECT $1 FROM t3",
    }
    assert not unfinished


def test_a_text_without_its_start_is_dropped_and_an_abandoned_start_is_forgotten():
    long = pieces(f"SELECT '{'secret ' * 400}'", 2)
    assert queries(long[1:], {}) == {}
    assert queries([*long[:2], *pieces("SELECT a", 2)], {}) == {2: "SELECT a"}
