"""With `compile=true`, each kind of block of each experiment is one graph on CUDA."""

from contextlib import suppress

import pytest
import torch

from lightning_diffusion.config.compose import compose
from lightning_diffusion.runtime.ragged import ON_HOST
from tests.conformance.recipes import experiments
from tests.forks import in_a_fork
from tests.simulated import needs_cuda_build
from tests.simulated.driver import pretend

pytestmark = [pytest.mark.slow, needs_cuda_build]


class Enough(Exception):
    pass


def compile_one_block_of_each_kind(name, backend="eager"):
    """The counts of kinds of block, of graphs, and of graph breaks."""
    from torch._dynamo.utils import counters
    from torch._subclasses import FakeTensorMode

    from lightning_diffusion.commands.plan import Planner
    from lightning_diffusion.data.stream import Batch, BatchPlan
    from lightning_diffusion.planning.weightless import without_weights
    from lightning_diffusion.recipes.ultratex import sparse
    from lightning_diffusion.training.acceleration import compile_blocks

    pretend()
    sparse._compiled_flex = lambda: lambda query, *_, **__: query  # for the blocks that are not compiled
    with without_weights():
        planner = Planner(compose("train", [f"experiment={name}"]), "h100")
        module, data = planner.module({}), planner.data
        data.cache_latents = True  # The encoders are in no block.
        shapes = [*data.extreme_batches(module)][:2]
        kinds = {type(block): block for block in reversed(list(module.blocks()))}
        compile_blocks(kinds.values(), backend, module.fixed_shapes)
        repeated = set()

        def stop_once_every_kind_repeats(block, _):
            repeated.add(type(block))
            if repeated == kinds.keys():
                repeated.clear()
                raise Enough

        for block in set(module.blocks()) - set(kinds.values()):
            block.register_forward_pre_hook(stop_once_every_kind_repeats)
        if getattr(module, "teacher", None):
            module.teacher = None  # REPA's is in no block either.
        with FakeTensorMode(allow_non_fake_inputs=True):
            torch.__future__.set_overwrite_module_params_on_conversion(True)
            module._apply(on_cuda)
            objective = vars(getattr(module, "objective", module))
            objective.update({name: on_cuda(t) for name, t in objective.items() if isinstance(t, torch.Tensor)})
            keys = torch.zeros(data.batch_size, dtype=torch.int64, device="cuda")
            for tensors in shapes:
                moved = {name: t if name.endswith(ON_HOST) else on_cuda(t) for name, t in tensors.items()}
                batch = Batch(moved, BatchPlan([], []), keys)
                with suppress(Enough), torch.autocast("cuda", torch.bfloat16):
                    module.loss(batch)
    return len(kinds), counters["stats"]["unique_graphs"], dict(counters["graph_break"])


def on_cuda(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")


# These two have the blocks of the models that they post-train.
@pytest.mark.parametrize("name", experiments(without=("maskdit_fashion_few_step", "maskdit_imagenet256_few_step")))
def test_no_block_breaks_its_graph(name):
    kinds, graphs, breaks = in_a_fork(compile_one_block_of_each_kind, name, HF_HUB_OFFLINE="1")
    assert not breaks and graphs >= kinds
