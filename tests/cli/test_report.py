"""pgsonde report, as a browser shows it."""

import pytest

from pgsonde_workloads.cluster import Cluster
from pgsonde_workloads.pgbench import Load, Pgbench
from pgsonde_workloads.scenarios import decoding
from tests.helpers import stack_model
from tests.helpers.browser import opened
from tests.helpers.model import write_recording
from tests.helpers.stack_model import HOSTILE
from tests.helpers.support import (
    ROOT,
    advice,
    bindir,
    in_background,
    pgsonde,
    recording_process,
    refusal,
)

SECTIONS = "Activity Queries Verdict Calls Errors Sizing Buffers Timeline Pages Latency Blockers"
SECTIONS += " Decoding Flame graphs"


def report(recording, tmp_path):
    path = tmp_path / "r.html"
    assert "Warning" not in pgsonde("report", recording, "-o", path).stderr
    return path


def test_text_stays_text_and_the_graphs_zoom_and_search(tmp_path):
    with opened(report(stack_model.small(tmp_path / "r"), tmp_path)) as page:
        assert " ".join(page.locator("h2").all_text_contents()) == SECTIONS
        assert page.locator("#queries code").all_text_contents() == [HOSTILE]
        assert "on <b>" in page.locator("h1").text_content() and not page.locator("b, i").count()

        graph = page.locator(".flame").first
        query, sort, read = (
            graph.get_by_text(text, exact=True)
            for text in (HOSTILE, "pg_qsort", "SimpleLruReadPage")
        )
        graph.locator("input").fill("</SCRIPT>")
        assert graph.locator(".match").all_text_contents() == [HOSTILE]
        assert graph.locator("output").text_content() == "Matched: 30 samples, 30.00%"
        width = sort.bounding_box()["width"]
        query.click()
        assert sort.bounding_box()["width"] == pytest.approx(width / 0.3, rel=0.01)
        assert read.is_hidden()
        graph.get_by_text("all", exact=True).click()
        assert read.is_visible()


@pytest.mark.full
def test_an_hour_takes_under_ten_megabytes(tmp_path):
    path = report(stack_model.long(tmp_path / "r", seconds=3600), tmp_path)
    assert path.stat().st_size < 10_000_000
    with opened(path) as page:
        assert page.locator("#pages svg").count() == 7
        assert page.locator(".boxes div").count() > 3000


@pytest.mark.parametrize("seconds", [0, 1])
def test_what_was_not_traced_is_said_to_be_so(tmp_path, seconds):
    text = report(write_recording(tmp_path / "r", {}, seconds), tmp_path).read_text()
    assert text.count("Not measured:") >= 4
    assert ("Nothing is wrong in what was checked." if seconds else "Nothing was recorded.") in text


def test_the_first_format_and_refusals(tmp_path):
    first = ROOT / "tests/data/format-1.sonde"
    assert "record --stacks" in (path := report(first, tmp_path)).read_text()
    assert "--force" in refusal("report", first, "-o", path)
    assert "not a pgsonde recording" in refusal("report", path, "-o", tmp_path / "other.html")


@pytest.mark.server
def test_a_thrashing_server(tmp_path, thrashing):
    with recording_process(thrashing, tmp_path / "r", "--stacks"):
        Pgbench(thrashing, Load(["SELECT count(*) FROM items"], clients=2, seconds=3)).result()
    size = advice(tmp_path / "r")["slrus"]["subtransaction"]["recommended_buffers"]
    with opened(report(tmp_path / "r", tmp_path)) as page:
        verdict = page.locator("#verdict").text_content()
        assert "Subxact overflow" in verdict and f"subtransaction_buffers = {size};" in verdict
        assert f"advised: {size}" in page.locator("#sizing svg").text_content()
        assert page.locator("#timeline svg").count() == 1 and page.locator("#pages image").count()
        assert "subtransaction reads" in page.locator("#latency").text_content()
        assert page.locator(".boxes").last.get_by_text("SlruPhysicalReadPage", exact=True).count()


@pytest.mark.server
def test_blockers_and_decoding(tmp_path):
    with Cluster(bindir(), decoding.SETTINGS | {"logical_decoding_work_mem": "64kB"}) as cluster:
        decoding.bulk_load(50_000)(cluster)
        holder = cluster.session()
        holder.execute('CREATE TABLE "<b>" ()')
        holder.execute('BEGIN; LOCK "<b>"')
        with recording_process(cluster, tmp_path / "r"):
            thread = in_background(cluster.session(), 'TABLE "<b>"')
            Pgbench(cluster, Load([decoding.PEEK], clients=1, seconds=3)).result()
            holder.execute("COMMIT")
            thread.join()
    with opened(report(tmp_path / "r", tmp_path)) as page:
        assert 'wants AccessShareLock on public."<b>"' in page.locator("#blockers").text_content()
        assert "spilled" in page.locator("#decoding").text_content()
