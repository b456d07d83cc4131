"""The builds from `make pg` that are compared."""

from pathlib import Path


def sibling(bindir: Path, name: str) -> Path:
    """Return the bin folder of another build, such as 15-stock."""
    return bindir.parent.parent / name / "bin"
