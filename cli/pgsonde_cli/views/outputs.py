"""Writes a command's output file completely or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.store.output import check_output, draft_of

__all__ = ["check_outputs", "write_output", "writing"]


def check_outputs(paths: list[Path], inputs: list[Path], overwrite: bool) -> None:
    """Raise an error if an output may not be written. Call it before doing any work."""
    for path in paths:
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise PgsondeError(f"{path} is also the input; give the output another name")
        check_output(path, overwrite)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into an error that names the output."""
    try:
        yield
    except OSError as error:
        raise PgsondeError(f"cannot write {path}: {error.strerror}") from None


def write_output(path: Path, text: str) -> None:
    """Write the whole text, or leave the path as it was."""
    with writing(path), draft_of(path) as draft:
        draft.write_text(text, encoding="utf-8")
