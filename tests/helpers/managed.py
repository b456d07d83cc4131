"""A server as a service offers it: a password login in pg_monitor, over TLS, by a pooler."""

import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psycopg

from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import ISOLATED, PGSONDE, UNPRIVILEGED, need, wait_until

PASSWORD = "tulip-Harbour-91"
# It has no capabilities, and sees none of the server's processes.
OUTSIDER = [*ISOLATED, *UNPRIVILEGED]


def add_monitor(cluster: Cluster) -> None:
    cluster.sql(f"CREATE ROLE monitor LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_monitor")


@dataclass(frozen=True)
class Front:
    """pgbouncer in transaction mode, on loopback."""

    home: Cluster
    port: int

    @property
    def conninfo(self) -> str:
        place = f"host=127.0.0.1 port={self.port} dbname=postgres sslmode=require"
        return f"{place} user=monitor password={PASSWORD}"

    @property
    def options(self) -> list[str]:
        return ["--mode", "sql", "-d", self.conninfo]

    def write_settings(self, cluster: Cluster) -> Path:
        lines = ["[databases]", f"* = host={cluster.sandbox.path}", "[pgbouncer]"]
        lines += ["pool_mode = transaction", "listen_addr = 127.0.0.1", "unix_socket_dir ="]
        lines += [f"listen_port = {self.port}", "auth_type = scram-sha-256", "auth_file = users"]
        lines += ["client_tls_sslmode = require", "client_tls_key_file = tls.key"]
        lines += ["client_tls_cert_file = tls.crt", "server_login_retry = 1"]
        return self.home.sandbox.write("front.ini", "\n".join(lines))


@contextmanager
def front(cluster: Cluster) -> Iterator[tuple[Front, subprocess.Popen[str]]]:
    need(program := shutil.which("pgbouncer", path="/usr/sbin:/usr/bin"), "pgbouncer")
    box = cluster.sandbox
    with socket.create_server(("127.0.0.1", 0)) as free:
        result = Front(cluster, free.getsockname()[1])
    box.write("users", f'"monitor" "{PASSWORD}"\n')
    key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    box.run(["openssl", *key.split(), "-keyout", "tls.key", "-out", "tls.crt"])
    with open(box.path / "front.log", "w") as log:
        process = box.spawn([str(program), result.write_settings(cluster)], log)
    try:
        wait_until(lambda: "process up" in (box.path / "front.log").read_text())
        with psycopg.connect(result.conninfo, autocommit=True) as first:  # the pool keeps it
            first.execute("SELECT")
        yield result, process
    finally:
        process.terminate()
        process.wait()


def record_command(pooler: Front, path: Path, *more: str) -> list[str]:
    return [*OUTSIDER, PGSONDE, "record", *pooler.options, "-o", str(path), *more]


@contextmanager
def slow_link(cluster: Cluster, seconds: float) -> Iterator[str]:
    """Yields a connection string whose messages take that long each way."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
                server.connect(f"{cluster.sandbox.path}/.s.PGSQL.5432")
                other = {server: self.request, self.request: server}
                while data := (end := select.select(other, [], [])[0][0]).recv(1 << 20):
                    time.sleep(seconds)
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever).start()
        try:
            yield f"host=127.0.0.1 port={relay.server_address[1]} user=monitor sslmode=disable"
        finally:
            relay.shutdown()
