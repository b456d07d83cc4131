"""When a history reaches its size limit, the episodes go last and the user is told."""

import json
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording.history.episode_file import save_episodes
from pgsonde_probes.recording.history.files import MINUTE, episode_files, listed
from pgsonde_probes.recording.model import PROCESS_CPU, Context, ProcessCpu
from pgsonde_probes.recording.source import open_source
from pgsonde_probes.recording.store.window import Window
from pgsonde_tuner.advice import Finding, Peak
from pgsonde_tuner.episodes.stored import to_json
from tests.helpers import histories
from tests.helpers.histories import MIDNIGHT, BusyServer, header
from tests.helpers.support import pgsonde, refusal

LIMIT = 16 << 20


def episode(start, summary="blocked"):
    finding = Finding("lock_wait", 5, (), (), summary, {}, "End the transaction.")
    return to_json(replace(finding, start=start, end=start + 3, peak=Peak(start + 1, 2)))


def write_new_statements(folder, seconds, summary="blocked", **limits):
    """Every second has 130 kB of new statements, and every tenth has an episode."""
    random, run, told, sizes = Random(1), header(), [], []
    window = Window(run, 1)
    with closing(histories.writer(folder, told, **{"max_bytes": LIMIT} | limits)) as writer:
        for number, tick in enumerate(BusyServer(1, 1).ticks(seconds, distinct=1)):
            contexts = {
                random.getrandbits(62): Context("x" * 13_000, None, 5, 10, "web", "client backend")
                for _ in range(10)
            }
            tables = {PROCESS_CPU: [ProcessCpu(n, 7, 0, 1, 10**6, 0) for n in contexts]}
            interval = replace(tick.interval, sampled=False)
            window.append(
                tick := replace(tick, interval=replace(interval, tables=tables), contexts=contexts)
            )
            if number % 10 == 0:
                writer.put_episode(str(number), episode(MIDNIGHT + number, summary), True)
            writer.append(run, tick, window.recording())
            sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
    return told, max(sizes)


def episode_starts(folder):
    with open_source(folder) as history:
        return [round(each["start"] - MIDNIGHT) for each in history.episodes((0, 9e9))]


@pytest.mark.slow
def test_many_statements_push_out_no_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    told, largest = write_new_statements(tmp_path, 200)
    assert episode_starts(tmp_path) == list(range(0, 200, 10))
    assert largest <= LIMIT and len(episode_files(tmp_path)) == 1
    assert len(told) == 1 and "size limit of 16 MB" in told[0] and "90 days" in told[0]

    listing = json.loads(pgsonde("history", tmp_path, "--format", "json").stdout)
    assert len(listing["episodes"]) == 20 and not listing["gaps"]
    assert [event["kind"] for event in listing["events"]] == ["watch", "size_limit"]
    assert "has left only the episodes" in listing["notes"][0]
    early = ["--from", "2027-01-05 00:00:05", "--to", "00:00:28"]
    assert pgsonde("history", tmp_path, *early).stdout.startswith("2 episodes")
    assert "only the episodes" in refusal("advise", tmp_path, *early)
    pgsonde("history", tmp_path, "--copy-to", tmp_path / "copy")
    assert episode_starts(tmp_path / "copy") == list(range(0, 200, 10))


@pytest.mark.slow
def test_saved_episodes_still_expire(tmp_path):
    write_new_statements(tmp_path, 250, max_bytes=LIMIT // 2, minutes_ns=2 * MINUTE)
    starts = episode_starts(tmp_path)
    assert episode_files(tmp_path) and starts == list(range(starts[0], 250, 10))
    assert 0 < starts[0] <= 250 - 120


@pytest.mark.slow
def test_episodes_that_fill_the_limit_by_themselves_go_oldest_first(tmp_path):
    told, _ = write_new_statements(tmp_path, 200, "y" * 500_000, max_bytes=LIMIT // 2)
    starts = episode_starts(tmp_path)
    assert starts[0] > 0 and starts == list(range(starts[0], 200, 10))
    assert sum("room for episodes from only" in text for text in told) == 1


def test_a_kill_between_saving_and_removing_a_volume_repeats_nothing(tmp_path):
    write_new_statements(tmp_path, 2)
    volume = listed(tmp_path)[0]
    target = volume.create_episode_file()
    for _ in range(2):
        save_episodes(volume, target)
    with open_source(tmp_path) as history:
        assert len(history.events((0, 9e9))) == len(history.episodes((0, 9e9))) == 1
