"""Kills a server, and waits until it is back."""

import signal
from contextlib import suppress

import psutil
import psycopg

from pgsonde_probes.errors import PgsondeError
from tests.helpers.support import wait_until


def crash(cluster, random):
    """kill -9 of one child, after which the server restarts itself, or of all its processes."""
    postmaster = psutil.Process(cluster.postmaster.pid)
    whole = random.random() < 0.5
    ((checkpointer,),) = cluster.sql(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
    )
    if whole:
        # A child forked after the list is made could wait for ever on a lock of the dead.
        postmaster.suspend()
        wait_until(lambda: postmaster.status() == psutil.STATUS_STOPPED)
    children = postmaster.children()
    for process in [postmaster, *children] if whole else [psutil.Process(checkpointer)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, children)))
    if whole:
        cluster.postmaster.wait()
        wait_until(lambda: starts(cluster))
    wait_until(lambda: accepts(cluster), 120)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def starts(cluster):
    """It refuses while a dying child is still attached to the shared memory."""
    try:
        cluster.start()
    except PgsondeError as error:
        if "still in use" not in str(error):
            raise
        return False
    return True


def accepts(cluster):
    with suppress(psycopg.OperationalError):
        return cluster.sql("SELECT true")
