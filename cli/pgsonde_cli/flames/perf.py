"""Stacks from a perf.data file, or from what perf script printed, named as our own are."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording import INCOMPLETE, KERNEL_SUFFIX
from pgsonde_probes.stacks.symbols import source_name
from pgsonde_tuner.activity.flames import Profile

__all__ = ["find_perf", "is_perf_file", "read_perf"]

_MAGIC = b"PERFILE2"
_LONGEST_LINE, _MOST_FRAMES = 1 << 16, 20_000_000
_HEAD = re.compile(
    r"\s*+(?P<name>\S.{0,31}?)\s++(?P<pid>-?\d++)(?:/-?\d++)?\s++(?:\[\d++\]\s++)?"
    r"(?:\d++\.\d++:\s*+)?(?:\d++\s++)?(?P<event>[^\s:\d]\S*):(?:\s++(?P<rest>.*))?"
)
_FRAME = re.compile(r"\s*+([0-9a-f]{1,16})\s++(\S.*)")
_KERNEL_START = 0xFFFF << 48
_SERVERS = ("postgres", "postmaster")
# The innermost of these tells the kind of process, by the names that pg_stat_activity has.
_KINDS = {
    "PostmasterMain": "postmaster",
    "BackendMain": "client backend",
    "PostgresMain": "client backend",
    "exec_replication_command": "walsender",
    "BackgroundWorkerMain": "background worker",
    "StartBackgroundWorker": "background worker",
    "ParallelWorkerMain": "background worker",
    "AutoVacWorkerMain": "autovacuum worker",
    "StartAutoVacWorker": "autovacuum worker",
    "AutoVacLauncherMain": "autovacuum launcher",
    "StartAutoVacLauncher": "autovacuum launcher",
    "BackgroundWriterMain": "background writer",
    "CheckpointerMain": "checkpointer",
    "IoWorkerMain": "io worker",
    "PgArchiverMain": "archiver",
    "StartupProcessMain": "startup",
    "WalReceiverMain": "walreceiver",
    "WalSummarizerMain": "walsummarizer",
    "WalWriterMain": "walwriter",
}


class _Sample(NamedTuple):
    name: str
    pid: int
    event: str
    frames: list[str]
    """The innermost first."""


def find_perf() -> str:
    if program := shutil.which("perf"):
        return program
    raise PgsondeError("this needs the perf program (Debian: apt-get install linux-perf)")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LONGEST_LINE)


def is_perf_file(path: Path) -> bool:
    if not path.is_file():
        return False
    start = _start(path)
    lines = (line.rstrip() for line in start.decode("utf-8-sig", "replace").split("\n"))
    first = next((line for line in lines if line), "")
    return start.startswith(_MAGIC) or first == "# ========" or bool(_HEAD.fullmatch(first))


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    if not _start(path).startswith(_MAGIC):
        with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
            yield file
        return
    command = [find_perf(), "script", "--force", "--no-inline", "--input", str(path.absolute())]
    command += ["--fields", "comm,pid,event,ip,sym,dso"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, errors="backslashreplace"
        ) as process,
    ):
        assert process.stdout
        yield process.stdout
        if process.wait():
            errors.seek(0)
            raise PgsondeError(f"perf could not read {path}: {' '.join(errors.read(600).split())}")


def _public_name(symbol: str) -> str:
    """glibc has several names for a function. perf picks an inner one; we, the plainest."""
    bare, library = re.sub(r"^(__GI_)?_*(libc_)?", "", symbol), ctypes.CDLL(None)
    names = (name for name in (bare.removesuffix("64"), bare) if name[:1].isalpha())
    return next((name for name in names if hasattr(library, name)), symbol)


@lru_cache(maxsize=1 << 16)
def _frame(line: str) -> str | None:
    if not (found := _FRAME.fullmatch(line)):
        return None
    symbol, file = found[2], ""
    if symbol.endswith(")") and " (" in (bare := symbol.replace(" (deleted))", ")")):
        symbol, _, file = bare[:-1].rpartition(" (")
    in_kernel = int(found[1], 16) >= _KERNEL_START or file.startswith("[kernel")
    if symbol != "[unknown]":
        symbol = source_name(symbol.partition("+0x")[0].encode())
        symbol = _public_name(symbol) if re.search(r"/libc[.-][^/]*$", file) else symbol
    elif file.startswith("/") and not in_kernel:
        symbol = f"[unknown in {file.rpartition('/')[2]}]"
    return symbol + KERNEL_SUFFIX * in_kernel


def _samples(lines: Iterable[str], path: Path) -> Iterator[_Sample]:
    sample = None
    for number, line in enumerate(map(str.rstrip, lines), 1):
        if sample and line.startswith("\t") and (name := _frame(line)):
            sample.frames.append(name)
        elif head := not line.startswith("#") and _HEAD.fullmatch(line):
            if sample:
                yield sample
            alone = _frame(head["rest"] or "")  # with no call graph, its one frame is here
            sample = _Sample(
                head["name"], int(head["pid"]), head["event"], [alone] if alone else []
            )
        elif sample and line[:1].isspace():  # pasted with blanks for tabs, or a source line
            sample.frames.extend(filter(None, [_frame(line)]))
        elif line and not line.startswith("#"):
            raise PgsondeError(
                f"{path}, line {number}: this is not how perf script prints a sample"
            )
    if sample:
        yield sample


def _path(sample: _Sample, by_kind: bool) -> tuple[str, ...]:
    """Another program's samples are under its name."""
    kind, frames = sample.name, sample.frames
    if any(name in kind for name in _SERVERS):
        kind = next((_KINDS[name] for name in frames if name in _KINDS), "unknown process")
        if "main" not in frames:
            kind, frames = kind.replace("postmaster", "unknown process"), [*frames, INCOMPLETE]
    return (*[kind] * by_kind, *reversed(frames or ["[unknown]"]))


def read_perf(path: Path, by_kind: bool, pids: Collection[int]) -> tuple[Profile, str, list[str]]:
    """The stacks of its commonest event, that event, and notes."""
    events: dict[str, Counter[tuple[str, ...]]] = {}
    kept = deepest = 0
    with _text(path) as text:
        for sample in _samples(iter(partial(text.readline, _LONGEST_LINE), ""), path):
            if not pids or sample.pid in pids:
                weights, stack = events.setdefault(sample.event, Counter()), _path(sample, by_kind)
                kept, deepest = (
                    kept + len(stack) * (stack not in weights),
                    max(deepest, len(sample.frames)),
                )
                weights[stack] += 1
                if kept > _MOST_FRAMES:
                    raise PgsondeError(
                        f"{path} has over {_MOST_FRAMES:,} frames in distinct stacks"
                    )
    if not events:
        return Profile({}), "no event", []
    event = max(events, key=lambda name: events[name].total())
    notes = [f"Its samples of {name} are left out." for name in events if name != event]
    notes += ["It has no call graphs; perf record -g keeps them."] * (deepest < 2)
    return Profile(events[event]), event.partition(":")[0], notes
