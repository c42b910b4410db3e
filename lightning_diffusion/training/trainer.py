"""From the `trainer.*` keys to a Lightning Trainer that counts in steps over one endless epoch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lightning_diffusion.cluster.placement import Placement
from lightning_diffusion.config.build import Fraction, checked
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.training.checkpoints import AtomicCheckpointIO
from lightning_diffusion.training.hardware import device_type, keep_freed_memory, share_cores
from lightning_diffusion.training.precision import precision_plugin, resolve_precision
from lightning_diffusion.training.strategies import Sharding, StrategyName, build_strategy, cluster_environment

# Lightning's arguments that have no meaning for a stream, or whose job one of our keys does.
_INSTEAD = {
    "val_check_interval": "eval_every",
    "check_val_every_n_epoch": "eval_every",
    "limit_train_batches": "trainer.max_steps",
    "overfit_batches": "a smaller data.root",
    "fast_dev_run": "trainer.max_steps=1",
    "min_epochs": "trainer.min_steps",
    "reload_dataloaders_every_n_epochs": "the stream's own reshuffling",
    "use_distributed_sampler": "the stream's own division between ranks",
    "default_root_dir": "run_dir",
    "callbacks": "callbacks.<name>",
    "plugins": "trainer.precision and trainer.strategy",
}


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """Lightning's arguments that we act on ourselves; `passed_on` holds the rest."""

    accelerator: str = "auto"
    devices: Any = 1
    num_nodes: Any = "auto"
    strategy: StrategyName = "auto"
    precision: int | str = "auto"
    max_steps: Annotated[int, Field(ge=-1)] = -1
    max_epochs: Annotated[int, Field(ge=-1)] | None = None
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: NonNegativeFloat | None = None
    limit_val_batches: NonNegativeInt | Fraction = 1.0
    log_every_n_steps: PositiveInt | None = None
    logger: bool = True
    enable_checkpointing: bool = True
    enable_progress_bar: bool = True
    passed_on: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> "TrainerSettings":
        for key in section.keys() & _INSTEAD.keys():
            if section[key]:
                raise UserError(f"trainer.{key} does not apply here. Use {_INSTEAD[key]}.")
        ours = {key: value for key, value in section.items() if key in cls.__dataclass_fields__}
        rest = {key: value for key, value in section.items() if key not in ours and key not in _INSTEAD}
        return cls(**checked(cls, ours, "trainer."), passed_on=checked(Trainer, rest, "trainer."))

    def step_limit(self, steps_for: Callable[[int], int]) -> int:
        """With `max_epochs` turned into steps, or −1. As in Lightning, the earlier of the two limits ends the run."""
        if self.max_epochs is None or self.max_epochs < 0:
            return self.max_steps
        steps = steps_for(self.max_epochs)
        return steps if self.max_steps < 0 else min(steps, self.max_steps)


def build_trainer(
    settings: TrainerSettings, callbacks: list[Callback], root: Path, sharding: Sharding, loss_scale: float
) -> Trainer:
    placement = Placement.of(vars(settings))
    device = device_type(settings.accelerator, placement)
    precision = precision_plugin(resolve_precision(settings.precision, device), device, loss_scale)
    share_cores(placement)
    if device == "cpu":
        keep_freed_memory()
    try:
        return Trainer(
            **{"enable_model_summary": False, "enable_autolog_hparams": False, **settings.passed_on},
            accelerator=device,
            devices=list(placement.gpus) if placement.gpus else placement.devices,
            num_nodes=placement.nodes,
            strategy=build_strategy(settings.strategy, sharding, placement, device),
            max_steps=settings.max_steps,
            max_epochs=-1,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            gradient_clip_val=settings.gradient_clip_val,
            callbacks=callbacks,
            plugins=[AtomicCheckpointIO(), precision, cluster_environment(placement)],
            default_root_dir=root,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
            check_val_every_n_epoch=None,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The trainer.* settings are not valid: {first_line(error)}") from error
