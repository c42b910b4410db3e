"""Where the weights of pretrained networks come from: their files, or nowhere if only their shapes matter."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn


class WeightSource:
    """The source that reads real weights.

    Its methods are given loaders, which a subclass may replace by cheaper ones.
    """

    def locate(self, name: str) -> str:
        """Returns the Hub id or folder from which the model `name` is read."""
        return name

    def network(self, load: Callable[[], Any], architecture: Callable[[], Callable[[], nn.Module]]) -> Any:
        """Returns a network. `architecture` reads its configuration, and returns a function that builds it."""
        return load()

    def lazy_network(self, family: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        """Returns a family's denoiser before its weights are read, and the `LazyWeights` that will read them."""
        lazy = family.lazy_weights(dtype)
        return lazy.network, lazy

    def pipeline_of_file(self, unpack: Callable[[], str], published: str) -> str:
        """Returns the diffusers folder of a single file, which has the architecture of the pipeline `published`."""
        return unpack()

    def text_encoder(self, encoder: Any) -> Any:
        """Returns the encoder to use in the place of a `FlowTextEncoder`: here, that encoder itself."""
        return encoder

    def content_hash(self, name: str, of_files: Callable[[], str]) -> str:
        """Returns the hash that identifies the weights of the model `name`."""
        return of_files()

    def trained_model(self, path: Path, load: Callable[[], Any]) -> Any:
        """Returns a model that an earlier run has trained."""
        return load()


class Architectures(WeightSource):
    """A source that builds networks from their configurations alone, on the meta device."""

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        with torch.device("meta"):
            return construct()

    def network(self, load: Callable[[], Any], architecture: Callable[[], Callable[[], nn.Module]]) -> Any:
        return self.build(architecture())

    def lazy_network(self, family: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        return family.network(dtype), None


_sources = [WeightSource()]


def weight_source() -> WeightSource:
    return _sources[-1]


@contextmanager
def weights_from(source: WeightSource) -> Iterator[None]:
    """Makes `source` supply the pretrained networks within the block. Most of them are loaded on first use."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.pop()


def architectures_only() -> AbstractContextManager[None]:
    """Makes the block build pretrained networks without their weights, for the names and shapes of their layers."""
    return weights_from(weight_source() if isinstance(weight_source(), Architectures) else Architectures())
