"""What test_platforms.py runs on arm64. It leaves what it saw in /results."""

import json
import os
import platform
import time
from pathlib import Path

from pgsonde_probes.capture.checks import check_host, check_server
from pgsonde_probes.recording.model import StackKind
from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.scenarios import decoding
from pgsonde_workloads.steps import subtransactions
from tests.helpers.support import (
    PGSONDE,
    SCAN,
    advice,
    in_background,
    make_thrash,
    pgsonde,
    recorded,
)

RESULTS, RECORDING = Path("/results"), Path("/tmp/r.sonde")
SETTINGS = decoding.SETTINGS | {"logical_decoding_work_mem": "64kB"}
SETTINGS |= {"subtransaction_buffers": "16", "autovacuum": "off", "jit": "off"}

Path(PGSONDE).write_text("#!/usr/bin/python3\nfrom pgsonde_cli.main import main\nmain()\n")
os.chmod(PGSONDE, 0o755)
with Cluster(Path("/usr/lib/postgresql/17/bin"), SETTINGS) as cluster:
    decoding.bulk_load(130_000)(cluster)
    ((end,),) = cluster.sql("SELECT pg_current_wal_lsn()")
    make_thrash(cluster)
    checks = [*check_host(), *check_server(cluster.server, "")]
    print(*checks, sep="\n", flush=True)
    holder, waiter = cluster.session(), cluster.session()
    holder.execute("CREATE TABLE locked ()")
    before = cluster.slru_stats()["subtransaction"]
    with recorded(cluster, RECORDING, stacks=frozenset(StackKind)):
        cluster.sql(subtransactions(5000))
        cluster.sql(SCAN)  # which evicts the pages that those dirtied
        peek = f"pg_logical_slot_peek_changes('{decoding.SLOT}', '{end}', NULL)"
        cluster.sql(f"SELECT count(*) FROM {peek}")
        holder.execute("BEGIN; LOCK locked")
        thread = in_background(waiter, "TABLE locked")
        time.sleep(4)
        holder.execute("COMMIT")
        thread.join()
    after = cluster.slru_stats()["subtransaction"]
    ((spill_bytes,),) = cluster.sql("SELECT spill_bytes FROM pg_stat_replication_slots")
pgsonde("flame", RECORDING, "-o", RESULTS / "cpu.folded")
seen = {
    "machine": platform.machine(),
    "checks": {check.name: check.status for check in checks},
    "reads": after.reads - before.reads,
    "writes": after.writes - before.writes,
    "spill_bytes": spill_bytes,
    "advice": advice(RECORDING),
}
(RESULTS / "seen.json").write_text(json.dumps(seen))
