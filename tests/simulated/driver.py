"""The answers that torch expects from a driver. They suffice for fake tensors, their backward pass and Inductor."""

import ctypes
from types import SimpleNamespace

import torch
import torch.utils.checkpoint

# The most that one block of threads may ask for, by compute capability.
SHARED_MEMORY = {(8, 0): 166_912, (8, 6): 101_376, (8, 9): 101_376, (9, 0): 232_448}
_IS_AVAILABLE, _HAS_PRIMARY_CONTEXT = 3, 4  # places in the virtual table of C++'s CUDAHooks


def pretend(capability=(9, 0)):
    card = SimpleNamespace(
        name="Simulated H100",
        major=capability[0],
        minor=capability[1],
        total_memory=81_559 * 2**20,
        multi_processor_count=132,
        regs_per_multiprocessor=65_536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        gcnArchName="",
        L2_cache_size=50 * 2**20,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
        shared_memory_per_multiprocessor=SHARED_MEMORY[capability] + 1024,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "set_rng_state", "manual_seed_all"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, _answer=answer, **kwargs: _answer)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.is_available = lambda: False
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("cuda")
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    _deny_a_primary_context()


def _deny_a_primary_context():
    """Autograd asks C++ whether there is one, which throws without a driver. `isAvailable` says no instead."""
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks, header = get_hooks(), 2
    table = (ctypes.c_void_p * 96)(*hooks[0][-header : 96 - header])
    table[header + _HAS_PRIMARY_CONTEXT] = table[header + _IS_AVAILABLE]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ still reads it after Python has ended.
    hooks[0] = ctypes.cast(ctypes.byref(table, header * ctypes.sizeof(ctypes.c_void_p)), type(hooks[0]))
