"""Recordings and histories of calls and errors, built by hand from known latencies."""

from bisect import bisect_right
from contextlib import closing
from dataclasses import replace

from pgsonde_probes.recording.model import (
    CALL_BUCKETS,
    CALL_PERIODS,
    CALLS,
    ERRORS,
    Call,
    CallPeriod,
    Context,
    Error,
    Interval,
    ObjectKey,
    Tick,
    call_bucket_start_us,
    kernel_tables,
)
from pgsonde_probes.recording.statement_ids import statement_id
from pgsonde_probes.recording.store.window import Window
from tests.helpers import histories
from tests.helpers.by_hand import samples
from tests.helpers.kernel_rows import Kind

LOOKUP, LOOKUP_BY_JOBS, CHECKOUT, REPORT, MARKUP, LOGIN, POLLED_LOOKUP = range(11, 18)
TEXTS = {
    LOOKUP: "SELECT id, total, placed_at FROM orders WHERE customer = $1",
    CHECKOUT: "INSERT INTO orders VALUES ($1, $2)",
    REPORT: "SELECT monthly_report($1)",
    MARKUP: 'SELECT "<b>[red]\x1b[2J" FROM t',
}
IDS = {context: statement_id(text) for context, text in TEXTS.items()}
CONTEXTS = {n: Context(text, n, 5, 10, "web", "client backend") for n, text in TEXTS.items()}
CONTEXTS[LOOKUP_BY_JOBS] = replace(CONTEXTS[LOOKUP], application="jobs")
CONTEXTS[LOGIN] = Context("", None, 0, 0, "", "client backend")
CONTEXTS[POLLED_LOOKUP] = replace(
    CONTEXTS[LOOKUP], query=TEXTS[LOOKUP].replace("orders", "public.orders"), application=""
)
_NAMES = {ObjectKey("database", 0, 5): "shop", ObjectKey("role", 0, 10): "app"}
_STARTS_US = [call_bucket_start_us(bucket) for bucket in range(CALL_BUCKETS)]


def calls(context, times_by_seconds, weight=1):
    """Return a row with so many calls of each length, of which one in `weight` was timed."""
    pairs = times_by_seconds.items()
    times, ns = sum(times_by_seconds.values()), round(sum(s * n for s, n in pairs) * 1e9)
    histogram = sum(n << 32 * (bisect_right(_STARTS_US, s * 1e6) - 1) for s, n in pairs)
    return Call(context, times, ns, times * (weight - 1), histogram=histogram)


def errors(context, times, sqlstate="23505", **fields):
    row = Error(context, sqlstate, "ERROR", False, "", "", "", times)
    return row._replace(**fields)


def on_cpu(context, seconds):
    return samples(Kind.ON_CPU, seconds, context=context)


def header(mode="standard", features=("calls", "errors")):
    usual = histories.header(mode=mode)
    return replace(usual, features=(*usual.features, *features))


def ticks(each_second, seconds=10, contexts=CONTEXTS, has_calls=True):
    """Yield the ticks of a server. `each_second` is a list of rows, or gives one for a second."""
    for second in range(seconds):
        rows = each_second(second) if callable(each_second) else each_second
        called, failed = ([row for row in rows if isinstance(row, t)] for t in (Call, Error))
        tables = dict(kernel_tables([row for row in rows if not isinstance(row, Call | Error)]))
        period = CallPeriod(10**9, 10**9 * any(row.variance for row in called))
        own = {CALLS: called, ERRORS: failed, CALL_PERIODS: [period] * has_calls}
        tables |= {table: found for table, found in own.items() if found}
        span = second * 10**9, (second + 1) * 10**9
        interval = Interval(*span, {}, number=second + 1, sampled=True, tables=tables)
        yield Tick(interval, contexts=contexts, names=_NAMES)


def recording(each_second, seconds=10, run=None, **options):
    window = Window(run or header(), seconds)
    for tick in ticks(each_second, seconds, **options):
        window.append(tick)
    return window.recording()


def history(path, each_second, seconds):
    with closing(histories.writer(path)) as writer:
        histories.store(writer, header(), ticks(each_second, seconds))
    return path


def dropped_index(second):
    """Return a second in which, after the first minute, lookups are slow and checkouts fail."""
    is_late = second >= 60
    duplicate = {"table_name": "orders", "constraint_name": "orders_pkey"}
    login = {"severity": "FATAL", "login_role": "<i>eve", "login_database": "shop"}
    return [
        calls(LOOKUP, {0.065 if is_late else 0.001: 49, 0.2: 1}),
        calls(LOOKUP_BY_JOBS, {0.065 if is_late else 0.001: 10}),
        calls(CHECKOUT, {0.002: 20}),
        calls(REPORT, {0.0001: 60_000 if is_late else 20_000}, weight=50),
        calls(MARKUP, {0.003: 1}),
        errors(REPORT, 7, "22012", caught=True, message="division by zero"),
        on_cpu(LOOKUP, 0.5),
        on_cpu(REPORT, 0.25),
        *[errors(CHECKOUT, 11, **duplicate), errors(LOGIN, 1, "28P01", **login)] * is_late,
    ]
