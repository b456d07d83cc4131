import click
import pytest

from pgsonde_cli.params.units import ADDRESS, BUFFERS, DURATION, MEMORY, normal_setting


@pytest.mark.parametrize(
    ("kind", "texts", "value"),
    [
        (DURATION, ["90", "90s", "90 S", "1.5min", "1m30s", "1 Min 30 sec", " 90s\r\n"], 90),
        (DURATION, ["500ms", ".5s"], 0.5),
        (MEMORY, ["8MB", "8mb", "8 M", "8MiB", "8192kB", "8388608B", "8MB\r"], 8 << 20),
        (BUFFERS, ["1024", "8MB", "8192KB"], 1024),
        (ADDRESS, ["9754", ":9754", " 127.0.0.1:9754\r\n"], ("127.0.0.1", 9754)),
        (ADDRESS, ["[::1]:80"], ("::1", 80)),
    ],
)
def test_spellings(kind, texts, value):
    assert {kind.convert(text, None, None) for text in texts} == {value}


@pytest.mark.parametrize("kind", [DURATION, MEMORY, BUFFERS, ADDRESS])
@pytest.mark.parametrize("text", ["", "-16", "nan", "inf", "1,024", "8 parsecs", "9" * 400, "1m30"])
def test_nonsense(kind, text):
    with pytest.raises(click.BadParameter):
        kind.convert(text, None, None)


def test_settings():
    given = ["8mb", "64 KB", "2MIN", " on\r", "1024"]
    assert list(map(normal_setting, given)) == ["8MB", "64kB", "2min", "on", "1024"]
