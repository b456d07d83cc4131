"""The source for the BPF programs' messages: statements, single events and decoders' stacks."""

from dataclasses import replace

from ...recording.model import DECODER_TIME, OverflowEvent
from ...sql.client.encodings import DatabaseEncodings
from ..tracing.messages import Pieces, decode_messages
from .base import Capture, Source, TickBuilder
from .tracing import TracingSource

__all__ = ["MessageSource"]

_OVERFLOWS_KEPT = 10


class MessageSource(Source):
    """Decodes the messages in each batch that the tracer has taken."""

    tables = (DECODER_TIME,)

    def __init__(self, capture: Capture, tracing: TracingSource, encodings: DatabaseEncodings):
        self._capture, self._tracing, self._encodings = capture, tracing, encodings
        self._unfinished: Pieces = {}

    def fill(self, tick: TickBuilder) -> None:
        self.latest = messages = decode_messages(
            self._tracing.batch.messages,
            self._tracing.layout.backend_types,
            self._capture.origin_ns,
            self._capture.probes.keep_literals,
            self._unfinished,
            self._encodings,
        )
        tick.contexts |= messages.contexts
        tick.names |= messages.names
        tick.wait_events = messages.waits
        if phases := self._tracing.phases:
            tick.tables[DECODER_TIME] = phases.rows(messages.stacks)
        still_open = {overflow.xid for overflow in tick.counters.overflows}
        overflows = tuple(
            OverflowEvent(event.time_ns, event.row.pid, event.xid, event.row.context)
            for number, event in enumerate(messages.overflows)
            if number < _OVERFLOWS_KEPT or event.xid in still_open
        )
        tick.counters = replace(tick.counters, overflow_events=overflows)
