"""Adapters as diffusers, kohya's scripts and ComfyUI store them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_folder
from lightning_diffusion.files.tensors import save_tensors
from lightning_diffusion.models.adapters.dora import adapted_norm
from lightning_diffusion.models.adapters.lokr import lokr_layers
from lightning_diffusion.models.adapters.lora import ADAPTER, Adapter, adapted_layers

DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"

# Networks with adapters, by their name in a pipeline.
Networks = Mapping[str, nn.Module]
# Maps a part's name and one of its layers to that layer's name in the file.
Naming = Callable[[str, str], str]


@dataclass(frozen=True)
class ExportOptions:
    """The dtype to export weights in (None keeps their own), and extra metadata for the file."""

    dtype: torch.dtype | None = None
    notes: Mapping[str, str] = field(default_factory=dict)

    def cast(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._cast(name, tensor) for name, tensor in tensors.items()}

    def cast_network(self, network: nn.Module) -> None:
        for name, weight in network.named_parameters():
            weight.data = self._cast(name, weight.data)

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        if self.dtype is None or not tensor.is_floating_point() or name.endswith(".alpha"):
            return tensor
        cast = tensor.detach().to(self.dtype)
        if not cast.isfinite().all():
            raise UserError(f"{name} has values that are too large for fp16. Use dtype=bf16.")
        return cast

    def save(self, path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        save_tensors(path, self.cast(tensors), {"format": "pt", **self.notes, **(metadata or {})})


def scaled_pair(layer: Any) -> tuple[Tensor, Tensor]:
    """Returns A, and B times the scale. Alpha then equals the rank, so a loader that ignores it is right too."""
    return layer.lora_A[ADAPTER].weight.detach(), layer.lora_B[ADAPTER].weight.detach() * layer.scaling[ADAPTER]


def diffusers_lora(networks: Networks, naming: Naming) -> tuple[dict[str, Tensor], dict[str, object]]:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, object] = {}
    for part, network in networks.items():
        layers = adapted_layers(network)
        for name, layer in layers.items():
            key = f"{part}.{naming(part, name)}"
            tensors[f"{key}.lora_A.weight"], tensors[f"{key}.lora_B.weight"] = scaled_pair(layer)
            if layer.use_dora[ADAPTER]:
                # diffusers loads a text encoder's adapter through transformers, which has another name for this.
                ending = ".weight" if part.startswith("text_encoder") else ""
                tensors[f"{key}.lora_magnitude_vector{ending}"] = layer.lora_magnitude_vector[ADAPTER].weight
        rank, targets = layer.r[ADAPTER], sorted(name.removeprefix("text_model.") for name in layers)
        settings = {"r": rank, "lora_alpha": rank, "target_modules": targets, "use_dora": layer.use_dora[ADAPTER]}
        metadata.update({f"{part}.{key}": value for key, value in settings.items()})
    return tensors, metadata


def write_diffusers_lora(networks: Networks, naming: Naming, out: Path, options: ExportOptions) -> None:
    tensors, metadata = diffusers_lora(networks, naming)
    path = out if out.suffix == ".safetensors" else out / DIFFUSERS_NAME
    options.save(path, tensors, {"lora_adapter_metadata": json.dumps(metadata)})


def write_plain_lora(networks: Networks, naming: Naming, out: Path, options: ExportOptions) -> None:
    """Writes peft's pairs of matrices under any names, without diffusers' description of them."""
    tensors = {}
    for part, network in networks.items():
        for name, layer in adapted_layers(network).items():
            key = naming(part, name)
            tensors[f"{key}.lora_A.weight"], tensors[f"{key}.lora_B.weight"] = scaled_pair(layer)
    options.save(out, tensors)


def kohya_lora(networks: Networks, naming: Naming) -> dict[str, Tensor]:
    tensors = {}
    for part, network in networks.items():
        for name, layer in adapted_layers(network).items():
            key = naming(part, name)
            tensors[f"{key}.lora_down.weight"] = layer.lora_A[ADAPTER].weight
            tensors[f"{key}.lora_up.weight"] = layer.lora_B[ADAPTER].weight
            tensors[f"{key}.alpha"] = torch.tensor(float(layer.lora_alpha[ADAPTER]))
    return tensors


def write_kohya_lora(networks: Networks, naming: Naming, adapter: Adapter, out: Path, options: ExportOptions) -> None:
    if adapter.dora:
        raise UserError(
            "Programs disagree on DoRA in kohya's layout. Use format=comfyui, or diffusers_lora for diffusers."
        )
    sizes = {"ss_network_dim": str(adapter.rank), "ss_network_alpha": str(adapter.alpha)}
    options.save(out, kohya_lora(networks, naming), {"ss_network_module": "networks.lora", **sizes})


def write_comfyui_dora(networks: Networks, naming: Naming, out: Path, options: ExportOptions) -> None:
    """Writes a DoRA for ComfyUI, with a `dora_scale` that compensates for its different normalisation.

    ComfyUI multiplies W + ΔW by dora_scale/‖W‖, where DoRA has m/‖W + ΔW‖.
    """
    tensors = kohya_lora(networks, naming)
    for part, network in networks.items():
        for name, layer in adapted_layers(network).items():
            weight, magnitude = layer.base_layer.weight, layer.lora_magnitude_vector[ADAPTER].weight.flatten()
            scale = magnitude * weight.flatten(1).float().norm(dim=1).to(magnitude) / adapted_norm(layer, ADAPTER)
            tensors[f"{naming(part, name)}.dora_scale"] = scale.view(-1, *[1] * (weight.ndim - 1))
    options.save(out, tensors)


def write_lokr(networks: Networks, naming: Naming, out: Path, options: ExportOptions) -> None:
    """Writes a LoKr as LyCORIS does, with its scale folded into W₁ and an alpha that equals its rank.

    Programs differ in whether they apply alpha/rank to a whole W₂, and agree when that is 1.
    """
    tensors = {}
    for part, network in networks.items():
        for name, layer in lokr_layers(network).items():
            own = {**dict(layer.named_parameters(recurse=False)), "lokr_w1": layer.lokr_w1 * layer.scale}
            own["alpha"] = torch.tensor(float(layer.rank))
            tensors.update({f"{naming(part, name)}.{role}": tensor for role, tensor in own.items()})
    options.save(out, tensors, {"ss_network_module": "lycoris.kohya", "ss_network_args": '{"algo": "lokr"}'})


def write_peft_adapter(network: Any, out: Path) -> None:
    """Writes the adapter as a folder that `PeftModel.from_pretrained` can load."""
    from peft import get_peft_model_state_dict

    tensors = {f"base_model.model.{name}": tensor for name, tensor in get_peft_model_state_dict(network).items()}
    with atomic_folder(out) as folder:
        save_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
        network.peft_config[ADAPTER].save_pretrained(folder)
