"""Traces every use of an SLRU page on a patched server, for `--hits`."""

from ._kinds import OnRequest, UsdtProbes

HITS = UsdtProbes(
    wanted=lambda setup: setup.probes.hits,
    feature="hits",
    programs={
        "slru__zero": "pgsonde_zero",
        "slru__read": "pgsonde_read",
        "slru__hit": "pgsonde_hit",
    },
    budget=lambda probes: probes.hits_budget,
    when_spent="Tracing hits has spent its budget, so the recording ends.",
    on_request=OnRequest(
        kind="hits",
        name="tracing hits",
        fires_on="SLRU lookup",
        if_missing="has no probe on SLRU hits; --hits needs pgsonde's patched PostgreSQL. "
        "Without it, sizes from the current one up are still predicted",
    ),
)
ORDER = 80
PROGRAMS = [HITS]
