"""Counts, not timings: the kernels of a forward and backward pass on an H100, eager and as Inductor schedules them.

python -m tests.simulated.launches maskdit_imagenet256
"""

import copy
import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import NopKernelSchedulerNode, Scheduler
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from lightning_diffusion.commands.plan import Planner
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.verbs import OPEN_KEYS
from lightning_diffusion.data.stream import Batch, BatchPlan
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.training.acceleration import accelerate
from tests.simulated.compiler import ahead_of_time
from tests.simulated.test_graphs import on_cuda

_PRODUCTS = ("mm", "convolution", "attention")
_FREE = ("empty", "_unsafe_view", "device", "sym_", "is_")


def _kernel(name, size):
    return Counter(launches=1, bytes=0 if any(part in name for part in _PRODUCTS) else size)


def _stored_bytes(tensor):
    """An expanded tensor is read once."""
    return (
        tensor.itemsize * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


class Counting(FakeTensorMode):
    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.counts, self.depth = Counter(), 0

    @contextmanager
    def paused(self):
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def dispatch(self, func, types, args=(), kwargs=None):
        with self.paused():
            result = super().dispatch(func, types, args, kwargs or {})
        if not self.depth and not func.is_view and not any(part in func.__name__ for part in _FREE):
            tensors = [
                t for t in tree_leaves([args, result]) if isinstance(t, torch.Tensor) and t.fake_device.index == 0
            ]
            self.counts += _kernel(func.__name__, sum(map(_stored_bytes, tensors))) if tensors else Counter()
        return result


def counting_backend(mode):
    """Inductor schedules each graph, whose kernels are then counted whenever it is called."""
    scheduled, generate = [], Scheduler.codegen

    def note_kernels(self):
        kernels = Counter()
        for node in self.nodes:
            if (
                not isinstance(node, NopKernelSchedulerNode)
                and type(getattr(node, "node", None)).__name__ != "MultiOutput"
            ):
                name = str(node.node.get_kernel_name()) if node.is_extern() else ""
                kernels += _kernel(name, node.get_read_write_buffers_sizes())
        scheduled.append(kernels)
        return generate(self)

    def compile_and_count(graph, inputs, **options):
        plain = copy.deepcopy(graph)
        with mode.paused():
            compile_fx.compile_fx_inner(graph, inputs, **options)
        kernels = scheduled.pop()

        def run(*args):
            mode.counts += kernels
            with mode.paused():
                return plain(*args)

        return make_boxed_func(run)

    Scheduler.codegen, CachingAutotuner.precompile = note_kernels, lambda *_, **__: None
    return lambda graph, inputs, options=None: compile_fx.compile_fx(graph, inputs, compile_and_count, options)


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """torch would ask the card which kernel to use."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*(x.bfloat16() for x in (query, key, value)))[0]


def count(name, *words):
    """`launches`, and the `bytes` that kernels other than products and attention move, eager and then compiled."""
    ahead_of_time((9, 0))
    mode, found = Counting(), []
    torch._dynamo.register_backend(counting_backend(mode), "counting")
    torch.nn.functional.scaled_dot_product_attention = flash_attention
    with without_weights():
        planner = Planner(compose("train", to_overrides([f"experiment={name}", *words], OPEN_KEYS["train"])), "h100")
        module, data = planner.module({}), planner.data
        data.cache_latents = True
        tensors = next(iter(data.extreme_batches(module)))
        if module.hparams.get("half_precision_base"):
            for weight in module.parameters():
                weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        with mode:
            torch.__future__.set_overwrite_module_params_on_conversion(True)
            module.train()._apply(on_cuda)
            objective = vars(getattr(module, "objective", module))
            objective.update({key: on_cuda(t) for key, t in objective.items() if isinstance(t, torch.Tensor)})
            keys = torch.zeros(data.batch_size, dtype=torch.int64, device="cuda")
            batch = Batch({key: on_cuda(t) for key, t in tensors.items()}, BatchPlan([], []), keys)
            for compiled in (False, True, True):  # The first compiled pass also traces.
                if len(found) == 1:
                    accelerate(module, compile="counting")
                module.zero_grad()
                mode.counts = Counter()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = module.loss(batch)["loss"].mean()
                loss.backward()
                found.append((compiled, mode.counts))
    return dict(found)[False], dict(found)[True]


if __name__ == "__main__":
    for title, counts in zip(("eager", "compiled"), count(*sys.argv[1:]), strict=True):
        print(f"{title}: {counts['launches']:,} launches, {counts['bytes'] / 2**30:.1f} GiB outside products")
