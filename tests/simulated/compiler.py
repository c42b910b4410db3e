"""Inductor, Triton and ptxas for a card that is not here. What they compile is measured, and never run."""

import copy
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from tests.simulated.driver import pretend


def ahead_of_time(capability):
    """A `torch.compile` backend for fake tensors, and the list that gets each attention kernel's shared memory."""
    pretend(capability)
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    for name in ("current_device", "is_available", "get_device_properties", "synchronize", "device_count"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("set_device", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(lambda *_: 0))
    CudaInterface.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)
    config.force_disable_caches, config.compile_threads = True, 1
    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    # These would make real tensors on the card.
    config.joint_graph_constant_folding = False
    joint_graph.lazy_init = fake_tensor.init_gpu_context = lambda *_: None
    has_triton.cache_clear()
    shared = []

    def precompile(self, *args, **kwargs):
        if "_tem_" in self.fn.__name__:  # From a template, unlike the small pointwise kernels.
            self._precompile_worker()
            (result,) = self.compile_results
            assert result.kernel.asm["cubin"]
            shared.append(result.kernel.metadata.shared)

    def compile_and_interpret(graph, inputs, **options):
        plain = copy.deepcopy(graph)
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(plain)

    CachingAutotuner.precompile = precompile
    return lambda graph, inputs: compile_fx.compile_fx(graph, inputs, inner_compile=compile_and_interpret), shared
