"""What the rectified-flow transformers have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.families.base import KEY, Family
from lightning_diffusion.models.families.flow_miniatures import MINIATURE, flow_miniature
from lightning_diffusion.models.pretrained import load_pretrained, read_first


class FlowTransformer(Family):
    key: ClassVar[str]  # how configuration names the family
    transformer_class: ClassVar[str]
    published: ClassVar[str]  # the hub id

    def __init__(self, name: str) -> None:
        super().__init__(name, flow_miniature(self.key, self.transformer_class) if name == MINIATURE else name)

    def network_config(self) -> dict[str, Any]:
        config, _ = read_first(self._class().load_config, self.source, KEY, ["transformer"])
        if config.get("_class_name") != self.transformer_class or config.get("guidance_embeds"):
            raise UserError(f"{KEY}={self.name} is not like {self.published}, which {self.key} needs.")
        return config

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        self.network_config()
        return load_pretrained(self._class(), self.source, KEY, "transformer", dtype=dtype)

    def _class(self) -> Any:
        import diffusers

        return getattr(diffusers, self.transformer_class)

    def _part(self, cls: Any, subfolder: str, device: torch.device) -> Any:
        if not issubclass(cls, nn.Module):
            return read_first(cls.from_pretrained, self.source, KEY, [subfolder])[0]
        dtype = "auto" if device.type == "cuda" else torch.float32
        return load_pretrained(cls, self.source, KEY, subfolder, dtype=dtype).to(device)

    @abstractmethod
    def prompt_encoder(self, device: torch.device) -> Callable[[str], Tensor]:
        """From a prompt to (tokens, width), by the diffusers pipeline."""

    @staticmethod
    @abstractmethod
    def text_width(config: Any) -> int: ...

    @staticmethod
    @abstractmethod
    def time_shift(tokens: int) -> float:
        """The μ for an image of so many tokens."""


def linear_shift(tokens: int, top: float, top_tokens: int) -> float:
    return 0.5 + (top - 0.5) * (tokens - 256) / (top_tokens - 256)


def text_limit(tokenizer: Any) -> int:
    return min(512, tokenizer.model_max_length)
