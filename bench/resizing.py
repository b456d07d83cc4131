"""Resizing an SLRU under load, by a reload and by itself, and what that costs a hit."""

import re
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenario import all_scenarios
from pgsonde_workloads.steps import open_transaction, subtransactions

from .builds import sibling
from .markdown import median_and_range, table
from .turns import warm_server

_LEAD_SECONDS, _SECONDS, _SETTLED_SECONDS = 1, 5, 1
_PAIRS = 7
_RESIZED = r"^(\S+ \S+) .*resized cache"
# For each workload: sizes at which it has no reads, and the transactions per client to warm up.
_WORKLOADS = {
    "subtrans": ({"subtransaction": 1024}, 500),
    "multixact-long": ({"multixact_offset": 1024, "multixact_member": 2048}, 8000),
}
_LOOKUPS = {
    "a read of pg_subtrans": "SubTransGetParent",
    "a write to pg_subtrans": "SubTransSetParent",
    "a read of pg_xact": "TransactionIdGetStatus",
    "a commit": "TransactionIdSetTreeStatus",
}


@dataclass(frozen=True)
class _Run:
    tps_before: float
    tps: float
    """The transactions per second, from one second after the change until five seconds after it."""
    longest_seconds: float
    """The duration of the longest transaction after the change."""
    pause_seconds: float
    """The longest time in which no transaction ended."""
    resized_seconds: list[float]


def _configure(cluster: Cluster, settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        cluster.sql(f"ALTER SYSTEM SET {name} = {value}")
    cluster.sql("SELECT pg_reload_conf()")


def _run(cluster: Cluster, load: Load, seed: int, settings: Mapping[str, object]) -> _Run:
    """Run the load, and change the settings in the middle. A failed transaction is an error."""
    options = [*load.options, "--log", "--log-prefix=each"]
    seconds, logged = _LEAD_SECONDS + _SECONDS + 1, cluster.log.stat().st_size
    pgbench = Pgbench(cluster, replace(load, seconds=seconds, seed=seed, options=options))
    time.sleep(_LEAD_SECONDS + 0.2)
    at = time.time()
    _configure(cluster, settings)
    pgbench.result()
    ends = []
    for path in cluster.sandbox.path.glob("each.*"):
        for _, _, micros, _, second, fraction in map(str.split, path.read_text().splitlines()):
            ends.append((int(second) + int(fraction) / 1e6 - at, int(micros) / 1e6))
        path.unlink()
    after = sorted(each for each in ends if 0 <= each[0] < _SECONDS)
    stamps = re.findall(_RESIZED, cluster.log.read_text()[logged:], re.MULTILINE)
    return _Run(
        sum(-_LEAD_SECONDS <= end < 0 for end, _ in ends) / _LEAD_SECONDS,
        sum(end >= _SETTLED_SECONDS for end, _ in after) / (_SECONDS - _SETTLED_SECONDS),
        max(seconds for _, seconds in after),
        max(b[0] - a[0] for a, b in pairwise(after)),
        [datetime.fromisoformat(stamp).timestamp() - at for stamp in stamps],
    )


def _in_use(cluster: Cluster) -> dict[str, int]:
    ((text,),) = cluster.sql("SHOW slru_buffers_in_use")
    return {name: int(size) for name, size in re.findall(r"(\w+)_buffers=(\d+)", text)}


def _megabytes(cluster: Cluster) -> float:
    """Return the memory that the kernel has allocated to the server's SLRUs, in MB."""
    mapped = Path(f"/proc/{cluster.postmaster.pid}/map_files").iterdir()
    return sum(m.stat().st_blocks for m in mapped if "memfd:pg_" in str(m.readlink())) / 2048


def _against_fixed(
    stack: ExitStack, bindir: Path, name: str, off: Mapping[str, object], on: Mapping[str, object]
) -> tuple[Cluster, list[tuple[_Run, _Run]]]:
    """Compare a server that started with enough buffers with one that is resized in each run."""
    scenario, (sizes, warm_up) = all_scenarios()[name], _WORKLOADS[name]
    fixed, changing = (warm_server(stack, scenario, bindir, own, warm_up) for own in (sizes, {}))

    def changed(seed: int) -> _Run:
        _configure(changing, off)
        return _run(changing, scenario.load, seed, on)

    return changing, alternate(lambda seed: _run(fixed, scenario.load, seed, {}), changed, _PAIRS)


def _speeds(pairs: list[tuple[_Run, _Run]]) -> list[str]:
    return [
        f"{median(b.tps_before / a.tps_before for a, b in pairs):.2f}",
        median_and_range((b.tps / a.tps for a, b in pairs), ".2f"),
        median_and_range((max(b.resized_seconds) for _, b in pairs), ".3f"),
    ]


def run_reload(bindir: Path) -> str:
    rows = []
    for major in (15, 18):
        off, on = ({"subtransaction_buffers": size} for size in (32, 1024))
        with ExitStack() as stack:
            pairs = _against_fixed(stack, sibling(bindir, f"{major}-patched"), "subtrans", off, on)[
                1
            ]
        worst = (
            " / ".join(f"{1000 * max(map(field, side)):.0f}" for side in zip(*pairs, strict=True))
            for field in (lambda run: run.longest_seconds, lambda run: run.pause_seconds)
        )
        rows.append([major, *_speeds(pairs), *worst])
    headers = ["version", "speed before", "speed after", "resized after, s"]
    return table([*headers, "longest transaction, ms", "longest pause, ms"], rows)


def run_autosize(bindir: Path) -> str:
    rows = []
    for major, name in [(major, name) for major in (15, 18) for name in _WORKLOADS]:
        off, on = {"slru_autosize": "off"}, {"slru_autosize": "on"}
        with ExitStack() as stack:
            cluster, pairs = _against_fixed(
                stack, sibling(bindir, f"{major}-patched"), name, off, on
            )
            sizes, grown, began = _in_use(cluster), _megabytes(cluster), time.monotonic()
            _configure(cluster, {"slru_autosize_delay": 1})
            while (now := _in_use(cluster)) != sizes | _floors(cluster, now):
                time.sleep(0.2)
            delays, back = time.monotonic() - began, _megabytes(cluster)
        chosen = " and ".join(str(sizes[cache]) for cache in _WORKLOADS[name][0])
        rows.append(
            [name, major, *_speeds(pairs), chosen, f"{grown:.1f} to {back:.1f}", f"{delays:.0f}"]
        )
    headers = ["workload", "version", "speed before", "speed after", "last resize after, s"]
    return table([*headers, "buffers", "MB, after the load", "delays until then"], rows)


def _floors(cluster: Cluster, caches: Mapping[str, int]) -> dict[str, int]:
    settings = dict(cluster.sql("SELECT name, setting FROM pg_settings"))
    return {name: int(settings[f"{name}_buffers"]) for name in caches}


def _instructions(bindir: Path) -> dict[str, int]:
    """Return each function's inclusive instruction count, in a session whose lookups all hit."""
    with Cluster(bindir, {"autovacuum": "off"}) as cluster:
        cluster.sql("CREATE TABLE scratch (n int)")
        cluster.stop()
        cluster.launcher = ["valgrind", "--tool=callgrind"]
        cluster.start()
        open_transaction(cluster, savepoints=100)
        with cluster.session() as session:
            path = cluster.sandbox.path / f"callgrind.out.{session.info.backend_pid}"
            session.execute(subtransactions(20_000))
            for _ in range(300):
                session.execute("INSERT INTO scratch VALUES (1)")
            session.execute("SELECT count(*) FROM scratch")
        assert not cluster.slru_stats()["subtransaction"].reads
        cluster.stop()
        command = [
            "callgrind_annotate",
            "--inclusive=yes",
            "--threshold=100",
            "--auto=no",
            str(path),
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counts = {
        f: re.findall(rf"^ *([\d,]+) .*:{f}\b", report, re.MULTILINE) for f in _LOOKUPS.values()
    }
    return {name: max(int(n.replace(",", "")) for n in found) for name, found in counts.items()}


def run_hit_path(bindir: Path) -> str:
    columns = []
    for major in (15, 18):
        names = f"{major}-patched-before-Resize", f"{major}-patched"
        before, after = (_instructions(sibling(bindir, name)) for name in names)
        columns.append([f"{after[name] / before[name] - 1:+.1%}" for name in _LOOKUPS.values()])
    return table(["hit", "15", "18"], zip(_LOOKUPS, *columns, strict=True))
