"""Loading pretrained parts by hub id or folder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_diffusion.cache.folders import restore_folders
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.models.hub import hub_failure
from lightning_diffusion.models.weight_source import weight_source

MINIATURES = ("miniature", "miniature-xl")


def locate(name: str) -> str:
    """Returns the Hub id or folder to read. A miniature's name stands for a folder, which is made on first use."""
    if name in MINIATURES:
        from lightning_diffusion.models.tiny.stable_diffusion import miniature_folder

        return str(miniature_folder(xl=name.endswith("xl")))
    return weight_source().locate(name)


def lasting_name(name: str) -> str:
    """Returns `name` in a form that works from any working directory: a local path becomes absolute."""
    if name in MINIATURES or not (path := Path(name)).exists():
        return name
    # A file's ending says how to read it, and the Hub's cache links to files that have none.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def read_first(
    read: Callable[..., Any], name: str, key: str, subfolders: Sequence[str | None]
) -> tuple[Any, str | None]:
    """Returns the result of `read` for the first readable one of `subfolders` (None: the root), and that subfolder."""
    if name.lower().endswith((".safetensors", ".gguf")) and not Path(name).exists():
        raise UserError(f"{key}={name} does not exist.")
    source, failures = locate(name), []
    is_cached = restore_folders(Path(source))
    for subfolder in [*subfolders] * (2 if is_cached else 1):  # The cache may be deleted while it is being read.
        try:
            restore_folders(Path(source))
            return read(source, **({"subfolder": subfolder} if subfolder else {})), subfolder
        except Exception as error:  # The hub, its HTTP client and the model libraries share no exception type.
            failures.append(error)
    remedy = f"Set {key} to a hub id that this machine can reach, or to a folder."
    raise UserError(hub_failure(name, failures[0], remedy)) from failures[0]


def read_index(name: str, key: str) -> dict[str, Any]:
    """Returns the index of a diffusers pipeline, which may be a modular one."""
    from diffusers import DiffusionPipeline, ModularPipeline

    def read(source: str) -> Any:
        try:
            return DiffusionPipeline.load_config(source)
        except OSError:
            with suppress(OSError):
                return ModularPipeline.load_config(source)
            raise

    return dict(read_first(read, name, key, [None])[0])


def has_index(folder: Path) -> bool:
    return (folder / "model_index.json").is_file() or (folder / "modular_model_index.json").is_file()


def load_pretrained(cls: Any, name: str, key: str, subfolder: str | None = None, **loading: Any) -> Any:
    """Loads a model, and refuses one with missing weights. Falls back to the fp16 files if there are no others."""
    return weight_source().network(
        partial(_load, cls, name, key, subfolder, loading),
        partial(architecture_of, cls, name, key, subfolder, loading.get("dtype")),
    )


def _load(cls: Any, name: str, key: str, subfolder: str | None, loading: dict[str, Any]) -> Any:
    if not hasattr(cls, "load_config"):
        # On CUDA, transformers would fetch kernels from the hub at each change of mode, and so alter a run midway.
        loading["use_kernels"] = False

    def read(source: str, **options: Any) -> Any:
        try:
            return cls.from_pretrained(source, output_loading_info=True, **loading, **options)
        except OSError:
            with suppress(OSError):
                return cls.from_pretrained(source, output_loading_info=True, variant="fp16", **loading, **options)
            raise

    (model, report), _ = read_first(read, name, key, [subfolder])
    # The libraries would leave such weights random. A pooler is optional, and never used here.
    if missing := sorted(entry for entry in report["missing_keys"] if "pooler." not in entry):
        raise UserError(f"{key}={name} lacks these weights: {listing(missing, 4)}.")
    return model


def load_tokenizer(cls: Any, name: str, key: str, subfolder: str | None) -> Any:
    tokenizer, _ = read_first(cls.from_pretrained, name, key, [subfolder])
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # Without its files, transformers makes an empty one.
        raise UserError(f"{key}={name} has no tokenizer files.")
    return tokenizer


def architecture_of(cls: Any, name: str, key: str, subfolder: str | None, dtype: Any = None) -> Callable[[], Any]:
    """Reads a model's configuration, and returns a function that builds the model without its weights."""
    if hasattr(cls, "load_config"):
        build = partial(cls.from_config, read_first(cls.load_config, name, key, [subfolder])[0])
    else:
        from transformers import AutoConfig

        read = (getattr(cls, "config_class", None) or AutoConfig).from_pretrained
        build = partial(getattr(cls, "from_config", cls), read_first(read, name, key, [subfolder])[0])

    def build_in_dtype() -> Any:
        network = build()
        if isinstance(dtype, torch.dtype):
            for parameter in network.parameters():
                parameter.data = parameter.data.to(dtype)
        return network

    return build_in_dtype


def weights_digest(*networks: nn.Module) -> str:
    """Returns a hash of the networks' weights, which does not depend on where they came from."""
    tensors = (tensor for network in networks for tensor in network.state_dict().values() if not tensor.is_meta)
    return digest(*(digest(t.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) for t in tensors))
