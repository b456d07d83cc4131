"""format_header.py -o FILE: writes the recording format's enums and constants as a C header."""

import runpy
import sys
from collections.abc import Iterable
from pathlib import Path

# These modules import only the standard library, which is all that a wheel's build has.
_MODULES = ("activity", "caches", "pages", "stacks")
_RECORDING = Path(__file__).parent.parent / "probes/pgsonde_probes/recording/model"
_CONSTANTS = (
    "BANK_SLOTS",
    "CONTEXT_NONE",
    "CONTEXT_OVER_BUDGET",
    "HISTOGRAM_BUCKETS",
    "LONG_WAIT_NS",
    "MAX_PAGE_EVENTS",
    "PAGE_BYTES",
    "SEGMENT_PAGES",
)
_ENUMS = (
    ("Kind", "row_kind", "ROW"),
    ("Op", "slru_op", "SLRU"),
    ("Outcome", "lookup_outcome", "LOOKUP"),
    ("PageOp", "page_op", "PAGE"),
    ("StackKind", "stack_kind", "STACK"),
)
_TYPES = {"I": "unsigned int", "H": "unsigned short", "B": "unsigned char"}


def _enum(name: str, prefix: str, members: Iterable[tuple[str, int]]) -> str:
    body = "".join(f"    {prefix}_{member.upper()} = {value},\n" for member, value in members)
    return f"enum {name} {{\n{body}}};"


def header() -> str:
    """The header's text."""
    names = {k: v for m in _MODULES for k, v in runpy.run_path(f"{_RECORDING}/{m}.py").items()}
    caches = [(name, at) for at, name in enumerate([*names["ALL_CACHES"], "caches"])]
    lines = ["/* Generated from recording/model by scripts/format_header.py. */"]
    lines += ["#pragma once", *(f"#define {name} {names[name]}" for name in _CONSTANTS)]
    lines.append(_enum("slru_cache", "SLRU", caches))
    for python, c, prefix in _ENUMS:
        lines.append(_enum(c, prefix, ((each.name, each.value) for each in names[python])))
    lines.append(f"#define MAXIMUM_KINDS {sum(1 << kind for kind in names['MAXIMUM_KINDS'])}ULL")
    fields = zip(names["PAGE_EVENT"].format[1:], names["PAGE_EVENT_FIELDS"], strict=True)
    lines += [
        "struct page_event {",
        *(f"    {_TYPES[code]} {name};" for code, name in fields),
        "};",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[-1]).write_text(header())
