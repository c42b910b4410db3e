"""The feature extractors with which sets of images are compared."""

import hashlib
import io
import logging
import os
import urllib.request
from abc import ABC, abstractmethod
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.tensors import read_torch_file
from lightning_diffusion.models.encoders.dinov2 import dinov2_input, load_dinov2
from lightning_diffusion.models.pretrained import weights_digest
from lightning_diffusion.runtime.hardware import without_tf32

log = logging.getLogger(__name__)

INCEPTION_SHA256_PREFIX = "6726825d"
_SPATIAL_CHANNELS = 7


class Extractor(ABC):
    network: Any
    width: int
    # The metric names of the Fréchet and kernel distances with this extractor.
    score_names: tuple[str, str]
    # The metric names of precision and recall.
    coverage_names: tuple[str, str]
    # Identifies the weights and settings, so that statistics of different features are never mixed.
    identity: str
    # The count of spatial features, for sFID.
    spatial_width = 0

    def __call__(self, pixels: Tensor) -> Tensor:
        """Returns float32 features of uint8 grey or colour images, whatever precision the run uses."""
        return self.with_spatial(pixels)[:, : self.width]

    def logits(self, features: Tensor) -> Tensor | None:
        """Returns the class logits for the Inception Score, or None if the network has no classifier."""
        return None

    @torch.no_grad()
    def with_spatial(self, pixels: Tensor) -> Tensor:
        """Returns a row for each image: `width` features, followed by the spatial features for sFID, if any."""
        with torch.autocast(pixels.device.type, enabled=False), without_tf32():
            self.network.to(pixels.device)
            return self._features(pixels.expand(-1, 3, -1, -1))

    @abstractmethod
    def _features(self, pixels: Tensor) -> Tensor: ...


class Inception(Extractor):
    """The 2048 pooled features of the 2015-12-05 TensorFlow Inception-v3, on which FID is defined."""

    width, spatial_width = 2048, 17 * 17 * _SPATIAL_CHANNELS
    score_names = ("fid", "kid")
    coverage_names = ("precision", "recall")

    def __init__(self, weights: Path | None) -> None:
        from torchmetrics.image.fid import NoTrainInceptionV3

        path = weights or _download_inception()
        # torch-fidelity unpickles whatever it is given, so it is given a copy that holds tensors alone.
        vetted: Any = io.BytesIO()
        torch.save(read_torch_file(path), vetted)
        vetted.seek(0)
        try:
            # torchmetrics' default, antialiased resize is not the one that published figures use.
            self.network = NoTrainInceptionV3("inception-v3-compat", ["2048"], vetted, antialias=False)
        except (RuntimeError, TypeError) as error:
            raise UserError(f"{path} does not hold torch-fidelity's Inception-v3 weights.") from error
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        if not checksum.startswith(INCEPTION_SHA256_PREFIX):
            log.warning("%s is not the standard Inception file, so its FID may not compare with published ones.", path)
        self.identity = f"inception {checksum[:16]}"

    def _features(self, pixels: Tensor) -> Tensor:
        # ADM's spatial features are the first channels of the graph's `mixed_6/conv`, with the channels last.
        seen: list[Tensor] = []
        with self.network.Mixed_6d.branch1x1.register_forward_hook(lambda layer, inputs, output: seen.append(output)):
            pooled = self.network(pixels)
        return torch.cat([pooled, seen[0][:, :_SPATIAL_CHANNELS].permute(0, 2, 3, 1).flatten(1)], dim=1)

    def logits(self, features: Tensor) -> Tensor:
        return features @ self.network.fc.weight.to(features).T  # The Inception Score leaves the bias out.


class InceptionUnavailableError(UserError):
    pass


def _download_inception() -> Path:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    path = Path(torch.hub.get_dir()) / "checkpoints" / URL_INCEPTION_V3.rpartition("/")[2]
    if path.is_file():
        return path
    try:
        if os.environ.get("HF_HUB_OFFLINE", "0").lower() not in ("0", "false", ""):
            raise OSError("HF_HUB_OFFLINE is set")
        with urllib.request.urlopen(URL_INCEPTION_V3, timeout=20) as response, atomic_file(path) as file:
            log.info("Downloading Inception's weights to %s.", path)
            copyfileobj(response, file)
    except (OSError, UserError) as error:
        raise InceptionUnavailableError(
            f"Inception's weights could not be downloaded ({first_line(error)}). "
            f"For FID, fetch {URL_INCEPTION_V3} and give its path as inception_weights."
        ) from error
    return path


class DINOv2(Extractor):
    """The class token of DINOv2 (Oquab et al., 2023), after a bicubic resize to `size`."""

    score_names = ("fd_dinov2", "kd_dinov2")
    coverage_names = ("precision_dinov2", "recall_dinov2")

    def __init__(self, model: str, size: int) -> None:
        network = load_dinov2(model, "dinov2_model")
        if size % network.config.patch_size:
            raise UserError(f"dinov2_size={size} must be a multiple of {network.config.patch_size}.")
        self.network, self.size, self.width = network, size, network.config.hidden_size
        self.identity = f"dinov2 {weights_digest(self.network)[:16]} at {size} px"

    def _features(self, pixels: Tensor) -> Tensor:
        return self.network(dinov2_input(pixels, self.size)).pooler_output
