"""Running a verb on a composed configuration, here or in as many processes as it needs."""

import atexit
import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.distributed.launch import launch
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError, failed_allocation, first_line

_PARALLEL_VERBS = ("train", "sample", "evaluate")
_SAVING_MEMORY = {
    "train": "Lower data.batch_size and raise trainer.accumulate_grad_batches, set activation_checkpointing=true or "
    "trainer.strategy=fsdp, or make the examples smaller (as with data.resolution). The same words after "
    "`lightning-diffusion plan fit=true` find settings that fit.",
    "plan": "It holds only the data's index, so it needs a larger machine.",
    **dict.fromkeys(
        ("sample", "evaluate"),
        "Lower batch_size, or make the samples smaller with the keys that `sample --help` lists.",
    ),
    **dict.fromkeys(("cache", "compare"), "Close other programs, and try again."),
    "prepare": "Lower data.num_workers, or where the recipe takes them, data.batch_size or data.resolution.",
    **dict.fromkeys(("export", "import"), "This verb holds the whole model on the host, so it needs a larger machine."),
}


def execute(verb: str, config: Composed, *, fresh_process: bool = False) -> Any:
    if verb in _PARALLEL_VERBS:
        placement = Placement.of(config.trainer)
        if fresh_process and placement.launcher != "local":
            raise UserError("A sweep starts its own processes. Run it as one task, or use hydra/launcher=slurm.")
        if fresh_process or placement.needs_launching:
            return launch(verb, config.as_json(), placement)
    with explained(verb):
        with _loading_libraries():  # Late, because torch and Lightning take seconds to load.
            if verb != "compare":  # It needs neither of them.
                configure_console()
            command = import_module(f"lightning_diffusion.commands.{'import_' if verb == 'import' else verb}")
        return command.run(config)


@contextmanager
def _loading_libraries() -> Iterator[None]:
    """Pauses garbage collection while libraries are imported, and then freezes their objects.

    Those last as long as the process, so the collector need never search them, even at exit.
    """
    if "lightning" in sys.modules or not gc.isenabled():  # Another program is using us as a library.
        yield
        return
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def explained(verb: str) -> Iterator[None]:
    """Turns the machine's failures, which are no fault of the code, into short messages."""
    try:
        yield
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        if cause := failed_allocation(error):
            raise UserError(f"Out of memory ({first_line(cause)}).\n{_SAVING_MEMORY[verb]}") from error
        if isinstance(error, OSError):
            raise UserError(f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}") from error
        if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            raise LostRankError("Lost contact with another process of this job. Running it again resumes.") from error
        raise


class LostRankError(UserError):
    """A lost connection to another rank, whose own error says more about the cause."""
