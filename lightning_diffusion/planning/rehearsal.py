"""A dry run of training steps and previews on traced tensors."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from lightning import Trainer
from torch import Tensor

from lightning_diffusion.data.stream import Batch, BatchPlan
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.models.frozen import unloading
from lightning_diffusion.planning.autocast import cuda_autocast_rules
from lightning_diffusion.planning.cards import Card
from lightning_diffusion.planning.tracing import CARD, Tracer
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.optimization import put_in_training_mode
from lightning_diffusion.training.precision import BF16Weights, precision_plugin, refuse_packed_base
from lightning_diffusion.training.stochastic_rounding import round_stochastically
from lightning_diffusion.training.weights import evaluating, frozen_networks, stored_state, trainable_parameters


@dataclass(frozen=True)
class Pass:
    """The cost of a forward-backward pass or a preview. Sizes are bytes beyond weights, gradients and optimizer."""

    card: int
    host: int
    flops: Counter[torch.dtype]
    batch: int = 0


class Rehearsal:
    """A dry run of a module built on the meta device. With `sharded`, weights have the dtype that FSDP computes in."""

    def __init__(
        self, module: DiffusionModule, data: DiffusionData, precision: str, max_steps: int, card: Card, sharded: bool
    ) -> None:
        self.module, self.data, self.gpu, self.tracer = module, data, card.is_gpu, Tracer()
        self.step, self.preview = cache(self._step), cache(self._preview)
        # fp8 keeps copies that are half the size of bf16's, so those are an upper bound.
        self.precision = precision_plugin("bf16-mixed" if precision == "fp8" else precision, "cpu")
        quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        module.trainer = Trainer(accelerator="cpu", plugins=self.precision, max_steps=max_steps, **quiet)
        module.setup("fit")
        if module.frozen_base:
            module.frozen_base.use_int8_products(card.int8_tops is not None)
        if precision == "fp8":
            refuse_packed_base(module)
        self.precision.convert_module(module)
        self.weights = _bytes([*module.parameters(), *module.buffers()])
        self.packed = _bytes(buffer for buffer in module.buffers() if buffer.dtype == torch.uint8)  # never sharded
        self.swapped = module.frozen_base.host_bytes if module.frozen_base else 0
        self.stored = _bytes(stored_state(module).values())
        self.gradients = _bytes(trainable_parameters(module).values())
        self.average = 4 * sum(weight.numel() for weight in trainable_parameters(module).values())
        with self._tracing():
            module.to(CARD).train()
            self.optimizer, self.optimizer_scratch = self._optimizer_bytes()
            if sharded and precision == "bf16-mixed":
                BF16Weights("cpu").convert_module(module)
        self._state = _bytes([*module.parameters(), *module.buffers(), *trainable_parameters(module).values()])

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            with cuda_autocast_rules() if self.gpu else nullcontext(), self.tracer.active():
                yield
        except NotImplementedError as error:  # An operator whose result has a shape that depends on values.
            raise UserError(f"This model cannot be planned without running it: {first_line(error)}") from error

    def _fill_gradients(self) -> None:
        for weight in trainable_parameters(self.module).values():
            weight.grad = torch.empty_like(weight)

    def _optimizer_bytes(self) -> tuple[int, int]:
        """Returns the size of the optimizer's state, and the extra memory that it takes during a step."""
        self._fill_gradients()
        card, optimizer = self.tracer.card, self.module.configure_optimizers()
        put_in_training_mode(optimizer)
        if self.precision.precision == "bf16-true":
            round_stochastically(optimizer, int)
        before = card.now
        card.restart()
        optimizer.step()
        sizes = card.now - before, card.peak - card.now
        optimizer.state.clear()
        self.module.zero_grad()
        return sizes

    def _batches(self, size: int) -> Iterator[Batch]:
        self.data.batch_size, plan = size, BatchPlan([0] * size, [0] * size)
        for tensors in self.data.extreme_batches(self.module):
            yield Batch(tensors, plan, torch.zeros(size, dtype=torch.int64))

    @contextmanager
    def _measuring(self, passes: list[Pass], batch: Mapping[str, Tensor]) -> Iterator[None]:
        card, host = self.tracer.card, self.tracer.host
        self._fill_gradients()
        card.restart()
        host.restart()
        self.tracer.flops.clear()
        yield
        passes.append(
            Pass(max(0, card.peak - self._state), host.peak, self.tracer.flops.copy(), _bytes(batch.values()))
        )

    def _step(self, batch_size: int, keeps_gradients: bool) -> list[Pass]:
        """Traces a pass for each of the data's extreme batches, at both ends of the schedules if they differ."""
        module, passes = self.module, cast(list[Pass], [])
        stages = {}
        for updates in (0, max(0, module.trainer.max_steps)):
            module.progress.updates = updates
            stages[str(module.scheduled_values())] = updates
        batches = list(self._batches(batch_size))
        with self._tracing():
            for updates in stages.values():
                module.progress.updates = updates
                for batch in batches:
                    with self._measuring(passes, batch.tensors):
                        self._learn(batch.to(CARD), keeps_gradients)
        return passes

    def _learn(self, batch: Batch, keeps_gradients: bool) -> None:
        with self.precision.forward_context():
            loss = self.module.loss(batch)["loss"].mean()
        if not keeps_gradients:  # Lightning clears the previous step's gradients only after the forward pass.
            self.module.zero_grad()
        loss.backward()

    def _preview(self, count: int) -> Pass:
        passes: list[Pass] = []
        largest = next(self._batches(1))
        for frozen in frozen_networks(self.module):
            frozen.unload()
        with (
            self._tracing(),
            self._measuring(passes, {}),
            unloading(frozen_networks(self.module)),
            evaluating(self.module),
            self.precision.forward_context(),
        ):
            self.module.rehearse_preview(count, largest)
        gc.collect()  # Unloaded networks may be kept alive by reference cycles.
        return passes[0]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
