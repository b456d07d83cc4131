"""The tables on subtransactions and multixacts, and the datasets on the server's state."""

from typing import NamedTuple

from ..declarations import ContextId, Dataset, KernelRows, Method, Pid, Sum, Table, Tracing


class MultixactSample(NamedTuple):
    """Sampled executions of one statement, and the multixacts that the server made during them."""

    context: ContextId
    pid: Pid
    samples: Sum
    ns: Sum
    multixacts: Sum


MULTIXACT_SAMPLES = Table(
    "multixact_samples",
    MultixactSample,
    KernelRows("MULTIXACTS", 4, {"samples": "times", "multixacts": "extra"}),
    feature="multixacts",
    tracing=Tracing.IO,
    when_tracing=Method.SAMPLED,
    shed_with=("slru_io",),
)


class SubxactOverflow(NamedTuple):
    """The transactions whose subtransaction cache overflowed, from a patched server's probe."""

    context: ContextId
    pid: Pid
    times: Sum


SUBXACT_OVERFLOWS = Table(
    "subxact_overflows",
    SubxactOverflow,
    KernelRows("OVERFLOW", 6),
    feature="overflow_events",
    tracing=Tracing.PROBES,
)


class MultixactCreation(NamedTuple):
    """The multixacts that one statement created, from a patched server's probe."""

    context: ContextId
    pid: Pid
    times: Sum
    members: Sum


MULTIXACTS_CREATED = Table(
    "multixacts_created",
    MultixactCreation,
    KernelRows("MULTIXACTS_CREATED", 7, {"members": "extra"}),
    feature="multixact_creation",
    tracing=Tracing.PROBES,
)

POLLS = Dataset("polls", needs_host=False, when_sampling=Method.COUNTED)
"""The dataset of polls of the statistics views.

In --mode sql, its coverage shows for how long the server did not answer.
"""
HOST = Dataset("host", when_sampling=Method.COUNTED)
"""What only the server's host can tell: its shared memory, /proc and its limits."""
OPEN_OVERFLOWS = Dataset("open_overflows", sql_feature="overflows", when_sampling=Method.COUNTED)
"""Which running transactions have overflowed their subtransaction cache."""
