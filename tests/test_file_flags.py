"""With a FILE, each flag that is for a live server is refused, or said to have no effect."""

import importlib

import pytest
from click.testing import CliRunner

import stack_model
from pgsonde_cli.main import main

FOR_FILES = {
    "advise": "--run --format --at --max-memory",
    "top": "--view --sort --duration --speed",
    "flame": "--kind --output --group-by --backend --before --widths --normalize --renderer --run "
    "--force",
    "report": "--output --force --run",
    "diff": "--runs --format",
}


def flags():
    for name, apply in FOR_FILES.items():
        command = getattr(importlib.import_module(f"pgsonde_cli.commands.{name}"), name)
        for option in command.params:
            if option.param_type_name == "option" and option.opts[-1] not in apply.split():
                yield name, option.opts[-1], option.is_flag


@pytest.mark.parametrize(("command", "flag", "is_flag"), list(flags()))
def test_no_flag_is_silently_ignored(tmp_path, command, flag, is_flag):
    line = [command, str(stack_model.small(tmp_path / "r.sonde"))]
    line += ["-o", str(tmp_path / "a.folded")] if command == "flame" else []
    value = [] if is_flag else [str(tmp_path) if flag == "--debug-dir" else "1"]
    plain, result = (CliRunner().invoke(main, each) for each in (line, [*line, flag, *value]))
    assert (plain.exit_code, "no effect" in plain.stderr) == (0, False)
    if command != "flame" and flag in ("--keep-literals", "--force"):
        assert (result.exit_code, result.stdout) == (0, plain.stdout)
        assert result.stderr.startswith(f"Note: {flag} has no effect ")
    else:
        assert result.exit_code == 2
        assert "FILE" in result.stderr.partition("Error: ")[2] or "needs --hits" in result.stderr
