"""Folded stacks: a line is a stack's frames, joined by semicolons, and then its weight."""

import re
from collections import Counter
from pathlib import Path

from pgsonde_probes.errors import PgsondeError
from pgsonde_tuner.activity.flames import Profile

from ..views.printing import one_line

__all__ = ["fold", "is_folded", "read_folded"]

_SEMICOLON = "\N{FULLWIDTH SEMICOLON}"  # the format has no way to escape one
_MAX_BYTES = 256 << 20
_LONGEST_FIRST_LINE = 1 << 20


def fold(*profiles: Profile) -> str:
    """Return the profiles as folded stacks. With two profiles, each line has both weights."""
    paths = sorted({path for each in profiles for path in each.weights})
    names = {name: one_line(name).replace(";", _SEMICOLON) for name in set().union(*paths)}
    return "".join(
        ";".join(map(names.__getitem__, path))
        + "".join(f" {each.weights.get(path, 0)}" for each in profiles)
        + "\n"
        for path in paths
    )


def is_folded(path: Path) -> bool:
    """Return whether the file starts with a line of folded stacks, or is named as such a file."""
    if path.suffix.lower() == ".folded":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first = file.read(_LONGEST_FIRST_LINE).lstrip().partition(b"\n")[0]
    return bool(re.fullmatch(rb"[^\0]+\s[0-9]+", first.rstrip()))


def read_folded(path: Path, unit: str) -> Profile:
    """Read a file of folded stacks whose weights are in that unit."""
    if path.stat().st_size > _MAX_BYTES:
        raise PgsondeError(f"{path} is too large: folded stacks may have {_MAX_BYTES >> 20} MB")
    weights: Counter[tuple[str, ...]] = Counter()
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise PgsondeError(f"{path} is not UTF-8 text, as folded stacks must be") from None
    for number, line in enumerate(lines, 1):
        if not (fields := line.strip().rsplit(None, 1)):
            continue
        if len(fields) != 2 or not re.fullmatch(r"[0-9]{1,18}", fields[1]):
            raise PgsondeError(f"{path}, line {number}: expected frames, a space and a count")
        if re.search(r"\s[0-9]+$", fields[0]):
            raise PgsondeError(f"{path}, line {number}: it has two counts, so it is a difference")
        frames = tuple(name.replace(_SEMICOLON, ";") for name in fields[0].split(";"))
        weights[frames] += int(fields[1])
    return Profile(+weights, unit)
