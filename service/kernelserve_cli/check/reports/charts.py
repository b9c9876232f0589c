"""The page's charts, as SVG. Every scale starts at 0."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from kernelserve_cli.check.reports.markup import tag
from kernelserve_cli.check.results import BurnIn, DeviceReport, Report, rate_text

_BARS_WIDTH, _ROW_HEIGHT, _CHARACTER_WIDTH = 200, 20, 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 326, 10, 120  # of a plot


def speed_bars(report: Report, rows: Sequence[tuple[str, DeviceReport, str]]) -> Element:
    """A bar for each label, device and test, with a mark where it would be slow."""
    floors = {
        label: device.standards[test].gb_per_s * report.slow_below
        for label, device, test in rows
        if test in device.standards
    }
    left = _CHARACTER_WIDTH * max(len(label) for label, _, _ in rows) + 8
    width = left + _BARS_WIDTH + 90
    scale = _BARS_WIDTH / max([*floors.values(), *(each.speed[test] for _, each, test in rows)])
    chart = _svg(width, len(rows) * _ROW_HEIGHT, "GB/s")
    for at, (label, device, test) in enumerate(rows):
        rate, share, y = device.speed[test], device.share(test), at * _ROW_HEIGHT
        kind = "slow" if report.is_slow(device, test) else "rate"
        chart.append(tag("text.end", label, x=left - 6, y=y + 14))
        chart.append(tag(f"rect.{kind}", x=left, y=y + 3, width=rate * scale, height=14, rx=2))
        if floor := floors.get(label):
            x = left + floor * scale
            chart.append(tag("line.floor", x1=x, x2=x, y1=y, y2=y + _ROW_HEIGHT))
        chart.append(tag("text.end.figure", rate_text(rate), x=width - 42, y=y + 14))
        if share:
            chart.append(tag(f"text.end.{kind}", f"{share:.0%}", x=width, y=y + 14))
    return chart


def burn_in_line(report: Report, log: BurnIn, *, is_lost: bool) -> Element:
    """Speed over time, on the scales of the whole node. Wrong results and a loss are marked."""
    everyone = [s for each in report.devices if each.burn_in for s in each.burn_in.samples]
    longest = max(sample.seconds for sample in everyone)
    rate_ticks = _ticks(fastest := max(sample.gb_per_s for sample in everyone))
    unit, per_unit = ("s", 1) if longest < 180 else ("min", 60) if longest < 10_800 else ("h", 3600)

    def x(seconds: float) -> float:
        return _LEFT + seconds / longest * (_RIGHT - _LEFT)

    def y(rate: float) -> float:
        return _BOTTOM - rate / (fastest * 1.08) * (_BOTTOM - _TOP)

    chart = _svg(_RIGHT + 14, _BOTTOM + 20, "GB/s over time")
    for rate in rate_ticks:
        chart.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y(rate), y2=y(rate)))
        chart.append(tag("text.end", f"{rate:,g}", x=_LEFT - 6, y=y(rate) + 4))
    for time in _ticks(longest / per_unit):
        chart.append(tag("text.middle", f"{time:g} {unit}", x=x(time * per_unit), y=_BOTTOM + 16))
    points = [(0.0, log.samples[0].gb_per_s), *((s.seconds, s.gb_per_s) for s in log.samples)]
    chart.append(tag("polyline", points=" ".join(f"{x(t):.1f},{y(r):.1f}" for t, r in points)))
    for sample in log.samples:
        if sample.wrong_results:
            title = tag("title", f"{sample.wrong_results:,} wrong by {sample.seconds:,.1f} s")
            chart.append(
                tag("circle.wrong", title, cx=x(sample.seconds), cy=y(sample.gb_per_s), r=4)
            )
    if is_lost:
        end = x(log.samples[-1].seconds)
        chart.append(tag("line.lost", tag("title", "lost"), x1=end, x2=end, y1=_TOP, y2=_BOTTOM))
    return chart


def _svg(width: int, height: int, label: str) -> Element:
    return tag("svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _ticks(most: float) -> list[float]:
    """Three to six round numbers, from 0 up to `most`."""
    power = 10.0 ** math.floor(math.log10(most / 2))
    step = next(factor * power for factor in (5, 2, 1) if factor * power <= most / 2 or factor == 1)
    return [at * step for at in range(int(most / step) + 1)]
