"""The scripts behind `make pg`, on a tiny stand-in for the PostgreSQL source and its mirror."""

import hashlib
import os
import shutil
import subprocess
import tarfile

import pytest

from support import ROOT

CONFIGURE = """#!/bin/sh
echo "world-bin:
install-world-bin: ; install -D code ${1#*=}/bin/postgres" > Makefile
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "patched-pg", tmp_path / "patched-pg", ignore=lambda *_: {"15", "18"})
    source, mirror = tmp_path / "postgresql-18.1", tmp_path / "mirror/v18.1"
    for folder in (source, mirror, tmp_path / "patched-pg/18"):
        folder.mkdir(parents=True)
    (source / "code").write_text("stock\n")
    (source / "configure").write_text(CONFIGURE)
    (source / "configure").chmod(0o755)
    tarball = mirror / "postgresql-18.1.tar.bz2"
    with tarfile.open(tarball, "w:bz2") as tar:
        tar.add(source, source.name)
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    (tmp_path / "patched-pg/18/release").write_text(f"version=18.1\nsha256={digest}\n")
    return tmp_path


def build(project, flavor="patched", major="18", status=0):
    env = os.environ | {"PG_SOURCE": "upstream", "PG_MIRROR": (project / "mirror").as_uri()}
    env["PGSONDE_BUILD_DIR"] = str(project / "build")
    command = [project / "patched-pg/build.sh", major, flavor]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stderr


def add_patch(project, old, new):
    text = f"--- a/code\n+++ b/code\n@@ -1 +1 @@\n-{old}\n+{new}\n"
    (project / "patched-pg/18/0001-change.patch").write_text(text)


def test_it_builds_only_when_something_changed(project):
    assert "building" in build(project)
    shutil.rmtree(project / "mirror")
    assert "up to date" in build(project)
    add_patch(project, "stock", "patched")
    assert "building" in build(project)
    build(project, "stock")
    assert (project / "build/pg/18-patched/bin/postgres").read_text() == "patched\n"
    assert (project / "build/pg/18-stock/bin/postgres").read_text() == "stock\n"


def test_a_patch_that_does_not_apply(project):
    add_patch(project, "other", "patched")
    assert "0001-change.patch does not apply" in build(project, status=1)


def test_a_wrong_checksum(project):
    (project / "mirror/v18.1/postgresql-18.1.tar.bz2").write_text("tampered")
    assert "checksum" in build(project, status=1)
    assert not os.listdir(project / "build/cache")


def test_a_damaged_cache_is_fetched_again(project):
    build(project)
    (project / "build/cache/postgresql-18.1.tar.bz2").write_text("damaged")
    assert "fetching it again" in build(project)


def test_wrong_names(project):
    assert "PG must be" in build(project, major="9", status=1)
    assert "FLAVOR must be" in build(project, flavor="fast", status=1)
