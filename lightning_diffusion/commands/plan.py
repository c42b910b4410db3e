"""`plan`: what a `train` command will need on a GPU, and what would make it fit."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path

import torch

from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.checkpointer import checkpoints_to_come
from lightning_diffusion.callbacks.ema import EMA
from lightning_diffusion.callbacks.fid import FID
from lightning_diffusion.callbacks.posthoc_ema import PostHocEMA
from lightning_diffusion.callbacks.previews import Previews
from lightning_diffusion.checkpoint.posthoc_ema import LENGTHS
from lightning_diffusion.commands.building import (
    build_data,
    build_module,
    completed_by,
    configured_callbacks,
    with_batch_for,
)
from lightning_diffusion.commands.inheritance import initialized
from lightning_diffusion.commands.resolve import resolve
from lightning_diffusion.config.arguments import as_argument, quoted
from lightning_diffusion.config.build import checked
from lightning_diffusion.config.compose import Composed, flatten
from lightning_diffusion.config.schema import Assumed, PlanConfig, TrainConfig
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.planning.cards import Card, find_card
from lightning_diffusion.planning.disk import DiskNeeds
from lightning_diffusion.planning.estimate import Estimate, RunLayout, estimate
from lightning_diffusion.planning.fitting import FitSearch, Overrides
from lightning_diffusion.planning.rehearsal import Rehearsal
from lightning_diffusion.planning.summary import as_text, as_values
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.runtime.hardware import resident_bytes
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.precision import resolve_precision, training_precision
from lightning_diffusion.training.trainer import step_limit

log = logging.getLogger(__name__)


def run(composed: Composed) -> None:
    request = PlanConfig.parse({key: composed[key] for key in PlanConfig.model_fields})
    if request.out and request.out.exists() and not _is_a_plan(request.out):
        raise UserError(f"out={request.out} exists and is not an earlier plan. Choose another file name.")
    with without_weights():
        planner = Planner(composed, request.card)
        overrides = planner.fit() if request.fit else {}
        result = planner.estimate(overrides or {})
        disk = planner.disk(overrides or {}, result)
    words = [as_argument(key, value) for key, value in (overrides or {}).items()]
    values = {
        **as_values(
            result,
            planner.layout(overrides or {}),
            planner.card,
            planner.precision_with(overrides or {}),
            planner.steps(),
            disk,
        ),
        "overrides": words,
        "command": _command(composed.words, overrides or {}, words),
    }
    print(as_text(values, searched=request.fit))
    if request.out:
        write_text(request.out, json.dumps(values, indent=2) + "\n")


def _is_a_plan(path: Path) -> bool:
    try:
        return path.is_file() and (not path.stat().st_size or "peak_memory_gib" in json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return False


def _command(typed: Sequence[str], overrides: Overrides, added: Sequence[str]) -> str:
    dropped = {"card", "fit", "out", *overrides}
    kept = [word for word in typed if word.lstrip("+").partition("=")[0] not in dropped]
    return " ".join(["lightning-diffusion train", *map(quoted, kept), *added])


def _with_assumed_base(config: TrainConfig) -> TrainConfig:
    if not config.assumed.base or config.model.get("pretrained") is not None:
        return config
    log.info("Assuming a base model of the published size. Add model.pretrained= to plan for your own.")
    return config.with_section("model", {**config.assumed.base, **config.model.given})


class Planner:
    """Estimates a run's needs under any further `overrides`. It must be used within `without_weights`."""

    def __init__(self, composed: Composed, card: str | None) -> None:
        config, self.origin = resolve(composed, without=PlanConfig.model_fields), composed.origin
        self.card: Card = find_card(card, config.trainer.accelerator)
        kind = "cuda" if self.card.is_gpu else "cpu"
        self.precision = resolve_precision(config.trainer.precision, kind, has_bf16=bool(self.card.tf32_tflops))
        self.placement = Placement.asked_for(dict(config.trainer))
        self.data, config = build_data(initialized(config, self.origin)[0], self.origin)
        self.assumes_data = self._assume_data(config.assumed)
        config = completed_by(self.data, _with_assumed_base(config))
        if not self.assumes_data:
            log.info(self.data.summary())
            batches = self.placement.world_size * config.trainer.accumulate_grad_batches
            config = with_batch_for(self.data, config, self.origin, batches)
        self.config = config
        if kind == "cpu" and config.trainer.precision == "auto":
            self.precision = training_precision(kind, self._blocks(), self.placement.nodes)
        self.libraries = resident_bytes()
        self._rehearsals: dict[str, Rehearsal] = {}

    def _assume_data(self, assumed: Assumed) -> bool:
        if assumed.data is None or self.data.root != (assumed.root and Path(assumed.root)):
            return False
        log.info("Assuming the shapes of the published data. Add data.root= to plan for your own.")
        self.data.assume(**checked(self.data.assume, assumed.data, "assumed.data."))
        return True

    def _with(self, overrides: Overrides) -> TrainConfig:
        values = self.config.plain()
        for key, value in overrides.items():
            *sections, name = key.split(".")
            reduce(dict.__getitem__, sections, values)[name] = value
        return TrainConfig.parse(values)

    def precision_with(self, overrides: Overrides) -> str:
        return overrides.get("trainer.precision", self.precision)

    def layout(self, overrides: Overrides) -> RunLayout:
        config, placement = self._with(overrides), self.placement
        trainer, sharding = config.trainer, config.fsdp
        callbacks = configured_callbacks(config)
        evaluations = [c for c in callbacks if isinstance(c, Evaluation)]
        evaluations = [
            c
            for c in evaluations
            if (self.config.eval_every_epochs or self.config.eval_every if c.every is None else c.every)
        ]
        sampled = [min(c.batch_size, c.count) for c in evaluations if isinstance(c, Previews)]
        sampled += [min(c.batch_size, len(c.seeds)) for c in evaluations if isinstance(c, FID)]
        ema = any(isinstance(callback, EMA) for callback in callbacks)
        posthoc = any(isinstance(callback, PostHocEMA) and callback.every for callback in callbacks)
        shards = placement.devices if sharding.hybrid else placement.world_size
        return RunLayout(
            batch_size=config.data.batch_size,
            accumulation=trainer.accumulate_grad_batches,
            devices=placement.devices,
            nodes=placement.nodes,
            shards=shards if trainer.strategy == "fsdp" else None,
            offloaded=sharding.cpu_offload,
            averages=ema + len(LENGTHS) * posthoc,
            swaps_average=ema and bool(evaluations),
            preview_batch=max(sampled, default=0),
            workers=self.data.num_workers,
            tf32=self.config.tf32,
            fp8=self.precision_with(overrides) == "fp8",
        )

    def module(self, overrides: Overrides) -> DiffusionModule:
        config = self._with(overrides)
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            return build_module(config, self.origin, self.data, compile=False)

    def _blocks(self) -> Iterator[torch.nn.Module]:
        yield from self.module({}).blocks()  # Built only if they are asked for.

    def _rehearsal(self, overrides: Overrides) -> Rehearsal:
        config = self._with(overrides)
        sharded, precision = config.trainer.strategy == "fsdp", self.precision_with(overrides)
        key = str([config.model, config.activation_checkpointing, sharded, precision])
        if key not in self._rehearsals:
            module, steps = self.module(overrides), self.steps() or -1
            self._rehearsals[key] = Rehearsal(module, self.data, precision, steps, self.card, sharded)
        return self._rehearsals[key]

    def estimate(self, overrides: Overrides) -> Estimate:
        return estimate(self._rehearsal(overrides), self.layout(overrides), self.card, self.libraries)

    def disk(self, overrides: Overrides, result: Estimate) -> DiskNeeds:
        settings, steps = self.config, self.steps()
        every = settings.save_every if self.assumes_data else settings.intervals(self._steps_for)[0]
        kept = settings.keep_checkpoints and settings.keep_checkpoints + int(settings.keep_best)
        count = checkpoints_to_come(0, -1 if steps is None else steps, every, kept)
        cache = None if self.assumes_data else self.data.cache_bytes(self._rehearsal(overrides).module)
        return DiskNeeds(
            settings.run_dir, count * result.checkpoint if self.config.trainer.enable_checkpointing else 0, cache
        )

    def fit(self) -> Overrides | None:
        module, settings = self._rehearsal({}).module, flatten(self.config.plain())
        search = FitSearch(self.estimate, settings, module, self.placement, self.precision, self.card)
        return search.fastest(may_quantize=not self.origin.chose("model.quantize"))

    def steps(self) -> int | None:
        """Returns the run's length in steps, or None if only the clock or an unknown count of examples ends it."""
        if self.assumes_data:
            return self.config.trainer.max_steps if self.config.trainer.max_steps >= 0 else None
        steps = step_limit(self.config.trainer, self._steps_for)
        return steps if steps >= 0 else None

    def _steps_for(self, epochs: int) -> int:
        layout = self.layout({})
        return self.data.steps_for(epochs, layout.batch_size * layout.accumulation * layout.world_size)
