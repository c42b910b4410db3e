"""`train`: check everything, then start or resume the run."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_diffusion.callbacks.checkpointer import Checkpointer
from lightning_diffusion.callbacks.ema import EMA, find_ema
from lightning_diffusion.callbacks.monitor import Monitor
from lightning_diffusion.callbacks.posthoc_ema import PostHocEMA
from lightning_diffusion.callbacks.preemption import Preemption
from lightning_diffusion.callbacks.progress_bar import ProgressBar
from lightning_diffusion.callbacks.reporter import Reporter
from lightning_diffusion.callbacks.stall_watch import StallWatch
from lightning_diffusion.callbacks.substitution_log import SubstitutionLog
from lightning_diffusion.checkpoint.format import read_checkpoint
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.assembly import (
    RunSettings,
    build_data,
    build_module,
    complete_from,
    configured_callbacks,
    new_run_config,
    read_settings,
)
from lightning_diffusion.commands.defaults import fit_batch_to_data, refuse_unused_keys
from lightning_diffusion.commands.inheritance import initial_settings, resume_settings
from lightning_diffusion.commands.resuming import agreed_checkpoint, borrow_split, complete_as_begun, stored_run
from lightning_diffusion.config.build import checked
from lightning_diffusion.config.compose import Config, flatten, missing_key
from lightning_diffusion.distributed.signals import TIME_LIMIT_SIGNALS, handling
from lightning_diffusion.distributed.watchdog import Watchdog
from lightning_diffusion.errors import UserError, first_line, suggestion
from lightning_diffusion.files.atomic import locked
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import allow_tf32, without_full_collections
from lightning_diffusion.training.acceleration import chosen_compiler
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.lightning_internals import callbacks_of, set_max_steps
from lightning_diffusion.training.module import DiffusionModule, ForeignWeights
from lightning_diffusion.training.precision import precision_plugin, resumed_precision, training_precision
from lightning_diffusion.training.resume import run_identity, vet_checkpoint
from lightning_diffusion.training.stored_models import initialize_from
from lightning_diffusion.training.strategies import FSDPSettings
from lightning_diffusion.training.trainer import TrainerSettings, build_loggers, build_trainer

log = logging.getLogger(__name__)


def run(config: Config) -> dict[str, Any] | None:
    """On rank 0, the final `metrics`, and the name (`monitor`) and `value` of the one that sweepers optimise."""
    origin = new_run_config(config)
    folder = RunFolder(read_settings(config, origin).run_dir)
    folder.refuse_part_of_a_run()
    if not config["trainer"].get("fast_dev_run") and (stored := stored_run(folder)):
        resume_settings(config, origin, stored[1], stored[0])
        del stored  # It maps a file that the run will want to replace.
    settings = read_settings(config, origin)
    for key in config["required"]:
        if flatten(config).get(key) is None:
            raise missing_key(key)
    trainer_settings = TrainerSettings.parse(config["trainer"])
    if not trainer_settings.fast_dev_run:
        return _train(config, settings, trainer_settings)
    log.info("trainer.fast_dev_run uses a temporary folder, and leaves %s as it is.", settings.run_dir)
    with TemporaryDirectory() as scratch:
        return _train(config, replace(settings, run_dir=Path(scratch), keep_best=0), trainer_settings)


def _train(config: Config, settings: RunSettings, trainer_settings: TrainerSettings) -> dict[str, Any] | None:
    folder = RunFolder(settings.run_dir)
    preemption, watch = Preemption(settings.requeue), StallWatch(folder, settings.stall_timeout or 0, settings.requeue)
    callbacks = [watch, *_callbacks(config, settings, trainer_settings, folder), preemption]
    sharding = FSDPSettings(**checked(FSDPSettings, config["fsdp"], "fsdp."))
    trainer = build_trainer(trainer_settings, callbacks, folder.path, sharding, settings.fp16_loss_scale)
    allow_tf32(settings.tf32)

    with ExitStack() as stack:
        # A time-limit warning during a slow start must still end in a requeue.
        stack.enter_context(handling(TIME_LIMIT_SIGNALS, preemption.note))
        # A live run is refused at once, but a new folder is made only when the checks have passed.
        lock_now = trainer.is_global_zero and ((folder.path / ".lock").exists() or folder.checkpoints.is_dir())
        if lock_now:
            stack.enter_context(locked(folder.path, "run_dir"))
        _init_process_group(trainer, watch.watchdog)
        stack.enter_context(watch.watchdog)
        checkpoint = agreed_checkpoint(folder)
        foreign = None if checkpoint else initial_settings(config, settings)
        data = _open_data(config, settings, folder, checkpoint, foreign is None)
        if checkpoint is None:
            fit_batch_to_data(config, settings.origin, data, trainer.world_size * trainer.accumulate_grad_batches)
        data.endless, data.validation_limit = True, trainer_settings.limit_val_batches
        module = build_module(config, replace(settings, compile=chosen_compiler(settings.compile, trainer)), data)
        global_batch = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        set_max_steps(trainer, trainer_settings.step_limit(lambda n: data.steps_for(n, global_batch)))
        module.run.identity = run_identity(module, data, global_batch)
        module.run.contents = {name: find() for name, find in module.pretrained_parts().items()}
        step = _starting_point(checkpoint, foreign, settings, trainer, module)
        if trainer_settings.precision == "auto":
            _choose_precision(checkpoint, settings, trainer, module)

        for checkpointer in callbacks_of(trainer, Checkpointer):
            checkpointer.require_space(trainer, module, step)
        if trainer.is_global_zero:
            if not lock_now:
                stack.enter_context(locked(folder.path, "run_dir"))
                if folder.resume_point() != checkpoint:
                    raise UserError(f"Another process has just written to {folder.path}. Run the command again.")
            run_id = folder.begin(config, resuming=checkpoint is not None)
            if data.root is not None:
                folder.manifest.update(module.run.identity["data.root"], data.history.manifest)
                folder.list_held_out(data.held_out_names())
            if checkpoint and read_checkpoint(checkpoint)["validation"] not in (None, data.validation_fingerprint()):
                folder.set_aside_best(step)
            trainer.loggers = build_loggers(config, run_id, step) if trainer_settings.logger else []
        trainer.loggers = trainer.loggers or [DummyLogger()]  # Some callbacks refuse to run without one.
        _announce(settings, trainer, module, global_batch, len(data.splits[0].indices))
        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise UserError(first_line(error)) from error
    if trainer.should_stop and module.progress.step != trainer.max_steps and config["trainer"].get("max_time"):
        log.info("trainer.max_time counts every launch of a run. Raise it to train on.")
    log.info("Finished at step %s. The run is in %s", f"{module.progress.step:,}", folder.path)
    return _result(folder.metrics.latest(), settings.monitor) if trainer.is_global_zero else None


def _init_process_group(trainer: Trainer, watchdog: Watchdog) -> None:
    """Before Lightning would, so that the ranks can divide the checking of the data."""
    if trainer.world_size > 1:
        trainer.strategy.setup_environment()
        ranks.wait_without_limit()
        watchdog.connect(ranks.own_store(), ranks.rank(), ranks.world_size())


def _open_data(
    config: Config, settings: RunSettings, folder: RunFolder, checkpoint: Path | None, starts_from_ours: bool
) -> DiffusionData:
    data, saved = build_data(config, settings), checkpoint and read_checkpoint(checkpoint)
    with ranks.in_step(), without_full_collections():
        if saved:
            complete_as_begun(data, config, saved, folder, settings)
        else:
            if settings.init_from and starts_from_ours:
                borrow_split(data, config, settings.init_from)
            complete_from(data, config)
        log.info(data.summary())
    return data


def _result(metrics: dict[str, Any], monitor: str | None) -> dict[str, Any]:
    if monitor is not None and monitor not in metrics:
        raise UserError(f"The run is complete, but monitor={monitor} was never logged. {suggestion(monitor, metrics)}")
    monitor = monitor or ("val/loss" if "val/loss" in metrics else "train/loss")
    return {"monitor": monitor, "value": metrics.get(monitor), "metrics": metrics}


def _callbacks(config: Config, settings: RunSettings, trainer: TrainerSettings, folder: RunFolder) -> list[Callback]:
    """In the order that a step needs: average, save, report. Stopping comes after all of them."""
    configured = configured_callbacks(config)
    if settings.keep_best and not trainer.enable_checkpointing:
        raise UserError("keep_best needs trainer.enable_checkpointing=true.")
    saves = trainer.enable_checkpointing and not trainer.fast_dev_run
    log_every = 1 if trainer.fast_dev_run else trainer.log_every_n_steps or settings.log_every
    reporter = Reporter(folder, log_every, settings.eval_every)
    saving = settings.save_every, settings.keep_checkpoints, settings.sharded_checkpoints, settings.save_in_background
    return [
        SubstitutionLog(folder.substitutions),
        *(callback for callback in configured if isinstance(callback, EMA | PostHocEMA)),
        *([Checkpointer(folder, *saving, int(settings.keep_best))] if saves else []),
        reporter,
        Monitor(reporter, settings.monitor, settings.monitor_mode, int(settings.keep_best)),
        *(callback for callback in configured if not isinstance(callback, EMA | PostHocEMA)),
        *([ProgressBar()] if trainer.enable_progress_bar else []),
    ]


def _starting_point(
    checkpoint: Path | None,
    foreign: ForeignWeights | None,
    settings: RunSettings,
    trainer: Trainer,
    module: DiffusionModule,
) -> int:
    """Check the checkpoint to resume, or else load `init_from`. Returns the step that the run starts after."""
    if checkpoint is None:
        if settings.init_optimizer and settings.init_from is None:
            raise UserError("init_optimizer=true needs init_from.")
        refuse_unused_keys(module, settings.origin)
        if foreign:
            foreign.load_into(module)
        elif settings.init_from is not None:
            average = initialize_from(module, settings.init_from, settings.init_optimizer)
            if ema := find_ema(trainer):
                ema.initial = average
        if settings.init_from is not None:
            log.info("Starting from the weights of %s.", settings.init_from)
        return 0
    step = vet_checkpoint(checkpoint, module, settings.keep_checkpoints, settings.allow_changes)
    done = " That reaches trainer.max_steps; raise it to train on." if 0 <= trainer.max_steps <= step else ""
    log.info("Resuming from %s at step %s.%s", checkpoint, f"{step:,}", done)
    return step


def _choose_precision(
    checkpoint: Path | None, settings: RunSettings, trainer: Trainer, module: DiffusionModule
) -> None:
    device = trainer.strategy.root_device.type
    kept = resumed_precision(device, read_checkpoint(checkpoint).get("precision")) if checkpoint else None
    name = kept or training_precision(device, module.blocks(), trainer.num_nodes)
    if name != trainer.precision:
        trainer.strategy.precision_plugin = precision_plugin(name, device, settings.fp16_loss_scale)


def _announce(
    settings: RunSettings, trainer: Trainer, module: DiffusionModule, global_batch: int, examples: int
) -> None:
    parameters = sum(parameter.numel() for parameter in module.trainable().values())
    log.info(
        "Training %s parameters on %s × %s in %s, %s examples a step, in %s",
        *(f"{parameters:,}", trainer.world_size, trainer.strategy.root_device.type, trainer.precision),
        *(f"{global_batch:,}", settings.run_dir),
    )
    if module.run.data.root is not None and (advice := module.toy_advice()):
        log.info("This is a toy-sized model, which shows that training works and will not learn much more. %s", advice)
    if examples < global_batch:
        log.warning(
            "A step takes more examples than the %s that there are, so it repeats them, each time with new noise. "
            "Lower data.batch_size or add data if that is not what you want.",
            f"{examples:,}",
        )
    if settings.published_batch_size not in (None, global_batch):
        log.warning(
            "The published run took %s examples a step. To match it, change trainer.devices, trainer.num_nodes, "
            "data.batch_size or trainer.accumulate_grad_batches.",
            f"{settings.published_batch_size:,}",
        )
