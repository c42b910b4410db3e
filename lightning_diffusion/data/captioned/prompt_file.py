"""Text files with a prompt on each line, optionally followed by kohya's sample options such as `--w 512`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import decode_text

MAX_PROMPTS, _MAX_BYTES = 1000, 2**22
_OPTIONS = {"n": "negative_prompt", "w": "width", "h": "height", "s": "steps", "l": "guidance", "d": "seed"}


class PromptLine(NamedTuple):
    text: str
    options: dict[str, Any]  # sampling keys, as text
    first_seed: int  # an offset added to the command's seeds
    place: str


def read_prompts(path: Path, key: str) -> list[PromptLine]:
    if not path.is_file():
        raise UserError(f'{key}={path} is not a file. Give a text file of prompts, or a list as "{key}=[a,b]".')
    if path.suffix.lower() in (".toml", ".json") or path.stat().st_size > _MAX_BYTES:
        raise UserError(
            f"{key}={path} must be plain text with a prompt on each line, of at most {MAX_PROMPTS:,} lines."
        )
    lines = enumerate(map(str.strip, decode_text(path.read_bytes(), path).split("\n")), 1)
    prompts = [_line(line, f"{path} line {number}") for number, line in lines if line and not line.startswith("#")]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise UserError(f"{key}={path} has {len(prompts):,} prompts. Give between 1 and {MAX_PROMPTS:,}.")
    return prompts


def _line(line: str, place: str) -> PromptLine:
    text, *rest = re.split(r"(?:^|\s)--([A-Za-z]\w*)(?=\s|$)", " ".join(line.split()))
    given = {name.lower(): value.strip() for name, value in zip(rest[::2], rest[1::2], strict=True)}
    if given.get("f") == "1":  # musubi-tuner's count of frames
        del given["f"]
    if strange := [name for name in given if name not in _OPTIONS]:
        raise UserError(f"{place}: remove --{', --'.join(strange)}. The options are --{', --'.join(_OPTIONS)}.")
    options = {_OPTIONS[name]: value for name, value in given.items()}
    if not re.fullmatch(r"[0-9]{1,15}", seed := options.pop("seed", "0")):
        raise UserError(f"{place}: --d {seed} is not a seed from 0 upwards.")
    return PromptLine(text.strip(), options, int(seed), place)


def plain_prompts(path: Path, key: str) -> list[str]:
    """Returns a file's prompts for previews. Refuses per-line options, since all previews share their settings."""
    lines = read_prompts(path, key)
    for line in lines:
        if line.options or line.first_seed:
            keys = " Give them as " + ", ".join(f"sample.{name}" for name in line.options) + "." if line.options else ""
            raise UserError(f"{line.place} has options, which only `sample` takes.{keys}")
    return [line.text for line in lines]
