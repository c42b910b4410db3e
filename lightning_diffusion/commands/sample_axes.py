"""The keys of `sample` that may have several values: checkpoints, LoRA strengths and a file of prompts."""

import glob
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_diffusion.config.verbs import SampleConfig
from lightning_diffusion.data.captioned.prompt_file import PromptLine, read_prompts
from lightning_diffusion.errors import UserError


@dataclass(frozen=True)
class Axes:
    checkpoints: list[Path]
    strengths: list[float]  # empty if the key is not given
    prompts: list[PromptLine]
    listed: bool  # whether the checkpoints were given as a list or a pattern, which may have found only one

    @classmethod
    def of(cls, config: SampleConfig) -> "Axes":
        """Reads the axes from `config`. A list of prompts is not one: it gives a prompt to each seed in turn."""
        prompts = []
        if isinstance(config.prompts, str):
            if config.prompt is not None:
                raise UserError("Give either prompt= or a file as prompts=.")
            prompts = read_prompts(Path(config.prompts), "prompts")
        checkpoints = _checkpoints(config.checkpoint)
        return cls(checkpoints, _strengths(config.lora_scale), prompts, checkpoints != [Path(str(config.checkpoint))])

    @property
    def is_comparison(self) -> bool:
        return self.listed or len(self.strengths) > 1 or bool(self.prompts)


def _entries(value: Any) -> list[str]:
    words = value if isinstance(value, list) else re.sub(r"^\[(.*)\]$", r"\1", str(value).strip()).split(",")
    return [word for word in (str(word).strip().strip("'\"") for word in words) if word]


def _checkpoints(value: Any) -> list[Path]:
    """Expands a list or `*` pattern of checkpoints. A path that exists is taken literally."""
    if not isinstance(value, list) and Path(str(value)).exists():
        return [Path(str(value))]
    paths: list[Path] = []
    for entry in _entries(value):
        pattern = "*".join(
            map(glob.escape, str(Path(entry).expanduser() if entry.startswith("~/") else entry).split("*"))
        )
        found = sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207  (Path.glob takes no absolute pattern)
        if not found and "*" in entry:
            raise UserError(f"checkpoint={entry} matches nothing.")
        if not found and not paths and not any(Path(other).exists() for other in _entries(value)):
            return [Path(str(value))]  # One mistyped path, which is reported as it was typed.
        paths += found or [Path(entry)]
    # `last.ckpt` is another name of a numbered checkpoint.
    unique = {(path.stat().st_dev, path.stat().st_ino) if path.exists() else path: path for path in paths}
    return sorted(unique.values(), key=paths.index) or [Path(str(value))]


def _strengths(value: Any) -> list[float]:
    if value is None:
        return []
    try:
        strengths = [float(entry) for entry in _entries(value)]
    except ValueError:
        strengths = []
    if not strengths or not all(map(math.isfinite, strengths)):
        raise UserError(f"lora_scale={value} is not valid: give a number, or several as in 0.5,0.8,1.")
    return list(dict.fromkeys(strengths))
