"""The report's charts, each as an SVG element."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby, pairwise

from pgsonde_probes.recording.model import PAGE_BYTES
from pgsonde_tuner import CacheAdvice, CurvePoint
from pgsonde_tuner.activity.summary import Timing
from pgsonde_tuner.buffer_advice import BufferPoint, SharedAdvice
from pgsonde_tuner.series.calls import CallStep
from pgsonde_tuner.series.heat import Heat
from pgsonde_tuner.series.timeline import Timeline
from pgsonde_tuner.words import amount, duration, local, zone

from ..views.advice.calls import latency
from ..views.printing import plain
from .plot import Plot, Ticks, round_steps

__all__ = ["calls", "heat_map", "histogram", "misses", "shared_curve", "sizing_curve"]

_BLUE, _GREEN, _GREY, _UNTRACED = "#2563c9", "#15803d", "#6b7280", "#6b72804d"
_SERIES = ("#2563c9", "#e07b00", "#9333ea", "#dc2626", "#0e9aa7", "#a16207", "#db2777")
_CALL_COLOURS = {"calls per second": _BLUE, "errors per second": _SERIES[3]}
_CALL_COLOURS |= {"p99": _SERIES[1], "p50": _GREEN, "mean": _SERIES[2]}
_MOST_TICKS = 9
_WIDE, _LEGEND = 960, 160
_CLOCK_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, *(3600 * n for n in (1, 2, 3, 6, 12, 24)))
_HEAT_COLOURS = ((255, 255, 204), (254, 217, 118), (253, 141, 60), (227, 26, 28), (128, 0, 38))
_HEAT_PALETTE = bytes(
    round(a + (b - a) * step / 64)
    for pair in pairwise(_HEAT_COLOURS)
    for step in range(64)
    for a, b in zip(*pair, strict=True)
)
_HEAT_COLUMNS = 720


def _count(value: float) -> str:
    for unit, scale in (("M", 10**6), ("k", 1000)):
        if value >= 10 * scale and value % scale == 0:
            return f"{value / scale:,.0f}{unit}"
    return f"{value:,.10g}"


def _counts(high: float, most: int = 5, whole: bool = True) -> Ticks:
    return [(value, _count(value)) for value in round_steps(0, high, most, whole)]


def sizing_curve(cache: CacheAdvice) -> str:
    """Return a chart of an SLRU cache's predicted reads by size."""
    sizes = (
        cache.current_buffers,
        cache.recommendation.point.buffers if cache.recommendation else None,
    )
    return _curve(cache.cache.setting, cache.cache.buffer_bytes, cache.curve, *sizes)


def shared_curve(shared: SharedAdvice) -> str:
    """Return a chart of the predicted reads by size of shared_buffers."""
    sizes = shared.current_buffers, shared.recommended_buffers
    return _curve(shared.setting, PAGE_BYTES, shared.curve, *sizes)


def _curve(
    setting: str,
    buffer_bytes: int,
    points: Sequence[CurvePoint | BufferPoint],
    current: int | None,
    advised: int | None,
) -> str:
    known = {p.buffers: p.predicted_reads for p in points if p.predicted_reads is not None}
    marked = {current: ("now", _GREY), advised: ("advised", _GREEN)}
    high, sizes = 1.15 * max(1, *known.values()), [math.log2(n) for n in known]
    plot = Plot((580, 280), (min(sizes) - 0.3, max(sizes) + 0.3), (0, high), 80, 3)
    plot.y_axis(_counts(high), "reads in this window")
    ticks = [n for n in known if math.log2(n / (current or 1)).is_integer()] or list(known)
    ticks = ticks[:: 1 + len(ticks) // _MOST_TICKS]
    plot.x_axis([(math.log2(n), f"{n:,}\n{amount(n * buffer_bytes)}") for n in ticks], setting)
    places = {n: (plot.x(math.log2(n)), plot.y(reads)) for n, reads in known.items()}
    plot.path(places.values(), fill="none", stroke=_BLUE, stroke_width=2)
    for buffers, (x, y) in places.items():
        name, colour = marked.get(buffers, ("", _BLUE))
        plot.add("circle", cx=x, cy=y, r=6 if name else 3, fill=colour)
        if name:
            plot.text(x + 6, y - 10, f"{name}: {buffers:,}", fill=colour, font_weight="bold")
    return plot.svg()


def _over_time(
    started_at: float, edges_ns: Sequence[int], height: int, ys: tuple[float, float]
) -> tuple[Plot, list[float]]:
    """Return a plot with a time axis, and the x position of each edge."""
    times = [started_at + ns / 1e9 for ns in edges_ns]
    start, end = times[0], max(times[-1], times[0] + 1)
    plot, seconds = Plot((_WIDE, height), (start, end), ys, _LEGEND), end - start
    least = seconds / _MOST_TICKS
    step = next((n for n in _CLOCK_STEPS if n >= least), 86400 * math.ceil(least / 86400))
    offset = local(end).utcoffset()
    shift = offset.total_seconds() if offset else 0
    first, last = math.ceil((start + shift) / step), math.floor((end + shift) / step)
    form = "%H:%M:%S" if step < 60 else "%H:%M" if seconds < 86400 else "%m-%d %H:%M"
    ticks = (n * step - shift for n in range(first, last + 1))
    plot.x_axis([(time, local(time).strftime(form)) for time in ticks], zone(end))
    return plot, [plot.x(time) for time in times]


def misses(started_at: float, timeline: Timeline) -> str:
    """Return a chart of each cache's misses over time."""
    series = dict(sorted(timeline.reads_per_second.items(), key=lambda item: -sum(item[1])))
    high = 1.05 * max(map(sum, zip(*series.values(), strict=True))) or 1
    plot, edges = _over_time(started_at, timeline.edges_ns, 230, (0, high))
    plot.y_axis(_counts(high, whole=False), "SLRU reads per second")

    def outline(heights: Sequence[float]) -> list[tuple[float, float]]:
        steps = zip(pairwise(edges), heights, strict=True)
        return [(x, plot.y(height)) for ends, height in steps for x in ends]

    floor, legend = [0.0] * (len(edges) - 1), dict[str, str]()
    for (name, values), colour in zip(series.items(), cycle(_SERIES)):
        roof = [a + b for a, b in zip(floor, values, strict=True)]
        plot.path([*outline(roof), *reversed(outline(floor))], fill=colour)
        floor, legend = roof, {plain(name): colour} | legend
    for untraced, steps in groupby(range(len(timeline.untraced)), timeline.untraced.__getitem__):
        if untraced and (gap := list(steps)):
            plot.box((edges[gap[0]], edges[gap[-1] + 1]), (plot.top, plot.bottom), _UNTRACED)
            legend["not traced throughout"] = _UNTRACED
    _legend(plot, legend)
    return plot.svg()


def _legend(plot: Plot, colours: Mapping[str, str]) -> None:
    for number, (name, colour) in enumerate(colours.items()):
        x, y = plot.right + 8, plot.top + 18 * number
        plot.box((x, x + 12), (y, y + 12), colour)
        plot.text(x + 16, y + 10, name)


def _lines(
    steps: Sequence[CallStep],
    series: Mapping[str, Sequence[float | None]],
    ys: tuple[float, float],
    ticks: Ticks,
) -> str:
    """Return a chart with a stepped line for each series, which breaks where a value is None."""
    edges_ns = [round(time * 1e9) for time in (steps[0].start, *(step.end for step in steps))]
    plot, edges = _over_time(0, edges_ns, 150, ys)
    plot.y_axis(ticks)
    colours = {name: _CALL_COLOURS[name] for name in series}
    for name, values in series.items():
        pairs = zip(pairwise(edges), values, strict=True)
        for _, run in groupby(pairs, lambda pair: pair[1] is None):
            points = [(x, plot.y(value)) for ends, value in run if value is not None for x in ends]
            if points:
                plot.path(points, fill="none", stroke=colours[name], stroke_width=2)
    _legend(plot, colours)
    return plot.svg()


def calls(steps: Sequence[CallStep]) -> str:
    """Return a chart of a statement's calls and errors per second, and one of its latency."""
    each = [step.statement for step in steps]
    rates = {"calls per second": [statement.calls_per_second for statement in each]}
    if any(statement.errors and statement.errors.times for statement in each):
        rates["errors per second"] = [
            errors.times / (step.end - step.start) if (errors := step.statement.errors) else None
            for step in steps
        ]
    high = 1.05 * max(rate or 0 for values in rates.values() for rate in values) or 1
    result = _lines(steps, rates, (0, high), _counts(high, 4, whole=False))
    times = {f"p{n}": [s.quantile_seconds(n / 100) for s in each] for n in (99, 50)}
    times["mean"] = [statement.mean_seconds for statement in each]
    logs = {
        name: [math.log10(seconds) if seconds else None for seconds in values]
        for name, values in times.items()
        if any(values)
    }
    if not (known := [log for values in logs.values() for log in values if log is not None]):
        return result
    low, top = math.floor(min(known)), math.floor(max(known)) + 1
    ticks = [(power, latency(10.0**power)) for power in range(low, top + 1)]
    return result + _lines(steps, logs, (low, top), ticks)


def heat_map(started_at: float, edges_ns: Sequence[int], heat: Heat) -> str:
    """Return a heat map of reads by page and time. `edges_ns` has the time steps' boundaries."""
    rates = [
        [reads * 1e9 / max(1, end - start) for reads in row]
        for row, start, end in zip(heat.by_interval, edges_ns, edges_ns[1:], strict=False)
    ]
    pages = heat.first_page, heat.first_page + len(rates[0]) * heat.pages_each
    plot, edges = _over_time(started_at, edges_ns, 270, pages)
    plot.y_axis([(page, f"{page:,.0f}") for page in round_steps(*pages, 6, whole=True)], "page")
    most = max(map(max, rates)) or 1
    # Steps differ in length, and an image's columns don't.
    each_ns = (edges_ns[-1] - edges_ns[0]) / _HEAT_COLUMNS
    middles = (edges_ns[0] + (column + 0.5) * each_ns for column in range(_HEAT_COLUMNS))
    steps = [min(len(rates), bisect_right(edges_ns, ns)) - 1 for ns in middles]
    shades = [[round(255 * rate / most) for rate in row] for row in zip(*rates, strict=True)]
    rows = [bytes(map(row.__getitem__, steps)) for row in reversed(shades)]
    plot.pixels((edges[0], edges[-1]), rows, _HEAT_PALETTE)

    x = plot.right + 10
    plot.pixels((x, x + 12), [bytes([shade]) for shade in range(255, -1, -1)], _HEAT_PALETTE)
    for rate, label in _counts(most, whole=False):
        plot.text(x + 16, plot.bottom + 4 - (plot.bottom - plot.top) * rate / most, label)
    unit = "a page" if heat.pages_each == 1 else f"{heat.pages_each:,} pages"
    plot.vertical_title(x + 80, f"reads per second, in {unit}")
    return plot.svg()


def histogram(timing: Timing) -> str:
    """Return a chart of a latency histogram, whose bucket n is under 2^(n+1) microseconds."""
    used = [bucket for bucket, count in enumerate(timing.histogram) if count]
    buckets, high = range(max(0, used[0] - 1), used[-1] + 2), 1.05 * max(timing.histogram)
    plot = Plot((_WIDE // 3, 165), (buckets[0], buckets[-1] + 1), (0, high), right=14, below=1)
    plot.y_axis(_counts(high, 4))
    for n in used:
        plot.box((plot.x(n), plot.x(n + 0.92)), (plot.y(0), plot.y(timing.histogram[n])), _BLUE)
    ticks = buckets[:: 1 + len(buckets) // 5]
    plot.x_axis([(n, duration((1 << n) / 1e6) if n else "0") for n in ticks])
    return plot.svg()
