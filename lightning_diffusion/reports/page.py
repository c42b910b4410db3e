"""The report as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from PIL import Image

from lightning_diffusion.reports.groups import Group
from lightning_diffusion.reports.tables import Table

SIGNATURE = b'<meta name="generator" content="lightning_diffusion compare">'

_SIDE = 512  # of a preview, at most


def render_page(table: Table, figures: Mapping[str, bytes], groups: Sequence[Group], notes: Sequence[str]) -> str:
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(template)
    header, *rows = table.cells()
    shown = {title: _embedded(png, "png") for title, png in figures.items()}
    return page.render(header=header, rows=rows, figures=shown, groups=groups, notes=notes, embed=_preview)


def _embedded(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _preview(path: Path) -> str | None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.thumbnail((_SIDE, _SIDE))
            image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    except (OSError, ValueError, Image.DecompressionBombError):  # A damaged preview should not cost the report.
        return None
    return _embedded(file.getvalue(), "jpeg")
