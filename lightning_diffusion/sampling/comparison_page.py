"""Comparing samples side by side, in a labelled image grid and a self-contained HTML page."""

import base64
import io
import json
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple, cast

import jinja2
import torch
from PIL import Image, ImageDraw, ImageFont

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.files.decoding import open_image
from lightning_diffusion.files.images import save_png, to_array
from lightning_diffusion.reports.charts import line_chart
from lightning_diffusion.sampling.files import check_replaceable

PAGE, GRID = "index.html", "grid.png"
SCORES = "comparison.json"

_SIGNATURE = b'<meta name="generator" content="lightning_diffusion">'
_SMALLEST_CELL, _LARGEST_CELL, _GRID_PIXELS, _PAGE_PIXELS = 128, 512, 60e6, 200e6
_THUMBNAIL, _SHOWN_IMAGES = 96, 60
_FONT, _LINE, _GAP, _TITLE_LINES = 14, 18, 6, 5


class Column(NamedTuple):
    prompt: str
    seed: int


class Row(NamedTuple):
    checkpoint: str
    step: int
    strength: float | None
    loss: float | None
    files: Sequence[Path]  # one for each column
    settings: Sequence[str] = ()  # the settings in which the rows differ

    @property
    def title(self) -> str:
        return self.checkpoint if self.strength in (None, 1) else f"{self.checkpoint} at {self.strength:g}"

    def label(self) -> list[str]:
        strength = [] if self.strength is None else [f"strength {self.strength:g}"]
        return [self.checkpoint, *strength, *([] if self.loss is None else [f"val. loss {self.loss:.4g}"])]


class RankedImage(NamedTuple):
    name: str
    loss: float
    typicality: float  # its mean similarity to the other training images
    open: Callable[[], Image.Image]


class Advice(NamedTuple):
    scores: Sequence[Mapping[str, float | None]]  # for each row, of which the first is the base
    recommended: int | None  # a row
    reason: str
    uses_held_out: bool  # whether likeness is measured against held-out images alone
    images: Sequence[RankedImage]  # the training images, by falling loss
    ranked_row: int  # whose weights gave those losses


def check_page_replaceable(out: Path) -> None:
    check_replaceable([out / GRID])
    if (page := out / PAGE).exists() and not (page.is_file() and _SIGNATURE in page.read_bytes()[:200]):
        raise UserError(f"{page} exists and is not an earlier comparison. Choose another out=.")
    if (out / SCORES).exists() and not page.exists():
        raise UserError(f"{out / SCORES} exists and is not an earlier comparison. Choose another out=.")


def write_comparison(
    out: Path, rows: Sequence[Row], columns: Sequence[Column], losses_compare: bool, advice: Advice | None = None
) -> None:
    """Writes the grid and the page. The lowest validation loss is marked only if `losses_compare` (measured alike)."""
    count = len(rows) * len(columns)
    grid = _grid(rows, columns, _cell_side(rows[0].files, count, _GRID_PIXELS, _LARGEST_CELL))
    save_png(torch.from_numpy(to_array(grid)), out / GRID, {"seed": "several"})

    side = _cell_side(rows[0].files, count, _PAGE_PIXELS, 2 * _LARGEST_CELL)
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(template)
    lowest = min((row.loss for row in rows if row.loss is not None), default=None)
    text = page.render(
        rows=rows,
        columns=columns,
        lowest=lowest if losses_compare else None,
        has_losses=lowest is not None,
        side=min(side, 320),
        embed=lambda path: _embedded(open_image(path), side),
        advice=advice,
        charts=_charts(rows, advice) if advice else [],
        shown_images=_SHOWN_IMAGES,
        thumbnail=lambda image: _embedded(image.open(), _THUMBNAIL),
        file_name=lambda image: PurePath(image.name).name,
    )
    if advice:
        write_text(out / SCORES, json.dumps(_as_plain(rows, advice), indent=2) + "\n")
    else:
        (out / SCORES).unlink(missing_ok=True)
    write_text(out / PAGE, text.encode(errors="replace").decode())


def _charts(rows: Sequence[Row], advice: Advice) -> list[str]:
    names = [row.title for row in rows]
    series = {name: [scores[name] for scores in advice.scores] for name in advice.scores[0]}
    return [
        line_chart(name.capitalize(), names, cast(list[float], values), advice.recommended)
        for name, values in series.items()
        if None not in values
    ]


def _as_plain(rows: Sequence[Row], advice: Advice) -> dict[str, object]:
    return {
        "recommended": None if advice.recommended is None else rows[advice.recommended].title,
        "reason": advice.reason,
        "rows": [{"name": row.title, "step": row.step, **own} for row, own in zip(rows, advice.scores, strict=True)],
        "images": [{"name": one.name, "loss": one.loss, "typicality": one.typicality} for one in advice.images],
    }


def _cell_side(files: Sequence[Path], count: int, pixels: float, largest: int) -> int:
    own = max(max(open_image(path).size) for path in files)
    return max(_SMALLEST_CELL, min(own, largest, int(math.sqrt(pixels / count))))


def _fitted(image: Image.Image, side: int) -> Image.Image:
    """Returns the image resized so that its longer edge is `side`. Small images are enlarged without smoothing."""
    zoom = side / max(image.size)
    size = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
    return image.resize(size, Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.LANCZOS)


def _embedded(image: Image.Image, side: int) -> str:
    _fitted(image, side).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _grid(rows: Sequence[Row], columns: Sequence[Column], side: int) -> Image.Image:
    font, stride = ImageFont.load_default(_FONT), side + _GAP

    def drawable(text: str) -> str:
        return text.encode(errors="replace").decode()

    titles = [
        [
            *textwrap.wrap(drawable(prompt), side * 7 // (4 * _FONT), max_lines=_TITLE_LINES, placeholder="..."),
            f"seed {seed}",
        ]
        for prompt, seed in columns
    ]
    labels = [list(map(drawable, row.label())) for row in rows]
    left = 2 * _GAP + math.ceil(max(font.getlength(line) for label in labels for line in label))
    top = 2 * _GAP + _LINE * max(map(len, titles))
    sheet = Image.new("RGB", (left + stride * len(columns), top + stride * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for place, title in enumerate(titles):
        for number, line in enumerate(reversed(title), 1):
            pen.text((left + stride * place, top - _GAP - _LINE * number), line, "black", font)
    for level, (row, label) in enumerate(zip(rows, labels, strict=True)):
        for number, line in enumerate(label):
            pen.text((_GAP, top + stride * level + _LINE * number), line, "black", font)
        for place, path in enumerate(row.files):
            sheet.paste(_fitted(open_image(path), side), (left + stride * place, top + stride * level))
    return sheet
