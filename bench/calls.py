"""Checks calls and their latency against the server's and the client's own figures."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

from pgsonde_tuner.activity.summary import Activity
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.steps import load_pgbench_tables
from tests.helpers.calls import calls_of, summed
from tests.helpers.support import BINDIRS, NINETEEN

from .interleaving import interleave
from .markdown import table
from .overhead import commands
from .recorder import recording

_SERVERS = {name: BINDIRS[name] for name in ("14", "15", "16", "17", "18")} | {"19": NINETEEN}
_SECONDS = 10
_PREPARED = "--protocol=prepared"
_LOOKUP = "SELECT abalance FROM pgbench_accounts WHERE aid = "
_LOOKUPS = f"\\set a random(1, 100000)\n{_LOOKUP}:a;\n"
_RARELY_SLOW = "\\set r random(1, 10000)\n\\if :r = 1\nSELECT pg_sleep(0.1);\n\\else\n{}\\endif\n"
# The share of the calls that are slow, and the seconds that the quick and the slow ones sleep.
_SHAPES = {"two humps": (0.2, 0.002, 0.02), "one slow call in 10,000": (0.0001, 0.002, 0.2)}
_STORM = """CREATE UNLOGGED TABLE seen (n int PRIMARY KEY); INSERT INTO seen VALUES (1);
CREATE FUNCTION storm() RETURNS void LANGUAGE plpgsql AS $$ BEGIN FOR i IN 1..20 LOOP
    BEGIN INSERT INTO seen VALUES (1); EXCEPTION WHEN unique_violation THEN END;
END LOOP; END $$"""
_ERRORS_A_CALL = 20
_STORM_COMMANDS = ("serve", "serve --no-calls")


def _recorded(cluster: Cluster, *loads: Load) -> Activity:
    cluster.sql("SELECT pg_stat_statements_reset()")
    with recording(cluster) as usage:
        for running in [Pgbench(cluster, load) for load in loads]:
            running.result()
    return summed(usage.path)


def _server_calls(cluster: Cluster, words: str) -> int:
    query = f"SELECT sum(calls) FROM pg_stat_statements WHERE strpos(query, '{words}') = 1"
    return int(cluster.sql(query)[0][0] or 0)


def _counts(cluster: Cluster) -> Iterator[str]:
    paced = Load([_LOOKUPS], seconds=_SECONDS, options=[_PREPARED, "--rate=1000"])
    ours = calls_of(_recorded(cluster, paced), _LOOKUP)
    yield f"{ours.times / _server_calls(cluster, _LOOKUP) - 1:+.2%}"
    saturated = Load([_RARELY_SLOW.format(_LOOKUPS)], seconds=_SECONDS, options=[_PREPARED])
    ours = calls_of(activity := _recorded(cluster, saturated), _LOOKUP)
    theirs, slow = _server_calls(cluster, _LOOKUP), _server_calls(cluster, "SELECT pg_sleep")
    yield f"{theirs / _SECONDS:,.0f}"
    yield f"{ours.times / theirs - 1:+.1%} (±{ours.error / theirs:.1%})"
    yield f"{calls_of(activity, 'pg_sleep').times} of {slow}"


def _client_seconds(log: Path) -> Sequence[Sequence[float]]:
    """Return the latencies in pgbench's log, by script, without the lag behind its schedule."""
    seconds: tuple[list[float], list[float]] = [], []
    for path in log.parent.glob(f"{log.name}.*"):
        for words in map(str.split, path.read_text().splitlines()):
            seconds[int(words[3])].append((int(words[2]) - int(words[6])) / 1e6)
        path.unlink()
    return seconds


def _latencies(cluster: Cluster, shape: tuple[float, float, float], is_busy: bool) -> list[str]:
    share, quick, slow = shape
    script = (
        f"\\set s case when random(1, 10000) <= {share * 10000:.0f} then {slow} else {quick} end"
    )
    log = cluster.sandbox.path / "latencies"
    options = [_PREPARED, "--rate=1000", "--log", f"--log-prefix={log}"]
    load = Load(
        [f"{script}\nSELECT pg_sleep(:s);\n", "SELECT;\n"], 16, 2 * _SECONDS, options=options
    )
    other = replace(load, scripts=[_LOOKUPS], clients=4, options=[_PREPARED, "--rate=15000"])
    ours = calls_of(_recorded(cluster, load, *[other] * is_busy), "pg_sleep")
    sleeps, empty = _client_seconds(log)
    theirs = [each - median(empty) for each in quantiles(sleeps, n=100)]
    pairs = ((ours.quantile_seconds(n / 100) or 0, theirs[n - 1]) for n in (50, 99))
    cells = [f"{a * 1e3:.2f} ms ({a / b - 1:+.1%})" for a, b in pairs]
    slow_calls = f"{ours.slower_than(0.1)} of {sum(each > 0.1 for each in sleeps)}"
    return ["sampled" if ours.variance else "counted", *cells, slow_calls]


def run_accuracy(bindir: Path) -> str:
    counts, latencies = [], []
    for name, folder in _SERVERS.items():
        with Cluster(folder, {"shared_preload_libraries": "pg_stat_statements"}) as cluster:
            load_pgbench_tables(cluster, 1)
            cluster.sql("CREATE EXTENSION pg_stat_statements")
            counts.append([name, *_counts(cluster)])
            latencies += [
                [label, *_latencies(cluster, shape, is_busy)]
                for label, shape in (_SHAPES.items() if name == "15" else ())
                for is_busy in (False, True)
            ]
    headers = ["PostgreSQL", "at 1,000 per second", "saturated: calls per second"]
    headers += ["difference (stated error)", "calls of 100 ms"]
    shapes = ["latency", "calls were", "p50", "p99", "calls over 100 ms"]
    return f"{table(headers, counts)}\n\n{table(shapes, latencies)}"


def run_storm(bindir: Path) -> str:
    with Cluster(BINDIRS["15"]) as cluster:
        cluster.sql(_STORM)
        load = Load(["SELECT storm();\n"], clients=4, options=[_PREPARED])
        with ExitStack() as running:
            tps, shares = interleave(
                cluster, load, commands(running, cluster, *_STORM_COMMANDS), 300, 0.05
            )
        with recording(cluster) as usage:
            raised = Pgbench(cluster, load).result().transactions * _ERRORS_A_CALL
        (count,) = (each for key, each in summed(usage.path).errors.items() if key.caught)
    rows = [["caught errors per second", f"{tps * _ERRORS_A_CALL:,.0f}"]]
    rows += [[f"throughput lost to {label}", share] for label, share in shares.items()]
    difference = f"{count.times / raised - 1:+.1%} (±{count.error / raised:.1%})"
    return table(["", "measured"], [*rows, ["difference in the count (stated error)", difference]])
