"""Adds seconds up into minutes, and those into hours and days. Every total stays as it was."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ..model import CONTEXT_OVER_BUDGET, MAXIMUM_KINDS, SAMPLE_KINDS, Kind
from .packing import Line

__all__ = ["Facts", "RowSums", "busiest", "part_of", "summed_facts"]

Facts = dict[str, Any]
"""All but the rows of a second or of a sum, as docs/history-format.md lists them."""

_DATA_READS_AN_SLRU_READ = 16
_MOST_TIMES = 1 << 31  # a histogram's buckets have 32 bits
_WITH_CLIENT = {*SAMPLE_KINDS, Kind.WAIT, Kind.SLRU_READ}


def part_of(facts: Facts) -> tuple[str, ...]:
    """Seconds are added up only with those that were traced in the same way."""
    return ("sampled",) if facts.get("sampled") else ("exact", *facts.get("shed", ()))


def _reads(second: Facts) -> int:
    """Those of data count for less, since a healthy server has plenty."""
    data: int = (second.get("counters", {}).get("data_cache") or {}).get("reads", 0)
    slru: int = sum(counts[0] for counts in second.get("counts", {}).values())
    return slru + data // _DATA_READS_AN_SLRU_READ


def busiest(seconds: Iterable[Facts]) -> tuple[int | None, int | None]:
    """The end and the reads of the second with the most traced reads."""
    traced = (
        (_reads(each), each["end"])
        for each in seconds
        if not each.get("sampled") and "slru_io" not in each.get("shed", ())
    )
    reads, end_ns = max(traced, default=(None, None))
    return end_ns, reads


def _counters(poll: Facts) -> Iterator[tuple[tuple[str, str], int]]:
    for cache, columns in poll["slrus"].items():
        yield from (((cache, name), value) for name, value in columns.items())
    for slot in poll["slots"]:
        for name in ("spill_bytes", "stream_bytes", "total_bytes"):
            yield (slot["name"], name), slot[name] or 0


def _telling_polls(polls: Sequence[Facts]) -> list[Facts]:
    """The first, the last, those around a counter's reset, and the one with the oldest XID."""
    if not polls:
        return []
    ages = [max((t["xid_age"] or 0 for t in poll["oldest"]), default=0) for poll in polls]
    kept = {0, len(polls) - 1, ages.index(max(ages))}
    for at, (before, after) in enumerate(pairwise(map(dict, map(_counters, polls)))):
        if before.keys() != after.keys() or any(after[key] < before[key] for key in after):
            kept |= {at, at + 1}
    return [polls[at] for at in sorted(kept)]


def summed_facts(pieces: Sequence[Facts]) -> Facts:
    """Of seconds and sums that follow each other."""
    parts: dict[tuple[str, ...], Facts] = {}
    for piece in pieces:
        for each in piece.get("parts") or [piece | {"ns": piece["end"] - piece["start"]}]:
            how = {key: each[key] for key in ("sampled", "shed") if key in each}
            part = parts.setdefault(part_of(each), how | {"ns": 0, "lost": 0, "counts": {}})
            part["ns"] += each["ns"]
            part["lost"] += each.get("lost", 0)
            for cache, counts in each.get("counts", {}).items():
                pairs = zip(part["counts"].get(cache, [0] * len(counts)), counts, strict=True)
                part["counts"][cache] = [a + b for a, b in pairs]
    return {
        "start": pieces[0]["start"],
        "end": pieces[-1]["end"],
        "parts": list(parts.values()),
        "polls": _telling_polls([poll for piece in pieces for poll in piece["polls"]]),
    }


class RowSums:
    """The rows of one sum. A key is a line's, with no PID, and the number of its part."""

    def __init__(self, facts: Facts, with_clients: bool = True) -> None:
        self._parts = {part_of(part): number for number, part in enumerate(facts["parts"])}
        self.with_clients = with_clients
        self._sums: dict[tuple[int, ...], list[int]] = {}
        self._full: list[tuple[tuple[int, ...], list[int]]] = []

    def add(self, lines: Iterable[Line], parts: Sequence[Facts] | Mapping[int, Facts]) -> None:
        """`parts` has what the lines' last fields refer to. A line's blocker must be its client."""
        pairs = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        numbers = {at: self._parts[part_of(part)] for at, part in pairs}
        sums, clients = self._sums, _WITH_CLIENT if self.with_clients else ()
        for context, _, event, db, item, client, mode, kind, times, ns, extra, bars, at in lines:
            key = context, 0, event, db, item, client * (kind in clients), mode, kind, numbers[at]
            if (known := sums.get(key)) is None:
                sums[key] = [times, ns, extra, bars]
            elif bars and known[0] + times > _MOST_TIMES:
                self._full.append((key, known))
                sums[key] = [times, ns, extra, bars]
            else:
                known[0] += times
                known[1] += ns
                if extra:
                    known[2] = max(known[2], extra) if kind in MAXIMUM_KINDS else known[2] + extra
                if bars:
                    known[3] += bars

    def lines(self, most_contexts: int, most_lines: int) -> list[Line]:
        """Past the first limit the smallest queries become one, and then the smallest clients."""
        lines = self._lines()
        if len(lines) > most_contexts:
            ns: Counter[int] = Counter()
            for line in lines:
                ns[line[0]] += line[9]
            if len(ns) > most_contexts:
                kept = {context for context, _ in ns.most_common(most_contexts)}
                other = (CONTEXT_OVER_BUDGET,)
                lines = self._again([x if x[0] in kept else other + x[1:] for x in lines])
        if len(lines) > most_lines:
            lines.sort(key=lambda line: -line[9])
            lines[most_lines // 2 :] = map(_vaguer, lines[most_lines // 2 :])
            lines = self._again(lines)
        return lines

    def _lines(self) -> list[Line]:
        pairs = (*self._full, *self._sums.items())
        return [(*key[:8], *values, key[8]) for key, values in pairs]

    def _again(self, lines: Sequence[Line]) -> list[Line]:
        self._sums, self._full = {}, []
        parts = [{"sampled": key == ("sampled",), "shed": key[1:]} for key in self._parts]
        self.add(lines, parts)
        return self._lines()


def _vaguer(line: Line) -> Line:
    """With no client and, for a decoder, no XID."""
    item = 0 if line[7] in (Kind.SPILL, Kind.STREAM) else line[4]
    return (*line[:4], item, 0, *line[6:])
