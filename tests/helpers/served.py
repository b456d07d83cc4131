"""Runs the real `pgsonde serve` on loopback, and reads its metrics."""

import re
import subprocess
import threading
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers.processes import PGSONDE


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[str]
    address: str
    log: list[str]

    def text(self) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/metrics", timeout=10) as response:
            return str(response.read().decode())

    def value(self, name: str, **labels: str) -> float | None:
        """The sum of the series that have these labels, if there are any."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.text())
            for sample in family.samples
            if sample.name == f"pgsonde_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


@contextmanager
def served(*options: object, prefix: Sequence[str] = ()) -> Iterator[Served]:
    command = [*prefix, *map(str, (PGSONDE, "serve", "--listen", 0, *options))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: list[str] = []
        reader = threading.Thread(target=log.extend, args=[process.stderr])
        try:
            for line in process.stderr:
                log.append(line)
                if found := re.match(r"Serving http://(\S+)/metrics", line):
                    break
            else:
                raise RuntimeError(f"serve did not start: {''.join(log)}")
            reader.start()
            yield Served(process, found[1], log)
        finally:
            process.terminate()
            if reader.is_alive():
                reader.join()
