"""Prompts' embeddings, in upstream UltraTex's text cache format: bf16 tensors named by the SHA-1 of their prompt."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.errors import UserError, first_line, listing
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.files.tensors import save_tensors
from lightning_diffusion.files.text import read_json
from lightning_diffusion.models.families.flow_text import FlowTextEncoder, flow_text_encoder
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.frozen import unloading
from lightning_diffusion.models.pretrained import lasting_name


def prompt_key(prompt: str) -> str:
    return hashlib.sha1(prompt.encode(errors="surrogatepass"), usedforsecurity=False).hexdigest()


class Place(NamedTuple):
    """Where an embedding is: in a text cache file, or in our own cache."""

    holder: Path | TensorStore
    key: str

    def read(self) -> Tensor:
        if isinstance(self.holder, TensorStore):
            return self.holder.read(self.key)["text"].float()
        try:
            with safe_open(self.holder, "pt") as file:
                return file.get_tensor(self.key).float()
        except SafetensorError as error:
            raise UserError(f"Cannot read the text cache {self.holder}: {first_line(error)}.") from error


class Prompts:
    """The prompts' embeddings: from `text_cache` if given, else encoded once each by the pipeline's encoder."""

    def __init__(self, backbone: str, pretrained: str, text_cache: str | None = None, width: int | None = None) -> None:
        self.backbone, self.pretrained, self.width = backbone, pretrained, width
        self.named = Path(text_cache) if text_cache else None
        self._files: dict[str, Path] = {}  # by key

    @property
    def file_name(self) -> str:
        return f"text_cache_{self.backbone}.safetensors"

    def consider(self, dataset: Path) -> None:
        """Uses the text cache that `prepare` left in `dataset`, if this model's encoder made it."""
        path = dataset / self.file_name
        if not self.named and path.is_file() and _notes(path).get("text_encoder") == lasting_name(self.pretrained):
            self._index(path)

    def embed(self, prompt: str, device: torch.device) -> Tensor:
        """Returns a prompt's embedding for sampling, where it may be one that the text cache lacks."""
        self._index_named()
        if prompt_key(prompt) in self._files:
            return self.places([prompt], device)[prompt].read().to(device)
        with unloading([self._encoder]):
            return self._encoder.stored(prompt, device).float().to(device)

    def places(self, prompts: Iterable[str], device: torch.device, for_sampling: bool = False) -> dict[str, Place]:
        """Returns where each embedding is. Training may not mix a text cache with another encoder's embeddings."""
        keys = {prompt: prompt_key(prompt) for prompt in prompts}
        self._index_named()
        if missing := [prompt for prompt, key in keys.items() if key not in self._files]:
            if self.named and not for_sampling:
                raise UserError(
                    f"model.text_cache={self.named} lacks these prompts: {listing([repr(p) for p in missing], 3)}. "
                    "Set model.text_cache=null to use the pipeline's text encoder."
                )
            encoded = self._encode(missing, device)
        return {p: Place(self._files[key], key) if key in self._files else encoded[p] for p, key in keys.items()}

    def write(self, path: Path, prompts: Iterable[str], device: torch.device) -> None:
        embeddings = {prompt: place.read() for prompt, place in self.places(prompts, device).items()}
        notes = {"backbone": self.backbone, "text_encoder": lasting_name(self.pretrained), "prompts": list(embeddings)}
        _save(path, embeddings)
        write_text(
            path.with_suffix(".json"), json.dumps({**notes, "text_dim": next(iter(embeddings.values())).shape[1]})
        )

    def _index_named(self) -> None:
        if self.named and not self._files:
            self._index(self.named)

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the text cache {path}: {first_line(error)}.") from error
        if (backbone := _notes(path).get("backbone", self.backbone)) != self.backbone:
            raise UserError(f"The text cache {path} is for {backbone}, and model.backbone is {self.backbone}.")
        for shape in shapes.values():
            if len(shape) != 2 or not shape[0] or self.width not in (None, shape[1]):
                raise UserError(f"The text cache {path} holds shape {shape}, but the model takes {self.width} values.")
        self._files.update(dict.fromkeys(shapes, path))

    @cached_property
    def _encoder(self) -> FlowTextEncoder:
        encoder = flow_text_encoder(FAMILIES[self.backbone](self.pretrained), self.width or 1)
        encoder.stored_dtype = torch.bfloat16
        return encoder

    def _encode(self, prompts: Sequence[str], device: torch.device) -> dict[str, Place]:
        encoder = self._encoder
        with unloading([encoder]):
            return {prompt: Place(encoder.cache, encoder.store(prompt, device)) for prompt in prompts}


def _notes(path: Path) -> Mapping[str, Any]:
    notes = read_json(beside) if (beside := path.with_suffix(".json")).exists() else None
    return notes if isinstance(notes, dict) else {}


def _save(path: Path, embeddings: Mapping[str, Tensor]) -> None:
    save_tensors(path, {prompt_key(prompt): tensor.bfloat16() for prompt, tensor in embeddings.items()}, {})
