"""Small line charts as inline SVG, for pages that need no scripts and no plotting library."""

from collections.abc import Sequence

import jinja2
from markupsafe import Markup

_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 250, 26, 126
_TEMPLATE = jinja2.Environment(autoescape=True, trim_blocks=True).from_string("""\
<svg viewBox="0 0 260 146" role="img" aria-label="{{ title }}" font-size="11" fill="currentColor">
<text x="{{ left }}" y="14" font-weight="bold">{{ title }}</text>
<path d="M{{ left }} {{ top }}V{{ bottom }}H{{ right }}" fill="none" stroke="grey"/>
<g text-anchor="end"><text x="{{ left - 4 }}" y="{{ top + 4 }}">{{ "%.2f" % high }}</text>
<text x="{{ left - 4 }}" y="{{ bottom + 4 }}">{{ "%.2f" % low }}</text>
<text x="{{ right }}" y="{{ bottom + 15 }}">{{ names[-1] }}</text></g>
<text x="{{ left }}" y="{{ bottom + 15 }}">{{ names[0] }}</text>
<polyline points="{{ points | map('join', ',') | join(' ') }}" fill="none" stroke="#3b82c4" stroke-width="2"/>
{% for x, y in points %}
<circle cx="{{ x }}" cy="{{ y }}" r="{{ 5 if loop.index0 == marked else 3 }}" \
fill="{{ '#e0861a' if loop.index0 == marked else '#3b82c4' }}"><title>{{ names[loop.index0] }}: \
{{ "%.3f" % values[loop.index0] }}</title></circle>
{% endfor %}
</svg>""")


def line_chart(title: str, names: Sequence[str], values: Sequence[float], marked: int | None = None) -> Markup:
    """Plots `values` at equal distances, on an axis that includes 0. The point `marked` stands out."""
    low, high = min(0, *values), max(0.01, *values)
    stride = (_RIGHT - _LEFT) / max(1, len(values) - 1)
    points = [
        (round(_LEFT + place * stride, 1), round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1))
        for place, value in enumerate(values)
    ]
    frame = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM, "low": low, "high": high}
    return Markup(_TEMPLATE.render(title=title, names=names, values=values, points=points, marked=marked, **frame))
