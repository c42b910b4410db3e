"""Pretrained networks as architectures alone, for measuring them without their weights or the hub."""

import inspect
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.flow_text import FlowTextEncoder
from lightning_diffusion.models.pretrained import locate
from lightning_diffusion.models.tiny.stable_diffusion import miniature_tokenizer
from lightning_diffusion.models.weight_source import Architectures, weights_from
from lightning_diffusion.runtime.ragged import SLOTS, TEXT

ASSUMED_BASE = "<assumed>"  # stands for a trained base that the user has not named

# Calls a function that builds a network, and decides what its weights are.
Builder = Callable[[Callable[[], nn.Module]], nn.Module]


class _Weightless(Architectures):
    """A source of weightless networks that also replaces Hub configurations, text encoders and trained bases."""

    def __init__(self, folder: Path, builder: Builder | None) -> None:
        self.folder, self.builder = folder, builder

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        return self.builder(construct) if self.builder else super().build(construct)

    def locate(self, name: str) -> str:
        if name not in _known() or Path(name).exists():
            return name
        if not (folder := self.folder / name).exists():
            for subfolder, settings in _known()[name].items():
                _write_part(folder / subfolder, dict(settings))
            parts = {part: ["diffusers", part] for part in _known()[name]}
            pipeline = _known()[name].get(".", {}).get("pipeline")
            _write_json(folder / "model_index.json", {"_class_name": pipeline, **parts})
        return str(folder)

    def pipeline_of_file(self, unpack: Callable[[], str], published: str) -> str:
        return locate(published)

    def text_encoder(self, encoder: FlowTextEncoder) -> FlowTextEncoder:
        return _LongestText(encoder.family, encoder.width)

    def content_hash(self, name: str, of_files: Callable[[], str]) -> str:
        return digest("without weights", name)

    def trained_model(self, path: Path, load: Callable[[], Any]) -> Any:
        return None if path == Path(ASSUMED_BASE) else load()


class _LongestText(FlowTextEncoder):
    """A placeholder encoder that gives every caption an embedding of the greatest length, and caches nothing."""

    def token_limit(self) -> tuple[Any, int | None]:
        return None, None

    def storage_key(self, text: str) -> str:
        return digest("placeholder", self.width)

    def encode(self, text: str, device: torch.device, references: Sequence[Any] = ()) -> Condition:
        embedding = {TEXT: torch.ones(1, *self.shape, dtype=torch.bfloat16)}
        return {**embedding, SLOTS: torch.tensor([range(1, len(references) + 1)])} if references else embedding

    def _stored_beside(self, text: str, references: Sequence[Any], device: torch.device) -> Condition:
        return {name: tensor[0] for name, tensor in self.encode(text, device, references).items()}

    def stored(self, text: str, device: torch.device) -> Tensor:
        return self.encode(text, device)[TEXT][0]


@contextmanager
def without_weights(builder: Builder | None = None) -> Iterator[None]:
    """Builds pretrained networks from their configuration within the block, by default on the meta device."""
    with tempfile.TemporaryDirectory() as folder, weights_from(_Weightless(Path(folder), builder)):
        yield


@cache
def _known() -> Mapping[str, Mapping[str, Mapping[str, Any]]]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def _write_part(folder: Path, settings: dict[str, Any]) -> None:
    import diffusers
    import transformers

    if tokens := settings.pop("tokens", None):  # Only the count of tokens matters, not the vocabulary.
        miniature_tokenizer(tokens).save_pretrained(folder)
    if (name := settings.pop("class", "")).endswith("Config"):
        getattr(transformers, name)(**settings).save_pretrained(folder)
    elif name:
        cls = getattr(diffusers, name)
        defaults = {key: parameter.default for key, parameter in inspect.signature(cls).parameters.items()}
        _write_json(folder / cls.config_name, {"_class_name": name, **defaults, **settings})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
