"""What `serve` logs and what its history lists are the same episodes."""

import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from pgsonde_cli.main import main
from pgsonde_cli.serving import watch
from pgsonde_cli.serving.episode_log import EpisodeLog
from pgsonde_tuner import Finding
from pgsonde_tuner.episodes.ongoing import Revision
from tests.helpers import histories
from tests.helpers.by_hand import wait
from tests.unit.tuner.test_episodes import block, scene

pytestmark = pytest.mark.slow

LEVELS = ["info", "warning", "critical"]


@pytest.fixture
def served(tmp_path, capsys, monkeypatch):
    """Returns the kind and severity of each line in the log, and the history's listing."""
    monkeypatch.setattr(watch, "_ADVICE_SHARE", float("inf"))  # the seconds come without a pause

    def serve(staged):
        histories.write(tmp_path, staged.header(), staged.ticks())
        logged = re.findall(r"^Finding (\w+): (\w+)", capsys.readouterr().err, re.MULTILINE)
        result = CliRunner().invoke(main, ["history", str(tmp_path), "--format", "json"])
        return logged, json.loads(result.stdout)

    return serve


def listed(listing):
    return [(each["kind"], each["severity"]) for each in listing["episodes"]]


def waits(event, load):
    """`load` gives the number of sessions that wait, by the end of the second."""
    wait(event, 0)
    return lambda end: [wait(event, load(end) / 8, pid=100 + n) for n in range(8)]


def test_a_peak_that_the_whole_episode_averages_out_is_in_the_history(served):
    peak = waits("IO:BufFileWrite", lambda end: 0.6 if 50 < end <= 60 else 0.03)
    logged, listing = served(scene(100, peak))
    assert dict(logged) == dict(listed(listing)) and dict(logged)["temp_spill"] == "warning"


def test_an_episode_that_gets_more_severe_is_logged_again(served):
    logged, listing = served(scene(70, block(5, 45, waiters=lambda n: 1 if n < 15 else 8)))
    assert listed(listing) == [("lock_wait", "critical")]
    assert logged[0] != logged[-1] == ("lock_wait", "critical")
    assert logged == sorted(set(logged), key=lambda line: LEVELS.index(line[1]))


def test_a_milder_repeat_is_logged_too(served):
    logged, listing = served(scene(90, block(4, 8, waiters=lambda _: 5), block(48, 6, holder=61)))
    assert logged == listed(listing) == [("lock_wait", "critical"), ("lock_wait", "warning")]


def test_an_episode_that_no_window_showed_is_logged(served, monkeypatch):
    monkeypatch.setattr(watch, "_ADVICE_PERIOD_NS", 40 * 10**9)  # as when advice is slow to make
    logged, listing = served(scene(60, block(5, 8)))
    assert logged == listed(listing) == [("lock_wait", "warning")]


def test_a_window_that_misses_the_holder_makes_no_second_episode():
    stored = {}
    log = EpisodeLog(lambda key, episode, stands: stored.update({key: stands and episode}))
    whole = Finding("lock_wait", 20, (), (), "PID 60 blocked", {}, "", subject="PID 60")
    log.add_live(replace(whole, subject=None, start=8, end=10), is_alarm=True)
    log.update([], 10, last=False)
    log.update([Revision("whole", replace(whole, start=4, end=10))], 21, last=True)
    assert [key for key, episode in stored.items() if episode] == ["whole"]
