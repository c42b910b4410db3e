"""Number formats. In all of them a batch arrives in fp32, and buffers, schedules and losses stay so."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn

from lightning_diffusion.errors import UserError, missing_extra, suggestion
from lightning_diffusion.runtime import hardware
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)

_SPELLINGS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true", "fp16": "16-mixed"}
_PRECISIONS = ("auto", "32-true", "bf16-mixed", "bf16-true", "16-mixed", "fp8")
# On a CPU, bf16 repays its casts from this many weights, in matrices with at least this many rows and columns.
_MANY_WEIGHTS, _WIDE = 8_000_000, 256


def resolve_precision(precision: Any, device: str, has_bf16: bool | None = None) -> str:
    """Returns a precision's full name. `auto` is bf16 on GPUs that have it, scaled fp16 on older ones, else fp32."""
    name = _SPELLINGS.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        raise UserError(f"trainer.precision={precision} is not supported. {suggestion(name, _PRECISIONS)}")
    if name != "auto":
        return name
    if device != "cuda":
        return "32-true"
    if has_bf16 is None:
        has_bf16 = hardware.has_bf16(device)
    return "bf16-mixed" if has_bf16 else "16-mixed"


def training_precision(device: str, blocks: Iterable[nn.Module], nodes: int = 1) -> str:
    """Returns the precision that `auto` means for a new run.

    It is a rule, not a benchmark, so runs are reproducible.
    """
    # Nodes may differ in their processors, and their ranks must agree.
    if device == "cpu" and nodes == 1 and hardware.has_bf16(device):
        matrices = (weight for block in blocks for weight in block.parameters() if weight.ndim > 1)
        if sum(weight.numel() for weight in matrices if min(weight.shape[:2]) >= _WIDE) >= _MANY_WEIGHTS:
            return "bf16-mixed"
    return resolve_precision("auto", device)


def resumed_precision(device: str, stored: Mapping[str, str] | None) -> str | None:
    """Returns what `auto` means on resuming: the checkpoint's precision, or None if that does not suit this device."""
    if stored is None:
        return resolve_precision("auto", device)
    name = stored["name"]
    emulated = name not in ("32-true", "16-mixed") and not hardware.has_bf16(device)
    if stored["device"] != device or (emulated and device == "cuda"):
        log.info("The run was in %s on other hardware, so its precision is chosen again.", name)
        return None
    if emulated:
        log.warning("The run keeps its %s, which is slow on this processor. trainer.precision=32 changes that.", name)
    return name


def precision_plugin(precision: str, device: str, loss_scale: float = 2.0**16) -> Precision:
    if precision == "16-mixed":  # Left to itself, Lightning would use bf16 on a CPU.
        return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=loss_scale))
    if precision == "bf16-mixed":
        return MixedPrecision("bf16-mixed", device)
    if precision == "bf16-true":
        return BF16Weights(device)
    return FP8(device) if precision == "fp8" else Precision()


def round_matrices(module: nn.Module, dtype: torch.dtype) -> None:
    """Casts to `dtype`, once, the weights that autocast would cast at every use. The results stay the same."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            for parameter in layer.parameters():
                if parameter.dtype == torch.float32:
                    parameter.data = parameter.data.to(dtype)


def refuse_packed_base(module: DiffusionModule) -> None:
    if module.frozen_base and module.frozen_base.is_packed:
        raise UserError("trainer.precision=fp8 cannot go with model.quantize or model.swap_blocks. Use bf16-mixed.")


class BF16Weights(MixedPrecision):
    """A `bf16-true` plugin that casts only the parameters. Lightning's also rounds buffers, batches and new tensors."""

    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)
        self.precision = cast(Any, "bf16-true")

    def autocast_context_manager(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, cache_enabled=False)

    def convert_module(self, module: nn.Module) -> nn.Module:
        for parameter in module.parameters():
            parameter.data = parameter.data.bfloat16()
        return module


class FP8(BF16Weights):
    """bf16 autocast, with the blocks' large matrix products in float8 through torchao. The weights stay in fp32."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.precision = cast(Any, "fp8")
        try:
            from torchao.float8 import Float8LinearConfig
        except ImportError as error:
            raise missing_extra("trainer.precision=fp8", "fp8") from error
        emulate = device != "cuda" or torch.cuda.get_device_capability() < (8, 9)
        if emulate:
            log.warning(
                "This hardware has no fp8, so it is emulated: the rounding is real, but it is slower than bf16."
            )
        self.config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)

    def convert_module(self, module: nn.Module) -> nn.Module:
        from torchao.float8 import convert_to_float8_training
        from torchao.float8.float8_linear import Float8Linear

        recipe = cast(DiffusionModule, module)
        refuse_packed_base(recipe)

        def suits(layer: nn.Module, name: str) -> bool:
            fits = isinstance(layer, nn.Linear) and layer.in_features % 16 == layer.out_features % 16 == 0
            return fits and not any(part in name for part in recipe.fp8_excluded)

        for block in recipe.blocks():
            convert_to_float8_training(block, module_filter_fn=suits, config=self.config)
        if not any(isinstance(layer, Float8Linear) for layer in module.modules()):
            raise UserError(
                "trainer.precision=fp8 needs layers whose widths are multiples of 16, and this model has none."
            )
        return module
