"""A finding's cost, time and peak, in words."""

from pgsonde_tuner import Finding
from pgsonde_tuner.words import duration, local, period

__all__ = ["cost", "course", "labelled_queries", "peak", "standing"]

_QUERIES_SHOWN = 3


def cost(item: Finding) -> str:
    """What a finding cost, with the error if that was sampled."""
    if item.error_seconds is None:
        return duration(item.seconds)
    if not item.seconds:
        return "no sampled time"
    return f"~{duration(item.seconds)} ±{duration(item.error_seconds)}"


def standing(item: Finding) -> str:
    """Its severity or, since that counts for its cause, what it is an effect of."""
    return f"an effect of {item.effect_of}" if item.effect_of else str(item.severity)


def labelled_queries(item: Finding) -> list[tuple[str, str]]:
    """A few of the culprit's statements, and then of the victims'."""
    victims = item.victim_queries if item.victim_queries or item.culprit_queries else item.queries
    groups = ("Culprit", item.culprit_queries), ("Victim", victims)
    return [(label, text) for label, texts in groups for text in texts[:_QUERIES_SHOWN]]


def peak(item: Finding) -> str:
    """Nothing, if no second had a cost."""
    if not (item.peak and item.peak.load):
        return ""
    lost = f"{'~' * (item.error_seconds is not None)}{duration(item.peak.load)}"
    return f"peak {lost} a second at {local(round(item.peak.time)):%H:%M:%S}"


def course(item: Finding) -> str:
    """When it was, and when its figures are of, if not all that time."""
    text = ", ".join(filter(None, [period(item.start, item.end), peak(item)]))
    if item.measured:
        first, last = (f"{local(round(time)):%H:%M:%S}" for time in item.measured)
        text += f". Its figures are of {first} to {last}"
    return f"{text}."
