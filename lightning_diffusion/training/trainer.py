"""Building the Lightning Trainer, which counts steps over one endless epoch, and its loggers from configuration."""

import logging
from collections.abc import Callable
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_diffusion.checkpoint.format import AtomicCheckpointIO
from lightning_diffusion.checkpoint.nested import map_leaves
from lightning_diffusion.config.build import build, checked
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.schema import TrainConfig, TrainerSettings
from lightning_diffusion.config.sections import Section
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.runtime.hardware import device_type, keep_freed_memory, share_cores
from lightning_diffusion.training.lightning_internals import validate_only_on_request
from lightning_diffusion.training.precision import precision_plugin, resolve_precision
from lightning_diffusion.training.strategies import build_strategy, cluster_environment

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


def lightning_arguments(settings: TrainerSettings) -> dict[str, Any]:
    """Checks the `trainer.*` keys that go to Lightning as they are, and returns them."""
    further = settings.model_extra or {}
    for key in further.keys() & _INSTEAD.keys():
        if further[key]:
            raise UserError(f"trainer.{key} does not apply here. Use {_INSTEAD[key]}.")
    return checked(Trainer, {key: value for key, value in further.items() if key not in _INSTEAD}, "trainer.")


def for_dev_run(settings: TrainerSettings) -> TrainerSettings:
    """Returns the settings under `trainer.fast_dev_run`, which limits the steps and turns the loggers off."""
    steps = int(settings.fast_dev_run)
    limits = {"max_steps": steps, "max_epochs": None, "limit_val_batches": steps, "logger": False}
    return settings.model_copy(update=limits)


def step_limit(settings: TrainerSettings, steps_for: Callable[[int], int]) -> int:
    """Returns the run's length in steps, or −1. As in Lightning, the earlier of the two limits ends the run."""
    if settings.max_epochs is None or settings.max_epochs < 0:
        return settings.max_steps
    steps = steps_for(settings.max_epochs)
    if 0 <= settings.max_steps < steps:
        log.warning(
            "trainer.max_steps=%s ends the run before trainer.max_epochs=%s (%s steps). "
            "trainer.max_steps=-1 leaves it to the epochs.",
            *(settings.max_steps, settings.max_epochs, f"{steps:,}"),
        )
    return steps if settings.max_steps < 0 else min(steps, settings.max_steps)


def build_trainer(config: TrainConfig, callbacks: list[Callback]) -> Trainer:
    settings, root, sharding, loss_scale = config.trainer, config.run_dir, config.fsdp, config.fp16_loss_scale
    placement = Placement.of(dict(settings))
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
            **{**quiet, **lightning_arguments(settings)},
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


def build_loggers(config: TrainConfig, run_id: str, step: int) -> list[Logger]:
    """Builds the configured loggers for a run that continues after `step`."""
    loggers = []
    for name, section in (config.logger or {}).items():
        if not section:
            continue
        extra: dict[str, Any] = {}
        if section.get("id", "") is None:  # With a steady id, a hosted logger continues its run after a resume.
            section = Section({**section, "id": run_id})
        if str(section.class_path).endswith(TensorBoardLogger.__name__):
            extra["purge_step"] = step + 1  # Hides what a killed run logged after its last checkpoint.
        try:
            logger = build(section, Logger, f"logger.{name}", **extra)
        except ModuleNotFoundError as error:
            raise (
                missing_extra("logger=wandb", name) if name == "wandb" else UserError(f"logger.{name}: {error}")
            ) from error
        logger.log_hyperparams(_for_logging(config.plain()))
        loggers.append(logger)
    return loggers


def _for_logging(config: Config) -> Config:
    """Breaks up `${` in strings, which OmegaConf in Lightning's loggers would read as an interpolation."""
    return map_leaves(lambda value, _: value.replace("${", "$ {") if isinstance(value, str) else value, config)
