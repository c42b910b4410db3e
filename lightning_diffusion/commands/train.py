"""`train`: check everything, then start or resume the run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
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
from lightning_diffusion.checkpoint.folder import numbered_checkpoints
from lightning_diffusion.checkpoint.format import read_checkpoint
from lightning_diffusion.checkpoint.launches import record_launch
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.building import (
    build_data,
    build_module,
    completed_by,
    configured_callbacks,
    with_batch_for,
)
from lightning_diffusion.commands.comparison_scores import can_be_scored
from lightning_diffusion.commands.inheritance import initialized, resumed
from lightning_diffusion.commands.resolve import resolve
from lightning_diffusion.commands.resuming import agreed_checkpoint, borrow_split, completed_as_begun, stored_run
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.compose import Composed, flatten, missing_key
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.record import as_record
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.signatures import defaults_of
from lightning_diffusion.config.trust import modules_named_in
from lightning_diffusion.distributed.signals import TIME_LIMIT_SIGNALS, handling
from lightning_diffusion.distributed.watchdog import Watchdog
from lightning_diffusion.errors import UserError, first_line, suggestion
from lightning_diffusion.files.atomic import locked
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import allow_tf32, without_full_collections
from lightning_diffusion.sampling.images import ImageGenerator
from lightning_diffusion.training.acceleration import chosen_compiler
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.importing import ForeignWeights
from lightning_diffusion.training.lightning_internals import callbacks_of, set_max_steps
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.precision import precision_plugin, resumed_precision, training_precision
from lightning_diffusion.training.resume import run_identity, vet_checkpoint
from lightning_diffusion.training.stored_models import initialize_from
from lightning_diffusion.training.trainer import build_loggers, build_trainer, for_dev_run, step_limit
from lightning_diffusion.training.weights import trainable_parameters

log = logging.getLogger(__name__)


def run(composed: Composed) -> dict[str, Any] | None:
    """Trains. On rank 0, returns the final `metrics`, and the `monitor` and its `value` for sweepers to optimise."""
    config, origin = resolve(composed), composed.origin
    folder = RunFolder(config.run_dir)
    folder.refuse_part_of_a_run()
    if not config.trainer.fast_dev_run and (stored := stored_run(folder)):
        config = resumed(config, origin, stored[1], stored[0])
        del stored  # It memory-maps a file that the run will want to replace.
    for key in config.required:
        if flatten(config.plain()).get(key) is None:
            raise missing_key(key)
    if not config.trainer.fast_dev_run:
        return _train(config, origin, composed.words)
    log.info("trainer.fast_dev_run uses a temporary folder, and leaves %s as it is.", config.run_dir)
    with TemporaryDirectory() as scratch:
        changes = {"run_dir": Path(scratch), "keep_best": 0, "trainer": for_dev_run(config.trainer)}
        return _train(config.model_copy(update=changes), origin, composed.words)


def _train(config: TrainConfig, origin: Origin, words: Sequence[str]) -> dict[str, Any] | None:
    folder = RunFolder(config.run_dir)
    preemption, watch = Preemption(config.requeue), StallWatch(folder, config.stall_timeout or 0, config.requeue)
    trainer = build_trainer(config, [watch, *_callbacks(config, folder), preemption])
    allow_tf32(config.tf32)

    with ExitStack() as stack:
        # A time-limit warning during a slow start must still end in a requeue.
        stack.enter_context(handling(TIME_LIMIT_SIGNALS, preemption.note))
        # A live run is refused at once, but a new folder is made only when the checks have passed.
        lock_now = trainer.is_global_zero and ((folder.path / ".lock").exists() or folder.checkpoints.is_dir())
        if lock_now:
            stack.enter_context(locked(folder.path, "run_dir"))
        _init_process_group(trainer, watch.watchdog)
        stack.enter_context(watch.watchdog)
        checkpoint, foreign = agreed_checkpoint(folder), None
        start = config
        if checkpoint is None:
            config, foreign = initialized(config, origin)

        # 1. Open the dataset.
        data, config = _open_data(config, origin, folder, checkpoint, foreign is None)
        batches_per_step = trainer.world_size * trainer.accumulate_grad_batches
        if checkpoint is None:
            config = with_batch_for(data, config, origin, batches_per_step)
        data.endless, data.validation_limit = True, config.trainer.limit_val_batches
        global_batch = data.batch_size * batches_per_step
        _count_epochs_in_steps(config, trainer, lambda epochs: data.steps_for(epochs, global_batch))

        # 2. Build the model, check it against the checkpoint or load `init_from`, and set up the run's folder.
        module = build_module(config, origin, data, chosen_compiler(config.compile, trainer))
        if module.frozen_base:
            module.frozen_base.require_libraries()
        module.run.identity = run_identity(module, data, global_batch)
        module.run.contents = {name: find() for name, find in module.pretrained_parts().items()}
        step = _starting_point(start, checkpoint, foreign, trainer, module)
        if config.trainer.precision == "auto":
            _choose_precision(checkpoint, trainer, module)
        for checkpointer in callbacks_of(trainer, Checkpointer):
            checkpointer.require_space(trainer, module, step)

        if trainer.is_global_zero:
            if not lock_now:
                stack.enter_context(locked(folder.path, "run_dir"))
                if folder.resume_point() != checkpoint:
                    raise UserError(f"Another process has just written to {folder.path}. Run the command again.")
            _begin(folder, start, checkpoint, step, trainer, module)
            record_launch(folder.launches, words, modules_named_in(config.plain()), step, trainer.world_size)
        trainer.loggers = trainer.loggers or [DummyLogger()]  # Some callbacks refuse to run without one.

        _announce(trainer, module, global_batch)

        # 3. Precompute the latents and text embeddings.
        trainer.accelerator.setup_device(trainer.strategy.root_device)  # Or CUDA would also take the first GPU.
        data.precompute(module, trainer.strategy.root_device, trainer.precision_plugin)
        data.is_precomputed = True

        # 4. Fit.
        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise UserError(first_line(error)) from error
    if trainer.should_stop and module.progress.step != trainer.max_steps and getattr(config.trainer, "max_time", None):
        log.info("trainer.max_time counts every launch of a run. Raise it to train on.")
    log.info("Finished at step %s. The run is in %s", f"{module.progress.step:,}", folder.path)
    if (
        isinstance(module, ImageGenerator)
        and can_be_scored(module)
        and len(numbered_checkpoints(folder.checkpoints)) > 1
    ):
        words = as_argument("checkpoint", folder.checkpoints / "step-*"), as_argument("out", folder.path / "comparison")
        log.info("To compare its checkpoints and find the best: lightning-diffusion sample %s %s", *words)
    return _result(folder.metrics.latest(), config.monitor) if trainer.is_global_zero else None


def _count_epochs_in_steps(config: TrainConfig, trainer: Trainer, steps_for: Callable[[int], int]) -> None:
    set_max_steps(trainer, step_limit(config.trainer, steps_for))
    save_every, eval_every = config.intervals(steps_for)
    for checkpointer in callbacks_of(trainer, Checkpointer):
        checkpointer.every = save_every
    for reporter in callbacks_of(trainer, Reporter):
        reporter.eval_every = eval_every


def _begin(
    folder: RunFolder, start: TrainConfig, checkpoint: Path | None, step: int, trainer: Trainer, module: DiffusionModule
) -> None:
    config, data = module.run.config, module.run.data
    record = as_record(config, start, module.run.origin, folder.derived() if checkpoint else None)
    for key in module.defaults.unused_keys(module):  # A job that gave them would be refused.
        record["model"].pop(key, None)
    run_id = folder.begin(record, resuming=checkpoint is not None)
    if data.root is not None:
        folder.manifest.update(module.run.identity["data.root"], data.history.manifest)
        folder.list_held_out(data.held_out_names())
    if checkpoint and read_checkpoint(checkpoint)["validation"] not in (None, data.validation_fingerprint()):
        folder.set_aside_best(step)
    trainer.loggers = build_loggers(config, run_id, step) if config.trainer.logger else []


def _init_process_group(trainer: Trainer, watchdog: Watchdog) -> None:
    """Initialises the process group before Lightning would, so that the ranks can share the checking of the data."""
    if trainer.world_size > 1:
        trainer.strategy.setup_environment()
        ranks.wait_without_limit()
        watchdog.connect(ranks.own_store(), ranks.rank(), ranks.world_size())


def _open_data(
    config: TrainConfig, origin: Origin, folder: RunFolder, checkpoint: Path | None, starts_from_ours: bool
) -> tuple[DiffusionData, TrainConfig]:
    data, config = build_data(config, origin)
    with ranks.in_step(), without_full_collections():
        if checkpoint:
            config = completed_as_begun(data, config, read_checkpoint(checkpoint), folder)
        else:
            if config.init_from and starts_from_ours:
                borrow_split(data, config, config.init_from)
            config = completed_by(data, config)
        log.info(data.summary())
    return data, config


def _result(metrics: dict[str, Any], monitor: str | None) -> dict[str, Any]:
    if monitor is not None and monitor not in metrics:
        raise UserError(f"The run is complete, but monitor={monitor} was never logged. {suggestion(monitor, metrics)}")
    monitor = monitor or ("val/loss" if "val/loss" in metrics else "train/loss")
    return {"monitor": monitor, "value": metrics.get(monitor), "metrics": metrics}


def _callbacks(config: TrainConfig, folder: RunFolder) -> list[Callback]:
    """Returns the callbacks in the order that a step needs: EMA, checkpoint, log. The caller adds stopping last."""
    configured, trainer = configured_callbacks(config), config.trainer
    if config.keep_best and not trainer.enable_checkpointing:
        raise UserError("keep_best needs trainer.enable_checkpointing=true.")
    saves = trainer.enable_checkpointing and not trainer.fast_dev_run
    log_every = 1 if trainer.fast_dev_run else trainer.log_every_n_steps or config.log_every
    reporter = Reporter(folder, log_every, config.eval_every)
    saving = config.save_every, config.keep_checkpoints, config.sharded_checkpoints, config.save_in_background
    return [
        SubstitutionLog(folder.substitutions),
        *(callback for callback in configured if isinstance(callback, EMA | PostHocEMA)),
        *([Checkpointer(folder, *saving, int(config.keep_best))] if saves else []),
        reporter,
        Monitor(reporter, config.monitor, config.monitor_mode, int(config.keep_best)),
        *(callback for callback in configured if not isinstance(callback, EMA | PostHocEMA)),
        *([ProgressBar()] if trainer.enable_progress_bar else []),
    ]


def _starting_point(
    start: TrainConfig,
    checkpoint: Path | None,
    foreign: ForeignWeights | None,
    trainer: Trainer,
    module: DiffusionModule,
) -> int:
    """Checks the checkpoint to resume, or else loads `init_from`. Returns the step that the run starts after."""
    config = module.run.config
    if checkpoint is None:
        if config.init_optimizer and config.init_from is None:
            raise UserError("init_optimizer=true needs init_from.")
        _refuse_unused_keys(start, module)
        if foreign:
            foreign.load_into(module)
        elif config.init_from is not None:
            average = initialize_from(module, config.init_from, config.init_optimizer)
            if ema := find_ema(trainer):
                ema.initial = average
        if config.init_from is not None:
            log.info("Starting from the weights of %s.", config.init_from)
        return 0
    step = vet_checkpoint(checkpoint, module, config.keep_checkpoints, config.allow_changes)
    done = " That reaches trainer.max_steps; raise it to train on." if 0 <= trainer.max_steps <= step else ""
    log.info("Resuming from %s at step %s.%s", checkpoint, f"{step:,}", done)
    return step


def _refuse_unused_keys(start: TrainConfig, module: DiffusionModule) -> None:
    origin, defaults = module.run.origin, defaults_of(type(module))
    for key, reason in module.defaults.unused_keys(module).items():
        value = start.model.get(key)
        # The output of --cfg has every key, so there only a value that is not the default can be the user's.
        is_edited = origin.gives(f"model.{key}") and value != defaults.get(key) and not origin.chose_within("model")
        names = [f"model.{key}", origin.references.get(f"model.{key}", "")]
        chosen = next(filter(origin.chose, names), None)
        if value and (chosen or is_edited):
            raise UserError(f"{chosen or names[0]} would have no effect: {reason}")


def _choose_precision(checkpoint: Path | None, trainer: Trainer, module: DiffusionModule) -> None:
    device = trainer.strategy.root_device.type
    kept = resumed_precision(device, read_checkpoint(checkpoint).get("precision")) if checkpoint else None
    name = kept or training_precision(device, module.blocks(), trainer.num_nodes)
    if name != trainer.precision:
        trainer.strategy.precision_plugin = precision_plugin(name, device, module.run.config.fp16_loss_scale)


def _announce(trainer: Trainer, module: DiffusionModule, global_batch: int) -> None:
    config, examples = module.run.config, len(module.run.data.splits[0].indices)
    parameters = sum(parameter.numel() for parameter in trainable_parameters(module).values())
    log.info(
        "Training %s parameters on %s × %s in %s, %s examples a step, in %s",
        *(f"{parameters:,}", trainer.world_size, trainer.strategy.root_device.type, trainer.precision),
        *(f"{global_batch:,}", config.run_dir),
    )
    if module.run.data.root is not None and (advice := module.defaults.toy_advice(module)):
        log.info("This is a toy-sized model, which shows that training works and will not learn much more. %s", advice)
    if examples < global_batch:
        log.warning(
            "A step takes more examples than the %s that there are, so it repeats them, each time with new noise. "
            "Lower data.batch_size or add data if that is not what you want.",
            f"{examples:,}",
        )
    if config.published_batch_size not in (None, global_batch):
        log.warning(
            "The published run took %s examples a step. To match it, change trainer.devices, trainer.num_nodes, "
            "data.batch_size or trainer.accumulate_grad_batches.",
            f"{config.published_batch_size:,}",
        )
