"""Installed copies work from outside the checkout."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.helpers.sources import copy_sources, run
from tests.helpers.support import ROOT

pytestmark = pytest.mark.server


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_installed_copy(tmp_path, thrashing, source):
    clone = copy_sources(tmp_path / "clone")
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


# The service manager would start the server. It and its load end with the PID namespace.
BARE_HOST = """set -eu
mount -t proc proc /proc; mount -t sysfs sysfs /sys
useradd --create-home --shell /bin/bash oncall
echo 'oncall ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/oncall
echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/yes
apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends postgresql >/dev/null
sed -i "s/^#listen_addresses.*/listen_addresses = ''/" /etc/postgresql/15/main/postgresql.conf
pg_ctlcluster 15 main start
su --login postgres --command 'pgbench -iq && pgbench -S -R 200 -T 3600' >/dev/null 2>&1 &
chown -R oncall /pgsonde
su --login oncall --command 'cd /pgsonde && sh -ex /readme' </dev/null
"""


@pytest.mark.full
def test_the_readmes_lines_for_a_server_on_a_bare_debian_12(tmp_path):
    (block,) = re.findall(r"```sh\n([^`]*pgsonde doctor[^`]*)```", (ROOT / "README.md").read_text())
    # These two go on until Ctrl-C.
    until_interrupted = r"timeout --preserve-status --signal=INT 10 \1"
    block, count = re.subn(r"(?m)^(sudo pgsonde (top|serve))", until_interrupted, block)
    assert count == 2
    root = tmp_path / "root"
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    run("debootstrap", "--variant=minbase", "--include=sudo", "bookworm", root, mirror)
    copy_sources(root / "pgsonde")
    (root / "readme").write_text(block)
    # The way to the package registries is this host's.
    shutil.copy("/etc/hosts", root / "etc")
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "host.crt")
    index = [f"index-url = {url}" for url in [os.environ.get("PIP_INDEX_URL")] if url]
    (root / "etc/pip.conf").write_text("\n".join(["[global]", "cert = /host.crt", *index]))
    try:
        enter = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "chroot", root]
        output = run(*enter, "sh", "-c", BARE_HOST, env={"PATH": "/usr/sbin:/usr/bin"})
        assert "connected as postgres to a primary" in output and "failed" not in output
        assert "<svg" in (root / "pgsonde/cpu.svg").read_text()
        assert "PostgreSQL 15" in (root / "pgsonde/slow.html").read_text()
    finally:
        shutil.rmtree(root)
