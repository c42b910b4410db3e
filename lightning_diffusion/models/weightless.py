"""Pretrained networks as architectures alone, for measuring them without their weights or the hub."""

import inspect
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

# Calls a function that builds a network, and decides what its weights are.
Builder = Callable[[Callable[[], nn.Module]], nn.Module]


def _on_meta(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.device("meta"):
        return build()


@dataclass(frozen=True)
class _Measuring:
    folder: Path
    builder: Builder


_measuring: list[_Measuring] = []


@contextmanager
def without_weights(builder: Builder = _on_meta) -> Iterator[None]:
    """Within the block, pretrained networks are built from their configuration, by default on the meta device."""
    with tempfile.TemporaryDirectory() as folder:
        _measuring.append(_Measuring(Path(folder), builder))
        try:
            yield
        finally:
            _measuring.pop()


def only_measuring() -> bool:
    """Whether a network's configuration is all that is needed of it."""
    return bool(_measuring) or torch.get_default_device().type == "meta"


def scratch_folder() -> Path | None:
    """Within `without_weights`, a folder that lasts as long as the block."""
    return _measuring[-1].folder if _measuring else None


def build_architecture(build: Callable[[], nn.Module]) -> Any:
    return (_measuring[-1].builder if _measuring else _on_meta)(build)


def known_architecture(name: str) -> Path | None:
    """Within `without_weights`, a folder of configuration files that stands for a hub id that the experiments name."""
    if not (scratch := scratch_folder()) or name not in _known() or Path(name).exists():
        return None
    if not (folder := scratch / name).exists():
        for subfolder, settings in _known()[name].items():
            _write_part(folder / subfolder, dict(settings))
        parts = {part: ["diffusers", part] for part in _known()[name]}
        _write_json(folder / "model_index.json", {"_class_name": _known()[name].get(".", {}).get("pipeline"), **parts})
    return folder


@cache
def _known() -> Mapping[str, Mapping[str, Mapping[str, Any]]]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def _write_part(folder: Path, settings: dict[str, Any]) -> None:
    import diffusers
    import transformers

    from lightning_diffusion.models.tiny.stable_diffusion import miniature_tokenizer

    if tokens := settings.pop("tokens", None):  # Only the count of tokens matters, not the vocabulary.
        miniature_tokenizer(tokens).save_pretrained(folder)
    if (name := settings.pop("class", "")).endswith("Config"):
        getattr(transformers, name)(**settings).save_pretrained(folder)
    elif name:
        cls = getattr(diffusers, name)
        defaults = {key: parameter.default for key, parameter in inspect.signature(cls).parameters.items()}
        _write_json(folder / cls.config_name, {"_class_name": name, **defaults, **settings})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
