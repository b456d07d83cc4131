"""Replays the recordings and histories in tests/data/replays through today's advice.

After a deliberate change of the advice, run: python -m tests.helpers.replays [NAME...]
That prints what has changed, and stores the new advice as the expected one.
"""

import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

from pgsonde_cli.views.advice.as_json import advice_json
from pgsonde_probes.recording import open_recording
from pgsonde_tuner import advise
from tests.helpers.support import ROOT

FOLDER = ROOT / "tests/data/replays"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))
# Sentences may be rewritten. A finding's `statements` and a change's `statement` are SQL.
_PROSE = {"notes", "summary", "action", "reason", "meaning", "step", "then"}
# In these lists, the order of entries that tie is that of the kernel's rows, which is arbitrary.
_RANKED = (".attribution.", ".queries", ".backends")
_COSTS = {
    "queries": ("cpu_seconds", "run_queue_seconds", "running_seconds", "wait_seconds"),
    "backends": ("cpu_seconds", "wait_seconds"),
}
_IDENTIFYING = (
    "name",
    "pid",
    "query",
    "text",
    "query_id",
    "database",
    "role",
    "application",
    "backend_type",
)


def unpack(name, folder):
    """Return the paths of a workload's recordings and of its history."""
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        archive.extractall(folder)
    return sorted(Path(folder).iterdir())


def replay(paths):
    """Return each source's advice as JSON, by the source's name."""
    result = {}
    for path in paths:
        with open_recording(path) as recording:
            result[path.stem] = json.loads(json.dumps(advice_json(advise(recording))))
    return result


def expected(name):
    return json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))


def _identity(entry):
    return [str(entry.get(key)) for key in _IDENTIFYING], json.dumps(entry)


def _in_fixed_order(entries, where):
    """Return the entries of a list, sorted if the list is one whose ties have no order."""
    is_ranked = any(part in where for part in _RANKED) and all(isinstance(e, dict) for e in entries)
    return sorted(entries, key=_identity) if is_ranked else entries


def differences(then, now, where=""):
    """Yield a sentence for each value that is not as it was. New keys and new wording are none."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{where}.{key} is gone"
            elif key not in _PROSE and (key, where[-7:]) != ("text", "outlook"):
                yield from differences(value, now[key], f"{where}.{key}")
            elif bool(value) != bool(now[key]) or (key == "notes" and len(value) != len(now[key])):
                yield f"{where}.{key} was {value!r} and is {now[key]!r}"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        if costs := _COSTS.get(where.rpartition(".")[2]):  # only entries that tie may change places
            ranked = (
                [float(sum(e.get(k) or 0 for k in costs)) for e in each if isinstance(e, dict)]
                for each in (then, now)
            )
            yield from differences(*ranked, f"{where} in order")
        then, now = _in_fixed_order(then, where), _in_fixed_order(now, where)
        for number, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{where}[{number}]")
    elif isinstance(then, float) and isinstance(now, int | float):
        if abs(now - then) > min(1e-3, 1e-6 * abs(then)) + 1e-12:
            yield f"{where} was {then!r} and is {now!r}"
    elif now != then:
        yield f"{where} was {then!r:.200} and is {now!r:.200}"


def main(names):
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            now = replay(unpack(name, folder))
        if (path := FOLDER / f"{name}.json.xz").exists():
            if not (changes := list(differences(expected(name), now, name))):
                continue
            print(*changes, sep="\n")
        path.write_bytes(lzma.compress(json.dumps(now).encode()))


if __name__ == "__main__":
    main(sys.argv[1:])
