"""Takes a new cluster to the end of its XIDs and multixacts."""


def approach_wraparound(cluster):
    """Leaves all three counters a little short of 2^32. A jump can't be longer than 2^31."""
    cluster.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true")
    oldest = 3
    for xid in (2**30, 2**31, 3 * 2**30, 2**32 - 32768):
        cluster.stop()
        member = (2**32 - 40_000) // 1636 * 1636
        counters = [f"-x{xid}", f"-u{oldest}", f"-m{xid},{xid}", f"-O{member}"]
        cluster.run("pg_resetwal", *counters, cluster.data_directory)
        cluster.start()
        freeze(cluster)
        oldest = xid


def freeze(cluster):
    """Lets the server truncate its SLRUs."""
    cluster.run("vacuumdb", "--all", "--freeze", "--maintenance-db", cluster.conninfo)
