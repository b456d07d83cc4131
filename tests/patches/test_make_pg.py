"""The scripts behind `make pg`, on a tiny stand-in for the PostgreSQL source and its mirror."""

import hashlib
import os
import re
import shutil
import subprocess
import tarfile

import pytest

from tests.helpers.support import BUILD, ROOT, need

CONFIGURE = """#!/bin/sh
echo "world-bin temp-install:
install-world-bin: ; install -D code ${1#*=}/bin/postgres" > Makefile
"""
SUITES = ["regress", "isolation", "recovery", "subscription"]
SUITES += ["modules/commit_ts", "modules/test_misc"]
SUITES = [*(f"src/test/{name}" for name in SUITES), "contrib/test_decoding"]
# Passes unless the code names this suite's folder, or one of the settings that it runs with.
SUITE = """check:
\tif grep -qs resize /dev/null $(TEMP_CONFIG); then echo 'resized cache' >postmaster.log; fi
\tup=$$(echo $(CURDIR) | sed 's,/tree/.*,/tree,'); \\
\t! { echo $(CURDIR); cat /dev/null $(TEMP_CONFIG); } | grep -Ff $$up/code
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
    for suite in SUITES:
        (source / suite).mkdir(parents=True)
        (source / suite / "Makefile").write_text(SUITE)
    tarball = mirror / "postgresql-18.1.tar.bz2"
    with tarfile.open(tarball, "w:bz2") as tar:
        tar.add(source, source.name)
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    (tmp_path / "patched-pg/18/release").write_text(f"version=18.1\nsha256={digest}\n")
    return tmp_path


def build(project, flavor="patched", major="18", status=0, script=("build.sh",), more=()):
    env = os.environ | {"PG_SOURCE": "upstream", "PG_MIRROR": (project / "mirror").as_uri()}
    env["PGSONDE_BUILD_DIR"] = str(project / "build")
    command = [project / "patched-pg" / script[0], *script[1:], major, flavor, *more]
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


@pytest.mark.parametrize(
    "fault", [*SUITES, "notify_buffers = 16", "notify_buffers = 1024", "resize_interval"]
)
def test_suites_are_skipped_only_after_passing_with_these_patches(project, fault):
    assert "suites passed" in build(project, script=["check.sh"], more=["sizes"])
    assert "have passed" in build(project, script=["check.sh"])
    add_patch(project, "stock", fault)
    if fault not in SUITES:
        assert "suites passed" in build(project, script=["check.sh"])
    for _ in range(2):
        messages = build(project, script=["check.sh"], status=1, more=["sizes"])
        shutil.rmtree(re.search(r"their output is under (.*)/tree", messages)[1])


def test_a_series_becomes_a_git_tree_and_back(project):
    tree, series = project / "build/work/18-patched", project / "patched-pg/18"
    build(project, script=["series.sh", "tree"])
    assert "may hold work" in build(project, script=["series.sh", "tree"], status=1)
    (tree / "code").write_text("patched\n")
    assert "not committed" in build(project, script=["series.sh", "export"], status=1)
    git = ["git", "-C", tree, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "commit", "-qam", "Change it"], check=True)
    build(project, script=["series.sh", "export"])
    exported = (series / "0001-Change-it.patch").read_text()

    shutil.rmtree(tree)
    for flavor in ("patched", "compact-wal"):
        build(project, flavor, script=["series.sh", "tree"])
        build(project, flavor, script=["series.sh", "export"])
    assert [path.read_text() for path in series.rglob("*.patch")] == [exported]
    build(project)
    assert (project / "build/pg/18-patched/bin/postgres").read_text() == "patched\n"


def release(project, version, code):
    source, mirror = project / "postgresql-18.1", project / f"mirror/v{version}"
    (source / "code").write_text(code)
    mirror.mkdir(exist_ok=True)
    with tarfile.open(tarball := mirror / f"postgresql-{version}.tar.bz2", "w:bz2") as tar:
        tar.add(source, f"postgresql-{version}")
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    tarball.with_name(f"{tarball.name}.sha256").write_text(f"{digest}  {tarball.name}\n")
    return f"version={version}\nsha256={digest}\n"


@pytest.mark.parametrize("flavors", [["patched"], ["patched", "compact-wal"]])
def test_a_series_is_moved_to_a_new_minor_release(project, flavors):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "core.editor=true"]
    (named := project / "patched-pg/18/release").write_text(
        release(project, "18.1", "a\nb\nc\nd\n")
    )
    for flavor, line in zip(flavors, "ad", strict=False):
        build(project, flavor, script=["series.sh", "tree"])
        code = project / f"build/work/18-{flavor}/code"
        code.write_text(code.read_text().replace(f"{line}\n", f"{line.upper()}\n"))
        subprocess.run([*git, "commit", "-qam", f"Raise {line}"], cwd=code.parent, check=True)
        build(project, flavor, script=["series.sh", "export"])

    def built():
        build(project, flavors[-1])
        return (project / f"build/pg/18-{flavors[-1]}/bin/postgres").read_text().split()

    last = "dD"[len(flavors) - 1]
    wanted = release(project, "18.2", "a\nb\nnew\nc\nd\n")  # within the patches' context
    assert "is on 18.2, with 1 of its 1" in build(project, "18.2", script=["rebase.sh"])
    assert named.read_text() == wanted and built() == ["A", "b", "new", "c", last]

    wanted = release(project, "18.3", "z\nb\nnew\nc\nd\n")
    assert "conflicts" in build(project, "18.3", script=["rebase.sh"], status=1)
    assert "finish the rebase" in build(project, "18.3", script=["rebase.sh"], status=1)
    assert "version=18.2" in named.read_text()
    (tree := project / "build/work/18-rebase").joinpath("code").write_text("Z\nb\nnew\nc\nd\n")
    for step in (["add", "code"], ["rebase", "--continue"]):
        subprocess.run([*git, *step], cwd=tree, check=True)
    build(project, "18.3", script=["rebase.sh"])
    assert named.read_text() == wanted and built() == ["Z", "b", "new", "c", last]
    assert "release of 18" in build(project, "19.0", script=["rebase.sh"], status=1)


@pytest.mark.server
def test_the_compact_wal_flavor_applies(tmp_path):
    """Only make test-full builds it."""
    need(list((BUILD / "cache").glob("postgresql-18*")), "the source of 18; run make test")
    (tmp_path / "cache").symlink_to(BUILD / "cache")
    command = [ROOT / "patched-pg/series.sh", "tree", "18", "compact-wal"]
    subprocess.run(command, env=os.environ | {"PGSONDE_BUILD_DIR": str(tmp_path)}, check=True)
    assert (tmp_path / "work/18-compact-wal/src/include/access/xlogencode.h").exists()
