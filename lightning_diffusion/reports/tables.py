"""A table of settings and scores, as plain text, Markdown, CSV and LaTeX. Users' text stays text in each."""

import csv
import html
import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_diffusion.reports.groups import Score, spelled

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
}


class Table(NamedTuple):
    """Rows of settings, each followed by its scores. A score may be missing."""

    keys: Sequence[str]
    names: Sequence[str]
    rows: Sequence[tuple[Sequence[Any], Sequence[Score | None]]]

    def cells(self) -> list[list[str]]:
        """Returns the header and the rows as people read them."""
        rows = ([*map(spelled, settings), *map(_rounded, scores)] for settings, scores in self.rows)
        return [[" ".join(cell.split()) for cell in row] for row in ([*self.keys, *self.names], *rows)]

    def markdown(self) -> str:
        lines = [
            [html.escape(re.sub(r"([\\`*\[\]|$])", r"\\\1", cell), quote=False) for cell in row] for row in self.cells()
        ]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)

    def latex(self) -> str:
        """Returns a `tabular` for the booktabs package."""
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in self.cells()
        )
        start = rf"\begin{{tabular}}{{{'l' * len(self.keys)}{'r' * len(self.names)}}}"
        return "\n".join([start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def csv(self) -> str:
        """Returns every digit, with a column for each score's mean and one for its standard deviation."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(map(_inert, [*self.keys, *(f"{name}{end}" for name in self.names for end in ("", " std"))]))
        for settings, scores in self.rows:
            writer.writerow([*map(_inert, settings), *(part for score in scores for part in score or (None, None))])
        return text.getvalue()


def _rounded(score: Score | None) -> str:
    """Returns the mean ± the deviation, both to the deviation's second digit."""
    if score is None:
        return ""
    if not (score.deviation and math.isfinite(score.deviation)):
        return f"{score.mean:.4g}" + (" ± 0" if score.deviation == 0 else "")
    decimals = min(8, max(0, 1 - math.floor(math.log10(score.deviation))))
    return f"{score.mean:.{decimals}f} ± {score.deviation:.{decimals}f}"


def _inert(value: Any) -> str:
    """Keeps a spreadsheet from taking text for a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else spelled(value)
    )


def as_text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
