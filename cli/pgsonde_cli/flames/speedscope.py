"""speedscope's file format."""

import json
from collections.abc import Mapping

from pgsonde_tuner.activity.flames import Profile

__all__ = ["speedscope"]


def speedscope(title: str, profiles: Mapping[str, Profile]) -> str:
    """Return the profiles, by their names, as the JSON text that speedscope opens."""
    numbers: dict[str, int] = {}
    entries = []
    for name, profile in profiles.items():
        paths = sorted(profile.weights)
        entries.append(
            {
                "type": "sampled",
                "name": name,
                "unit": "microseconds" if profile.unit == "µs" else "none",
                "startValue": 0,
                "endValue": profile.total,
                "samples": [[numbers.setdefault(f, len(numbers)) for f in path] for path in paths],
                "weights": [profile.weights[path] for path in paths],
            }
        )
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": title,
        "exporter": "pgsonde",
        "shared": {"frames": [{"name": name} for name in numbers]},
        "profiles": entries,
    }
    return json.dumps(document, separators=(",", ":")) + "\n"
