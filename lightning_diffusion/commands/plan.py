"""`plan`: what a `train` command will need on a card, and what would make it fit."""

import json
import logging
import shlex
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.checkpointer import checkpoints_to_come
from lightning_diffusion.callbacks.ema import EMA
from lightning_diffusion.callbacks.fid import FID
from lightning_diffusion.callbacks.posthoc_ema import PostHocEMA
from lightning_diffusion.callbacks.previews import Previews
from lightning_diffusion.checkpoint.posthoc_ema import LENGTHS
from lightning_diffusion.commands.assembly import (
    build_data,
    build_module,
    complete_from,
    configured_callbacks,
    new_run_config,
    read_settings,
)
from lightning_diffusion.commands.defaults import fit_batch_to_data
from lightning_diffusion.commands.inheritance import initial_settings
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.build import checked, take
from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.models.weightless import without_weights
from lightning_diffusion.planning.cards import Card, find_card
from lightning_diffusion.planning.disk import DiskNeeds
from lightning_diffusion.planning.estimate import Estimate, RunLayout, estimate
from lightning_diffusion.planning.fitting import Overrides, cheapest_fit
from lightning_diffusion.planning.rehearsal import Rehearsal
from lightning_diffusion.planning.summary import as_text, as_values
from lightning_diffusion.runtime.hardware import resident_bytes
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.precision import resolve_precision, training_precision
from lightning_diffusion.training.strategies import FSDPSettings
from lightning_diffusion.training.trainer import TrainerSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanSettings:
    card: str | None
    fit: bool
    out: Path | None
    words: list[str]  # as typed


@dataclass(frozen=True)
class Assumed:
    """The `assumed.*` keys."""

    root: str | None = None
    data: dict[str, Any] | None = None
    base: dict[str, Any] | None = None


def run(config: Config) -> None:
    request = take(PlanSettings, config)
    if request.out and request.out.exists() and not _is_a_plan(request.out):
        raise UserError(f"out={request.out} exists and is not an earlier plan. Choose another file name.")
    with without_weights():
        planner = Planner(config, request.card)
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
        "command": _command(request.words, overrides or {}, words),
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
    return " ".join(["lightning-diffusion train", *map(shlex.quote, kept), *added])


class Planner:
    def __init__(self, config: Config, card: str | None) -> None:
        self.config, self.settings = config, read_settings(config, new_run_config(config))
        self.trainer = TrainerSettings.parse(config["trainer"])
        self.card: Card = find_card(card, self.trainer.accelerator)
        kind = "cuda" if self.card.is_gpu else "cpu"
        self.precision = resolve_precision(self.trainer.precision, kind, has_bf16=bool(self.card.tf32_tflops))
        self.placement = Placement.asked_for(config["trainer"])
        initial_settings(config, self.settings)
        self.data = build_data(config, self.settings)
        self.assumes_data = self._assume(Assumed(**checked(Assumed, config["assumed"], "assumed.")))
        complete_from(self.data, config)
        if not self.assumes_data:
            log.info(self.data.summary())
            batches = self.placement.world_size * self.trainer.accumulate_grad_batches
            fit_batch_to_data(config, self.settings.origin, self.data, batches)
        if kind == "cpu" and self.trainer.precision == "auto":
            self.precision = training_precision(kind, self._blocks(), self.placement.nodes)
        self.libraries = resident_bytes()
        self._rehearsals: dict[str, Rehearsal] = {}

    def _assume(self, assumed: Assumed) -> bool:
        model = self.config["model"]
        if assumed.base and model.get("pretrained") is None:
            log.info("Assuming a base model of the published size. Add model.pretrained= to plan for your own.")
            model.update({key: value for key, value in assumed.base.items() if model.get(key) is None})
        if assumed.data is None or self.data.root != (assumed.root and Path(assumed.root)):
            return False
        log.info("Assuming the shapes of the published data. Add data.root= to plan for your own.")
        self.data.assume(**checked(self.data.assume, assumed.data, "assumed.data."))
        return True

    def _with(self, overrides: Overrides) -> Config:
        config = deepcopy(self.config)
        for key, value in overrides.items():
            *sections, name = key.split(".")
            reduce(dict.__getitem__, sections, config)[name] = value
        return config

    def precision_with(self, overrides: Overrides) -> str:
        return overrides.get("trainer.precision", self.precision)

    def layout(self, overrides: Overrides) -> RunLayout:
        config, placement = self._with(overrides), self.placement
        trainer, sharding = config["trainer"], FSDPSettings(**checked(FSDPSettings, config["fsdp"], "fsdp."))
        sharding.check(trainer["strategy"])
        callbacks = configured_callbacks(config)
        evaluations = [c for c in callbacks if isinstance(c, Evaluation)]
        evaluations = [c for c in evaluations if (self.settings.eval_every if c.every is None else c.every)]
        sampled = [min(c.batch_size, c.count) for c in evaluations if isinstance(c, Previews)]
        sampled += [min(c.batch_size, len(c.seeds)) for c in evaluations if isinstance(c, FID)]
        ema = any(isinstance(callback, EMA) for callback in callbacks)
        posthoc = any(isinstance(callback, PostHocEMA) and callback.every for callback in callbacks)
        shards = placement.devices if sharding.hybrid else placement.world_size
        return RunLayout(
            batch_size=config["data"]["batch_size"],
            accumulation=trainer["accumulate_grad_batches"],
            devices=placement.devices,
            nodes=placement.nodes,
            shards=shards if trainer["strategy"] == "fsdp" else None,
            offloaded=sharding.cpu_offload,
            averages=ema + len(LENGTHS) * posthoc,
            swaps_average=ema and bool(evaluations),
            preview_batch=max(sampled, default=0),
            workers=self.data.num_workers,
            tf32=self.settings.tf32,
            fp8=self.precision_with(overrides) == "fp8",
        )

    def module(self, overrides: Overrides) -> DiffusionModule:
        config = self._with(overrides)
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            return build_module(config, read_settings({**config, "compile": False}, self.settings.origin), self.data)

    def _blocks(self) -> Iterator[torch.nn.Module]:
        yield from self.module({}).blocks()  # Built only if they are asked for.

    def _rehearsal(self, overrides: Overrides) -> Rehearsal:
        config = self._with(overrides)
        sharded, precision = config["trainer"]["strategy"] == "fsdp", self.precision_with(overrides)
        if (
            key := str([config["model"], config["activation_checkpointing"], sharded, precision])
        ) not in self._rehearsals:
            module, steps = self.module(overrides), self.steps() or -1
            self._rehearsals[key] = Rehearsal(module, self.data, precision, steps, self.card.is_gpu, sharded)
        return self._rehearsals[key]

    def estimate(self, overrides: Overrides) -> Estimate:
        return estimate(self._rehearsal(overrides), self.layout(overrides), self.card, self.libraries)

    def disk(self, overrides: Overrides, result: Estimate) -> DiskNeeds:
        settings, steps = self.settings, self.steps()
        kept = settings.keep_checkpoints and settings.keep_checkpoints + int(settings.keep_best)
        count = checkpoints_to_come(0, -1 if steps is None else steps, settings.save_every, kept)
        cache = None if self.assumes_data else self.data.cache_bytes(self._rehearsal(overrides).module)
        return DiskNeeds(settings.run_dir, count * result.checkpoint if self.trainer.enable_checkpointing else 0, cache)

    def fit(self) -> Overrides | None:
        return cheapest_fit(
            self.estimate, flatten(self.config), self._rehearsal({}).module, self.placement, self.precision
        )

    def steps(self) -> int | None:
        """None if only the clock or an unknown count of examples ends the run."""
        if self.assumes_data:
            return self.trainer.max_steps if self.trainer.max_steps >= 0 else None
        layout = self.layout({})
        batch = layout.batch_size * layout.accumulation * layout.world_size
        steps = self.trainer.step_limit(lambda epochs: self.data.steps_for(epochs, batch))
        return steps if steps >= 0 else None
