"""What a named workload is. Each module in scenarios/ lists its own in SCENARIOS."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from . import scenarios
from .cluster import Cluster
from .pgbench import Load

__all__ = ["Scenario", "all_scenarios", "with_setup"]


@dataclass(frozen=True)
class Scenario:
    """A named way to prepare a cluster, and the load to run on it."""

    name: str
    summary: str
    prepare: Callable[[Cluster], Cluster | None]
    """A function that loads the data, and opens any session that stays open during the load.

    If it returns a standby, the load runs on that standby.
    """
    load: Load
    settings: Mapping[str, str] = field(default_factory=dict)


def all_scenarios() -> dict[str, Scenario]:
    """Return the scenarios of every module in scenarios/, by name."""
    modules = (
        importlib.import_module(f"{scenarios.__name__}.{module.name}")
        for module in pkgutil.iter_modules(scenarios.__path__)
    )
    found = [scenario for module in modules for scenario in module.SCENARIOS]
    return {scenario.name: scenario for scenario in sorted(found, key=lambda s: s.name)}


def with_setup(scenario: Scenario, script: str) -> Scenario:
    """Return the scenario with a psql script that runs after its own set-up."""

    def prepare(cluster: Cluster) -> Cluster | None:
        standby = scenario.prepare(cluster)
        path = cluster.sandbox.write("setup.sql", script)
        cluster.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", path.name, cluster.conninfo)
        return standby

    return replace(scenario, prepare=prepare)
