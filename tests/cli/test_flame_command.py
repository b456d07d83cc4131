"""pgsonde flame on files."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import pytest
from click.testing import CliRunner

from pgsonde_cli.flames import style, svg
from pgsonde_cli.main import main
from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import Frame, Tick
from pgsonde_probes.recording.store.writer import Writer
from tests.helpers.browser import opened
from tests.helpers.stack_model import HOSTILE, small
from tests.helpers.support import ROOT, need, pgsonde, refusal


@pytest.fixture
def recording(tmp_path):
    return small(tmp_path / "r.sonde")


@pytest.fixture
def renderer():
    need(svg.find_renderer(None), "flamegraph.pl")


def folded(source, *options):
    path = source.with_name("out.folded")
    pgsonde("flame", source, "-o", path, "--force", *options)
    return path.read_text().splitlines()


def test_kinds_groups_and_filters(recording):
    sort, read = "main;pg_qsort 30", "main;SimpleLruReadPage 70"
    assert folded(recording) == [f"client backend;{read}", f"client backend;{sort}"]
    assert folded(recording, "--group-by", "None", "--backend", 7) == [sort]
    both = ["--group-by", "query", "--group-by", "backend-type"]
    assert folded(recording, "--kind", "offcpu", *both) == [
        "TABLE t;client backend;main;ProcSleep;Lock:relation 2000000"
    ]
    assert folded(recording, "--kind", "slru") == [
        "client backend;main;SimpleLruReadPage;subtransaction 97"
    ]


def test_a_query_is_one_frame_through_folded_stacks_and_speedscope(recording, tmp_path):
    lines = folded(recording, "--group-by", "query")
    assert [line.count(";") for line in lines] == [2, 2]
    saved = tmp_path / "saved.FOLDED"
    saved.write_bytes(b"\xef\xbb\xbf" + "\r\n".join([*lines, "", ""]).encode())
    pgsonde("flame", saved, "-o", tmp_path / "out.json")
    document = json.loads((tmp_path / "out.json").read_text())
    names, (profile,) = (
        [frame["name"] for frame in document["shared"]["frames"]],
        document["profiles"],
    )
    assert [names[n] for n in profile["samples"][0]] == [HOSTILE, "main", "pg_qsort"]
    assert profile["weights"] == [30, 70] and profile["endValue"] == 100


def test_differences(recording, tmp_path, renderer):
    after = small(tmp_path / "after", sorting=0, rate=198)
    options = ["--before", recording, "--group-by", "none"]
    assert folded(after, *options) == ["main;SimpleLruReadPage 140 70", "main;pg_qsort 60 0"]
    assert folded(after, *options, "--normalize")[1] == "main;pg_qsort 21 0"
    assert "two counts" in refusal("flame", tmp_path / "out.folded", "-o", tmp_path / "x.svg")
    pgsonde("flame", after, *options, "-o", tmp_path / "before.svg")
    pgsonde("flame", after, *options, "-o", tmp_path / "after.svg", "--widths", "after")
    assert "pg_qsort (60 samples before, 0 samples after)" in (tmp_path / "before.svg").read_text()
    text = (tmp_path / "after.svg").read_text()
    assert "(140 samples before, 70 samples after)" in text and "pg_qsort" not in text


def test_the_svg_in_a_browser(recording, tmp_path, renderer):
    pgsonde("flame", recording, "--group-by", "query", "-o", tmp_path / "a.svg")
    with opened(tmp_path / "a.svg") as page:
        titles = page.locator("g > title").all_text_contents()
        assert f"{HOSTILE} (30 samples, 30.00%)" in titles and len(titles) == 7

        def box(name):
            return page.locator(f"xpath=//*[starts-with(*[name()='title'], '{name}')]").last

        def rectangle(name):
            return box(name).locator("rect")

        page.on(
            "dialog", lambda dialog: dialog.accept("alert" if dialog.type == "prompt" else 1 / 0)
        )
        assert rectangle("SimpleLru").get_attribute("fill") == style.colour("SimpleLruReadPage")
        box("SELECT 1").hover()
        assert HOSTILE in " ".join(page.locator("#details").text_content().split())
        page.locator("#search").click()
        assert rectangle("SELECT 1").get_attribute("fill") == "rgb(230,0,230)"
        assert rectangle("TABLE t").get_attribute("fill") != "rgb(230,0,230)"
        width = rectangle("pg_qsort").bounding_box()["width"]
        box("pg_qsort").click()
        assert rectangle("pg_qsort").bounding_box()["width"] == pytest.approx(width / 0.3, rel=0.02)
        assert box("TABLE t").is_hidden()


def test_each_family_has_its_colour():
    for expected, names in {
        "SLRU": ["SimpleLruReadPage", "GetMultiXactIdMembers", "LWLock:SubtransSLRU", "notify"],
        "locks": ["LWLockAcquire", "LockRelationOid", "Lock:tuple", "LWLock:WALWrite"],
        "decoding": ["ReorderBufferCommit", "SnapBuildCommitTxn", "heap_decode"],
        "other code": ["ExecScan", "BlockSampler_Next"],
    }.items():
        assert {style.family(name) for name in names} == {expected}


def test_with_no_renderer_the_stacks_are_kept(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(svg, "_RENDERERS", ())
    (tmp_path / "a.folded").write_text("precious 1\n")
    result = CliRunner().invoke(main, ["flame", str(recording), "-o", str(tmp_path / "a.svg")])
    assert result.exit_code == 1 and "apt-get install" in result.output
    assert "pg_qsort 30" in (tmp_path / "a.1.folded").read_text() and "a.1.folded" in result.output
    assert (tmp_path / "a.folded").read_text() == "precious 1\n"
    assert "false failed" in refusal(
        "flame", recording, "-o", tmp_path / "b.svg", "--renderer", "false"
    )
    assert (tmp_path / "b.folded").exists() and not list(tmp_path.glob("*.svg"))


def test_refusals(recording, tmp_path):
    out, bad = ["-o", tmp_path / "a.folded"], tmp_path / "bad.folded"
    bad.write_text("main;a 1\nmain;b\n")
    assert "line 2" in refusal("flame", bad, *out)
    assert "also the input" in refusal("flame", bad, "-o", bad, "--force")
    assert "--force" in refusal("flame", recording, "-o", bad)
    assert "record --stacks" in refusal("flame", ROOT / "tests/data/format-1.sonde", *out)
    assert "cannot run" in refusal("flame", recording, *out, "--renderer", "nowhere")
    assert "no stacks" in refusal("flame", recording, "--backend", 9, "-o", tmp_path / "a.svg")
    assert "must end in" in refusal("flame", recording, "-o", "a.png", status=2)
    assert "live server" in refusal("flame", recording, *out, "--", "true", status=2)
    assert "--stacks" in refusal("record", *out, "--rate", 10, status=2)
    with (
        open_recording(recording) as opened,
        closing(Writer(loop := tmp_path / "loop", opened.header)) as writer,
    ):
        writer.append(Tick(opened.intervals[0], frames=opened.frames() | {2: Frame(3, "main")}))
    assert "damaged (a frame has no caller)" in refusal("flame", loop, *out)


def test_make_build_installs_a_renderer(tmp_path):
    """The package script runs against a dpkg that has nothing, and an apt that only prints."""
    need(shutil.which("dpkg-query"), "Debian")
    for name, script in {"dpkg-query": "exit 1", "apt-get": 'echo "$@"', "sudo": '"$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [ROOT / "scripts/packages.sh", "build"]
    installed = subprocess.check_output(command, env=environment, text=True).split()
    owner = subprocess.check_output(["dpkg-query", "--search", svg._RENDERERS[-1]], text=True)
    assert owner.partition(":")[0] in installed
