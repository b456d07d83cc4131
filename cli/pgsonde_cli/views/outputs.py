"""Writes a file that a command makes, whole or not at all."""

from pathlib import Path

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.store.output import check_output, draft_of

__all__ = ["check_outputs", "write_output"]


def check_outputs(paths: list[Path], inputs: list[Path], overwrite: bool) -> None:
    """Raises an error, before any work is done, if one of the paths may not be written."""
    for path in paths:
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise PgsondeError(f"{path} is also the input; give the output another name")
        check_output(path, overwrite)


def write_output(path: Path, text: str) -> None:
    """Writes the whole text, or leaves the path as it was."""
    try:
        with draft_of(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise PgsondeError(f"cannot write {path}: {error.strerror}") from None
