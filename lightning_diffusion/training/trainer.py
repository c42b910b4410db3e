"""From configuration to a Lightning Trainer that counts in steps over one endless epoch, and to its loggers."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lightning_diffusion.checkpoint.format import AtomicCheckpointIO
from lightning_diffusion.checkpoint.nested import map_leaves
from lightning_diffusion.config.build import Fraction, build, checked
from lightning_diffusion.config.compose import Config
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.runtime.hardware import device_type, keep_freed_memory, share_cores
from lightning_diffusion.training.lightning_internals import validate_only_on_request
from lightning_diffusion.training.precision import precision_plugin, resolve_precision
from lightning_diffusion.training.strategies import FSDPSettings, StrategyName, build_strategy, cluster_environment

log = logging.getLogger(__name__)

# Lightning's arguments that have no meaning for a stream, or whose job one of our keys does.
_INSTEAD = {
    "val_check_interval": "eval_every",
    "check_val_every_n_epoch": "eval_every",
    "limit_train_batches": "trainer.max_steps",
    "overfit_batches": "a smaller data.root",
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
    fast_dev_run: bool | NonNegativeInt = False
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
        settings = cls(**checked(cls, ours, "trainer."), passed_on=checked(Trainer, rest, "trainer."))
        if steps := int(settings.fast_dev_run):
            return replace(settings, max_steps=steps, max_epochs=None, limit_val_batches=steps, logger=False)
        return settings

    def step_limit(self, steps_for: Callable[[int], int]) -> int:
        """With `max_epochs` turned into steps, or −1. As in Lightning, the earlier of the two limits ends the run."""
        if self.max_epochs is None or self.max_epochs < 0:
            return self.max_steps
        steps = steps_for(self.max_epochs)
        if 0 <= self.max_steps < steps:
            log.warning(
                "trainer.max_steps=%s ends the run before trainer.max_epochs=%s (%s steps). "
                "trainer.max_steps=-1 leaves it to the epochs.",
                *(self.max_steps, self.max_epochs, f"{steps:,}"),
            )
        return steps if self.max_steps < 0 else min(steps, self.max_steps)


def build_trainer(
    settings: TrainerSettings,
    callbacks: list[Callback],
    root: Path,
    sharding: FSDPSettings,
    loss_scale: float,
) -> Trainer:
    placement = Placement.of(vars(settings))
    device = device_type(settings.accelerator, placement)
    precision = precision_plugin(resolve_precision(settings.precision, device), device, loss_scale)
    share_cores(placement)
    if device == "cpu":
        keep_freed_memory()
    quiet: dict[str, Any] = {"enable_model_summary": False, "enable_autolog_hparams": False, "num_sanity_val_steps": 0}
    savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
    for saver in savers:
        saver.dirpath = saver.dirpath or str(root.resolve() / "model_checkpoints")  # apart from those that resume
    try:
        trainer: Any = Trainer(
            **{**quiet, **settings.passed_on},
            accelerator=device,
            devices=list(placement.gpus) if placement.gpus else placement.devices,
            num_nodes=placement.nodes,
            strategy=build_strategy(settings.strategy, sharding, placement, device),
            max_steps=settings.max_steps,
            max_epochs=-1,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            gradient_clip_val=settings.gradient_clip_val,
            callbacks=callbacks,
            plugins=[AtomicCheckpointIO(settings.strategy == "fsdp"), precision, cluster_environment(placement)],
            default_root_dir=root,
            logger=False,
            enable_checkpointing=settings.enable_checkpointing and bool(savers),
            enable_progress_bar=False,
            use_distributed_sampler=False,
            check_val_every_n_epoch=None,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The trainer.* settings are not valid: {first_line(error)}") from error
    trainer.fast_dev_run = settings.fast_dev_run  # For callbacks. As an argument, it would bring epochs back.
    validate_only_on_request(trainer)
    return trainer


def build_loggers(config: Config, run_id: str, step: int) -> list[Logger]:
    """For a run that continues after `step`."""
    loggers = []
    for name, section in (config.get("logger") or {}).items():
        if not section:
            continue
        extra: dict[str, Any] = {}
        if section.get("id", "") is None:  # With a steady id, a hosted logger continues its run after a resume.
            section = {**section, "id": run_id}
        if section["_target_"].endswith(TensorBoardLogger.__name__):
            extra["purge_step"] = step + 1  # Hides what a killed run logged after its last checkpoint.
        try:
            logger = build(section, Logger, f"logger.{name}", **extra)
        except ModuleNotFoundError as error:
            raise (
                missing_extra("logger=wandb", name) if name == "wandb" else UserError(f"logger.{name}: {error}")
            ) from error
        logger.log_hyperparams(_for_logging(config))
        loggers.append(logger)
    return loggers


def _for_logging(config: Config) -> Config:
    """Lightning's loggers pass hyperparameters through OmegaConf, which would read `${...}` in a caption as syntax."""
    return map_leaves(lambda value, _: value.replace("${", "$ {") if isinstance(value, str) else value, config)
