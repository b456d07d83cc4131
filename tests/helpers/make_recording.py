"""Makes a recording for tests/data, and its advice, with the pgsonde of this Python.

It has two runs of a server, SLRU misses, a lock wait, stacks, and a decoder that spills.
As root: unshare --uts python -m tests.helpers.make_recording tests/data/format-N.sonde
"""

import json
import socket
import sys
import time
from pathlib import Path

from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import advice, bindir, in_background, make_thrash, recording_process

SETTINGS = {"subtransaction_buffers": "16", "autovacuum": "off", "wal_level": "logical"}
DECODE = "SELECT count(*) FROM pg_logical_slot_get_changes('feed', NULL, NULL)"


def main(path):
    socket.sethostname("db1")
    with Cluster(bindir("18"), SETTINGS | {"logical_decoding_work_mem": "64kB"}) as cluster:
        cluster.sql("CREATE TABLE orders (n int)")
        cluster.sql("SELECT pg_create_logical_replication_slot('feed', 'test_decoding')")
        cluster.sql("INSERT INTO orders SELECT generate_series(1, 20000)")
        make_thrash(cluster)
        with recording_process(cluster, path, "--stacks", "--rate", "10") as process:
            cluster.sql("SELECT count(*) FROM (SELECT FROM items ORDER BY id LIMIT 5000) s")
            cluster.sql(DECODE.replace("NULL, NULL", "NULL, 1"))
            holder = cluster.session()
            holder.execute("BEGIN; LOCK orders")
            waiter = in_background(cluster.session(), "SELECT count(*) FROM orders")
            time.sleep(2.5)
            holder.execute("COMMIT")
            waiter.join()
            time.sleep(1)
            cluster.restart_on(cluster.bindir)
            next(line for line in process.stderr if "Tracing" in line)
            time.sleep(1)
    text = json.dumps(advice(path, "--run", "1"), indent=1)
    path.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
