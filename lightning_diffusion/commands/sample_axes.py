"""The keys of `sample` that may have several values: checkpoints, LoRA strengths and a file of prompts."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_diffusion.commands.checkpoint_names import checkpoints_named, entries_of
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
        checkpoints = checkpoints_named(config.checkpoint)
        return cls(checkpoints, _strengths(config.lora_scale), prompts, checkpoints != [Path(str(config.checkpoint))])

    @property
    def is_comparison(self) -> bool:
        return self.listed or len(self.strengths) > 1 or bool(self.prompts)


def _strengths(value: Any) -> list[float]:
    if value is None:
        return []
    try:
        strengths = [float(entry) for entry in entries_of(value)]
    except ValueError:
        strengths = []
    if not strengths or not all(map(math.isfinite, strengths)):
        raise UserError(f"lora_scale={value} is not valid: give a number, or several as in 0.5,0.8,1.")
    return list(dict.fromkeys(strengths))
