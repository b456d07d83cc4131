"""A history of 20 minutes by hand, with a gap, two episodes, and hostile text."""

from dataclasses import replace

from pgsonde_probes.recording.model import Blocked, Context, ObjectKey, client_number
from tests.helpers import histories
from tests.helpers.by_hand import QUERY, Scene, samples, session, wait
from tests.helpers.kernel_rows import Kind
from tests.helpers.stack_model import HOSTILE

START = histories.MIDNIGHT + 3 * 3600  # 03:00 in UTC
FORMULA = "=cmd|' /C calc'!A0"
NEAR, FAR = "10.0.0.1", "2001:db8::7"
_CONTEXTS = {
    2: Context(QUERY, None, 5, 10, "web", "client backend"),
    3: Context(HOSTILE, None, 5, 10, FORMULA, "client backend"),
}


def _ticks(scene):
    names = {ObjectKey("client", 0, client_number(each)): each for each in (NEAR, FAR)}
    for tick in scene.ticks():
        yield replace(tick, contexts=_CONTEXTS, names={**tick.names, **names})


def _scene(seconds, holder, since, until, waiters):
    """QUERY always takes half a CPU. From FAR, HOSTILE waits for a lock for a while."""

    def during(end):
        fields = {"context": 3, "blocker": client_number(FAR), "extra": 10**9, "mode": 1}
        pids = range(100, 100 + waiters) if since < end <= until else ()
        return [samples(Kind.ASLEEP, 1, "Lock:relation", pid=pid, **fields) for pid in pids]

    def sql(second):
        pids = range(100, 100 + waiters) if since < second <= until else ()
        lock = ((holder,), "relation", "AccessShareLock", 5, None, None, second - since)
        holding = (session(holder, application="\x1b[31m<b>"),)
        return {"blocked": tuple(Blocked(pid, *lock) for pid in pids), "involved": holding}

    wait("Lock:relation", 0)
    running = [samples(Kind.ON_CPU, 0.512, blocker=client_number(NEAR))]
    features = ("waits", "queries", "query_cpu", "locks")
    return Scene(running, sql=sql, features=features, seconds=seconds, during=during, sampled=True)


def write(path):
    """PID 60 blocks four from 03:02 to 03:03, and PID 61 one from 03:15 to 03:15:20."""
    for start, scene in ((0, _scene(600, 60, 120, 180, 4)), (720, _scene(480, 61, 180, 200, 1))):
        run = replace(scene.header(), started_at=START + start, cpus=2, mode="sample")
        histories.write(path, run, _ticks(scene))
    return path
