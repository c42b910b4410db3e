"""What a command prints: our own notices, and only those of other libraries that a user can act on."""

import io
import logging
import os
import sys
import warnings

from lightning_diffusion.distributed.placement import is_first_process

# None of these is the user's to act on, and each would appear on every run.
_NOISE = (
    r".*does not have many workers",
    r".*Consider setting `persistent_workers=True`",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    r".*The `local_dir_use_symlinks` argument is deprecated",
    r".*Metric `Kernel Inception Distance` will save all extracted features",
    r".*The `srun` command is available on your system but is not used",
    r".*GPU available but not used",
    r".*module\(s\) in eval mode at the start of training",
    r".*Checkpoint directory .* exists and is not empty",
    r".*Total length of `list` across ranks is zero",  # A run without a validation set.
    r".*Experiment logs directory .* exists and is not empty",
)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if is_first_process():
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)  # Keeps a progress bar below the text.


def quieten_hub_libraries() -> None:
    """Sets the variables that Hugging Face's libraries read once, when they are imported."""
    for name in ("TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "critical")  # They log errors that they then raise, or recover from.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def write_utf8() -> None:
    """Makes redirected output UTF-8. On Windows it would be in a code page that lacks most of the world's letters."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def configure_console() -> None:
    quieten_hub_libraries()
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    ours = logging.getLogger("lightning_diffusion")
    ours.handlers, ours.propagate = [_Notices()], False
    ours.setLevel(logging.INFO)

    import lightning  # noqa: F401  (it sets its own levels when first imported)

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # Their reports are log messages.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # It scolds torchao, which diffusers imports.
    for name in ("bitsandbytes", "kernels"):  # They report on 4-bit kernels, which we never use.
        logging.getLogger(name).setLevel(logging.ERROR)
