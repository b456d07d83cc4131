"""Runs pgbench against a throwaway cluster."""

import re
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from pgsonde_probes.errors import PgsondeError

from .cluster import Cluster
from .sandbox import last_lines

__all__ = ["Load", "Pgbench", "Throughput"]


@dataclass(frozen=True)
class Load:
    """A pgbench load. It runs for `seconds`, unless `transactions` gives a count per client."""

    scripts: Sequence[str] = ()
    """pgbench scripts, as text. With none, pgbench runs its TPC-B."""
    clients: int = 8
    seconds: int = 10
    transactions: int | None = None
    seed: int = 1
    options: Sequence[str] = ()


@dataclass(frozen=True)
class Throughput:
    transactions: int
    tps: float
    latency_ms: float
    each_second: tuple[float, ...] = ()
    """The transactions per second in each of pgbench's --progress lines."""


class Pgbench:
    """A pgbench process, which starts at once and runs in the background."""

    def __init__(self, cluster: Cluster, load: Load) -> None:
        command = [str(cluster.bindir / "pgbench"), "--no-vacuum", f"--random-seed={load.seed}"]
        command += ["-c", str(load.clients), "-j", str(min(2, load.clients)), *load.options]
        command += (
            ["-t", str(load.transactions)] if load.transactions else ["-T", str(load.seconds)]
        )
        for script in load.scripts:
            name = f"script-{hash(script) % 2**32:08x}.sql"
            command += ["-f", cluster.sandbox.write(name, script).name]
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = cluster.sandbox.spawn([*command, cluster.conninfo], self._output)

    def is_done(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """End the run early, with no result."""
        self._process.terminate()
        self._process.wait()
        self._output.close()

    def finish(self) -> Throughput:
        """End a timed run early, with its result. SIGALRM tells pgbench that its time is up."""
        self._process.send_signal(signal.SIGALRM)
        return self.result()

    def result(self) -> Throughput:
        """Wait for the run to end, and return its throughput."""
        self._process.wait()
        with self._output as file:
            file.seek(0)
            output = file.read()
        pattern = r"actually processed: (\d+).*?latency average = ([\d.]+) ms.*?tps = ([\d.]+)"
        found = re.search(pattern, output, re.DOTALL)
        if self._process.returncode or not found:
            raise PgsondeError(f"pgbench failed: {last_lines(output)}")
        progress = tuple(
            map(float, re.findall(r"^progress: .*? ([\d.]+) tps", output, re.MULTILINE))
        )
        return Throughput(int(found[1]), float(found[3]), float(found[2]), progress)
