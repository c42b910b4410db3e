"""A figure with a panel for each score, and in it a line for each group of settings."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_diffusion.reports.groups import Score, spelled

_DASHES = ("-", "--", ":", "-.")
_FEW_POINTS = 12  # up to which each has a marker


class Line(NamedTuple):
    along: Any
    values: Any
    deviation: Any = None


def lines_along(key: str, points: Sequence[tuple[Mapping[str, Any], Score]]) -> dict[str, Line]:
    """Returns scores against one of their settings, with a line for each combination of the others."""
    is_numeric = all(type(settings[key]) in (int, float) for settings, _ in points)
    rows = defaultdict(list)
    for settings, score in sorted(points, key=lambda point: point[0][key]) if is_numeric else points:
        label = " ".join(f"{other}={spelled(value)}" for other, value in settings.items() if other != key)
        rows[label].append((settings[key] if is_numeric else spelled(settings[key]), score.mean, score.deviation or 0))
    return {label: Line(*map(np.array, zip(*own, strict=True))) for label, own in rows.items()}


def draw_panels(
    panels: Mapping[str, Mapping[str, Line]], axis: str, formats: Sequence[str] = ("png",)
) -> dict[str, bytes]:
    """Returns the figure in each format. `panels` has, for each score, the lines by their labels."""
    import matplotlib
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    down = -(-len(panels) // 3)
    across = -(-len(panels) // down)
    # A `$` in a prompt is no formula, and publishers ask for TrueType fonts.
    with matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        width, columns = max(5.0, 3.6 * across), min(across, 2)
        legend_rows = -(-len(labels) // columns) if len(labels) > 1 else 0
        figure, handles = Figure(figsize=(width, 2.8 * down + 0.2 * legend_rows), layout="constrained"), {}
        for number, (name, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, number, xlabel=axis, ylabel=name)
            for label, (along, values, deviation) in lines.items():
                dashes, colour = divmod(labels.index(label), 10)
                style: dict[str, Any] = {"color": f"C{colour}", "linestyle": _DASHES[dashes % len(_DASHES)]}
                marker = "o" if len(along) <= _FEW_POINTS else None
                (handles[label],) = axes.plot(along, values, marker=marker, markersize=3, linewidth=1.2, **style)
                if deviation is not None:
                    axes.fill_between(
                        along, values - deviation, values + deviation, alpha=0.15, color=f"C{colour}", lw=0
                    )
            axes.grid(alpha=0.3)
            if any(isinstance(line.along[0], str) for line in lines.values()):
                axes.tick_params("x", labelrotation=90, labelsize=6)
            else:
                axes.ticklabel_format(axis="x", scilimits=(-2, 5))
        if legend_rows:
            texts = [textwrap.shorten(label, 80, placeholder="…") for label in handles]
            figure.legend(handles.values(), texts, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
        files = {}
        for kind in formats:
            figure.savefig(file := io.BytesIO(), format=kind, dpi=130)
            files[kind] = file.getvalue()
    return files
