"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 380, 220, 56, 366, 10, 180
_MAX_POINTS = 300


def _ticks(low: float, high: float) -> list[float]:
    unit = 10 ** math.floor(math.log10((high - low) / 2.5))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.5)
    return [stride * index for index in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _span(values: Sequence[float]) -> Point:
    low, high = min(values), max(values)
    margin = (max((high - low) * 0.05, abs(high) * 1e-3) if high > low else abs(high) / 2) or 1
    return low - margin, high + margin


def _averaged(points: Sequence[Point]) -> list[Point]:
    """Long curves are averaged over equal runs, which bounds the page's size."""
    stride = -(-len(points) // _MAX_POINTS)
    runs = [points[start : start + stride] for start in range(0, len(points), stride)]
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def chart(
    title: str,
    points: Sequence[Point],
    x_label: str = "step",
    x_limit: float | None = None,
    y_limit: float | None = None,
    marked: Point | None = None,
) -> str:
    """A figure of one curve, with a dashed line at a limit and a ring around a marked point."""
    points = _averaged(points)
    x_low, x_high = _span([x for x, _ in points] + ([x_limit] if x_limit else []))
    y_low, y_high = _span([y for _, y in points] + ([y_limit] if y_limit else []))

    def px(x: float) -> float:
        return round(_LEFT + (x - x_low) / (x_high - x_low) * (_RIGHT - _LEFT), 1)

    def py(y: float) -> float:
        return round(_BOTTOM - (y - y_low) / (y_high - y_low) * (_BOTTOM - _TOP), 1)

    parts = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 5}">{escape(x_label)}</text>']
    parts += [f'<text x="{px(x)}" y="{_BOTTOM + 16}">{x:.6g}</text>' for x in _ticks(x_low, x_high)]
    for y in _ticks(y_low, y_high):
        parts.append(f'<path class="grid" d="M{_LEFT} {py(y)}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{py(y) + 4}">{y:.5g}</text>')
    if x_limit:
        parts.append(f'<path class="limit" d="M{px(x_limit)} {_TOP}V{_BOTTOM}"/>')
    if y_limit:
        parts.append(f'<path class="limit" d="M{_LEFT} {py(y_limit)}H{_RIGHT}"/>')
    parts.append(f'<polyline points="{" ".join(f"{px(x)},{py(y)}" for x, y in points)}"/>')
    parts += [f'<circle cx="{px(x)}" cy="{py(y)}" r="2.5"/>' for x, y in points if len(points) <= 40]
    if marked:
        parts.append(f'<circle class="marked" cx="{px(marked[0])}" cy="{py(marked[1])}" r="7"/>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"
