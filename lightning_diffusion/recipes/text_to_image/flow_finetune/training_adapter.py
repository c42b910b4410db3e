"""A frozen LoRA that acts only while training, so that a distilled base keeps its distillation.

The loss sees W + ΔW_A + ΔW, and samples and exports W + ΔW. It is kept apart from the base, so turning it off is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import ADAPTER
from lightning_diffusion.models.adapters.reading import lora_path
from lightning_diffusion.models.contents import file_hash
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.hub import hub_failure
from lightning_diffusion.models.weight_source import Architectures, weight_source
from lightning_diffusion.recipes.text_to_image.flow_finetune.files import read_flow_lora

KEY = "model.training_adapter"
WITHOUT = "none"  # the value with which a user trains a distilled base all the same

_ASSUMED_RANK = 64  # for `plan`, which downloads nothing


def refuse_plain_distilled(family: FlowTransformer, training_adapter: str | None) -> None:
    is_distilled, reason = family.distillation
    if training_adapter or not is_distilled:
        return
    remedies = [f"Train on the base that is not distilled, such as {family.published}."]
    if family.published_training_adapter:
        remedies.insert(0, f"Add {KEY}={family.published_training_adapter}")
    remedies += [
        "If it is not distilled, add model.distilled=false.",
        f"To train it all the same, add {KEY}={WITHOUT}.",
    ]
    raise UserError(
        f"{family.name} is distilled, since {reason}. Plain training wears that away, and its few-step samples turn "
        "blurry. Do one of these:" + "".join(f"\n  {remedy}" for remedy in remedies)
    )


class TrainingAdapter:
    """The LoRA `name`: a file, or a Hub id with a file's name after it. Nothing reads it unless the model trains."""

    def __init__(self, name: str, family: FlowTransformer) -> None:
        self.name, self.family = name, family
        self.is_on, self._is_attached = True, False

    @cached_property
    def path(self) -> Path:
        from huggingface_hub import hf_hub_download

        path, parts = lora_path(Path(self.name)), self.name.split("/", 2)
        if path.is_file():
            return path
        if len(parts) < 3 or path.is_absolute() or Path(parts[0]).exists():
            raise UserError(f"{KEY}={self.name} is no file. On the Hub, give <owner>/<repository>/<file>.")
        try:
            return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
        except Exception as error:  # The Hub and its HTTP client share no exception type.
            remedy = f"Set {KEY} to a copy of that file, or to {WITHOUT}."
            raise UserError(hub_failure(self.name, error, remedy)) from error

    def _matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each layer's A, and its B with the scale."""
        lora = read_flow_lora(self.path, self.family)
        if lora.adapter.kind != "lora":
            raise UserError(f"{KEY}={self.name} must be a plain LoRA, and not a DoRA or a LoKr.")
        weights, scale = lora.weights["transformer"], lora.adapter.alpha / lora.adapter.rank
        down, up = (f".lora_{half}.{ADAPTER}.weight" for half in "AB")
        layers = (name.removesuffix(down) for name in weights if name.endswith(down))
        return {layer: (weights[layer + down], weights[layer + up] * scale) for layer in layers}

    def _assumed_matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        network = self.family.network()
        shapes = {name: network.get_submodule(name).weight.shape for name in self.family.usual_targets(network)}
        return {
            name: (torch.zeros(_ASSUMED_RANK, inputs), torch.zeros(outputs, _ASSUMED_RANK))
            for name, (outputs, inputs) in shapes.items()
        }

    def checked_hash(self) -> str:
        """Returns the file's hash, and refuses a file that does not fit the base."""

        def of_file() -> str:
            self._matrices()
            return file_hash(self.path)

        return weight_source().content_hash(self.name, of_file)

    def attach(self, network: nn.Module, dtype: torch.dtype) -> None:
        if self._is_attached:
            return
        is_planned = isinstance(weight_source(), Architectures)
        for name, (down, up) in (self._assumed_matrices() if is_planned else self._matrices()).items():
            layer = network.get_submodule(name)
            # As buffers that are not persistent, they follow the layer's device and stay out of every file.
            layer.register_buffer("training_down", down.to(dtype), persistent=False)
            layer.register_buffer("training_up", up.to(dtype), persistent=False)
            layer.register_forward_hook(self._add_update)
        self._is_attached = True

    def _add_update(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.is_on:
            return output
        narrow = functional.linear(inputs[0].to(layer.training_down.dtype), layer.training_down)
        return output + functional.linear(narrow, layer.training_up).to(output.dtype)

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True
