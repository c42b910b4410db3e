"""The prompt files of kohya's scripts and musubi-tuner: text with options such as `--w 512`, TOML or JSON."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.text import decode_text, parse_json
from lightning_diffusion.files.toml import parse_toml

log = logging.getLogger(__name__)

MAX_PROMPTS, _MAX_BYTES = 1000, 2**22
# Our sampling keys, by their options in a line of text and their keys in TOML and JSON.
_KEYS = {
    **dict.fromkeys(("--n", "negative_prompt"), "negative_prompt"),
    **dict.fromkeys(("--w", "width"), "width"),
    **dict.fromkeys(("--h", "height"), "height"),
    **dict.fromkeys(("--s", "sample_steps"), "steps"),
    **dict.fromkeys(("--l", "scale", "cfg_scale"), "guidance"),
    **dict.fromkeys(("--d", "seed"), "seed"),
    **dict.fromkeys(("--fs", "flow_shift", "discrete_flow_shift"), "mu"),
}
# The options that name a reference image, in musubi-tuner's files and ai-toolkit's. They may be repeated.
_REFERENCES = re.compile(r"--ci|control_image_path|(--)?ctrl_img(_[1-9])?")
_FRAME_COUNTS = ("--f", "frame_count")


class PromptLine(NamedTuple):
    text: str
    options: dict[str, Any]  # sampling keys
    seed: int | None
    place: str
    unused: Sequence[str] = ()  # its options that mean nothing here

    @property
    def entry(self) -> str | dict[str, Any]:
        """The line as an entry of `sample.prompts`."""
        options = self.options if self.seed is None else {**self.options, "seed": self.seed}
        return {"prompt": self.text, **options} if options else self.text


def as_prompt_lines(entries: Sequence[Any]) -> list[PromptLine]:
    """Reads the entries of `sample.prompts`: texts, or mappings of a `prompt`, a `seed` and sampling keys."""
    lines = []
    for number, entry in enumerate([entries] if isinstance(entries, str) else entries, 1):
        options, place = dict(entry) if isinstance(entry, Mapping) else {"prompt": entry}, f"Prompt {number}"
        text, seed = options.pop("prompt", None), options.pop("seed", None)
        if not isinstance(text, str | int | float) or not (seed is None or (isinstance(seed, int) and seed >= 0)):
            raise UserError(f"{place} must be text, or a mapping with a `prompt` and perhaps a `seed` from 0 upwards.")
        lines.append(PromptLine(str(text), options, seed, place))
    return lines


def read_prompts(path: Path, key: str) -> list[PromptLine]:
    if not path.is_file():
        raise UserError(f'{key}={path} is not a file. Give a text file of prompts, or a list as "{key}=[a,b]".')
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{key}={path} is too large for a file of at most {MAX_PROMPTS:,} prompts.")
    text = decode_text(path.read_bytes(), path)
    if path.suffix.lower() in (".toml", ".json"):
        entries = enumerate(_listed(text, path), 1)
        prompts = [parse_prompt(entry, f"{path} prompt {number}", path.parent) for number, entry in entries]
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        prompts = [parse_prompt(one, f"{path} line {n}", path.parent) for n, one in lines if one and one[0] != "#"]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise UserError(f"{key}={path} has {len(prompts):,} prompts. Give between 1 and {MAX_PROMPTS:,}.")
    return prompts


def report_unused(lines: Sequence[PromptLine]) -> None:
    if unused := sorted({name for line in lines for name in line.unused}):
        log.info("These options of the prompts do not apply here, and are left out: %s.", listing(unused, 12))


def _listed(text: str, path: Path) -> list[Any]:
    """Returns the entries of a JSON list, or of TOML's `[[prompt.subset]]` merged over its `[prompt]`."""
    if path.suffix.lower() == ".json":
        if isinstance(entries := parse_json(text.encode(), path), list):
            return entries
        raise UserError(f"{path} must be a list of prompts.")
    shared = parse_toml(text, path).get("prompt")
    subsets = shared.pop("subset", None) if isinstance(shared, dict) else None
    if not (isinstance(shared, dict) and isinstance(subsets, list) and all(isinstance(one, dict) for one in subsets)):
        raise UserError(f"{path} is not a file of prompts: it needs [[prompt.subset]] tables.")
    return [{**shared, **subset} for subset in subsets]


def parse_prompt(entry: Any, place: str, folder: Path = Path()) -> PromptLine:
    """Reads a line of text with its options, or a table of kohya's keys. References may be relative to `folder`."""
    if isinstance(entry, str):
        text, *rest = re.split(r"(?:^|\s)(--[A-Za-z]\w*)(?=\s|$)", " ".join(entry.split()))
        pairs = [(name.lower(), value.strip()) for name, value in zip(rest[::2], rest[1::2], strict=True)]
    elif isinstance(entry, dict) and isinstance(entry.get("prompt"), str):
        text, pairs = entry["prompt"], [(name, value) for name, value in entry.items() if name != "prompt"]
    else:
        raise UserError(f"{place} is neither text nor a table with a `prompt`.")
    given = {name: value for name, value in pairs if value is not None and not _REFERENCES.fullmatch(name)}
    options = {_KEYS[name]: _value(name, str(value), place) for name, value in given.items() if name in _KEYS}
    named = (value for name, value in pairs if value and _REFERENCES.fullmatch(name))
    if references := [str(one) for value in named for one in (value if isinstance(value, list) else [value])]:
        options["reference"] = [_located(name, folder) for name in references]
    seed = options.pop("seed", -1)  # A negative one asks for any.
    unused = [
        name for name, value in given.items() if name not in _KEYS and (name not in _FRAME_COUNTS or str(value) != "1")
    ]
    return PromptLine(text.strip(), options, seed if seed >= 0 else None, place, unused)


def _located(name: str, folder: Path) -> str:
    """Finds a file relative to `folder` or else, as musubi-tuner does, to the working directory."""
    given = Path(name.strip('"').replace("\\", "/"))
    return next((str(path.absolute()) for path in (folder / given, given) if os.path.lexists(path)), name)


def _value(name: str, text: str, place: str) -> Any:
    """Reads an option's value. As in kohya's scripts, what follows a number does not count."""
    if (key := _KEYS[name]) == "negative_prompt":
        return text
    is_whole = key not in ("guidance", "mu")
    number = re.match(r"-?[0-9]{1,18}(?![0-9])" if is_whole else r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text)
    if not number or (key == "mu" and not float(number[0])):
        raise UserError(f"{place}: {name} needs a {'whole' if is_whole else 'positive'} number, not {text!r}.")
    if key == "mu":
        return math.log(float(number[0]))
    return int(number[0]) if is_whole else float(number[0])
