"""Installed copies work from outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT

pytestmark = pytest.mark.server


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_installed_copy(tmp_path, thrashing, source):
    # A copy of the sources, since a build in the checkout would replace libraries that are in use.
    clone = tmp_path / "clone"
    listing = ["git", "-c", "safe.directory=*", "ls-files", "-z", "-co", "--exclude-standard"]
    for name in filter(None, run(*listing, cwd=ROOT).split("\0")):
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, pgsonde = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/pgsonde"
    if source == "wheel":
        run(pip, "wheel", "-q", "--no-deps", "-w", tmp_path / "dist", clone)
        (package,) = (tmp_path / "dist").iterdir()
        assert all(name.startswith("pgsonde") for name in zipfile.ZipFile(package).namelist())
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *arguments)
        package = f"git+file://{clone}"
    run(pip, "install", "-q", package)
    shutil.rmtree(clone)

    scan = [thrashing.bindir / "psql", "-X", thrashing.conninfo, "-c", "SELECT count(*) FROM items"]
    where = ["-D", thrashing.data_directory, "-o", "r"]
    run(pgsonde, "record", "--stacks", *where, "--", *scan, cwd=tmp_path)
    advised = run(pgsonde, "advise", "r", "--format", "conf", cwd=tmp_path)
    assert advised.endswith("\nsubtransaction_buffers = 64\n")
    run(pgsonde, "report", "r", "-o", "r.html", cwd=tmp_path)
    assert "SimpleLruReadPage" in (tmp_path / "r.html").read_text()
    assert (tmp_path / "venv/share/pgsonde/pgsonde.service").exists()
    assert "--listen" in run(pgsonde, "serve", "--help")
    assert all(name in run(pgsonde, "tools") for name in ("slru-misses", "slru-snoop"))
