"""The Lightning module that fine-tunes the VAE decoder."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.config.build import checked
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.weights_file import is_foreign_safetensors
from lightning_diffusion.files.images import from_pixels
from lightning_diffusion.files.stored_tensors import list_tensors
from lightning_diffusion.models.encoders.autoencoder import Decoder
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES, BackboneName
from lightning_diffusion.recipes.ultratex.codec import Codec, whitened
from lightning_diffusion.recipes.ultratex.data.assets import Asset
from lightning_diffusion.recipes.ultratex.data.examples import ViewSettings, tokenize, tokens_in
from lightning_diffusion.recipes.ultratex.decoder import files
from lightning_diffusion.recipes.ultratex.stage import Stage
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.training.exporting import Exporters
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.stored_models import load_part


@dataclass(frozen=True)
class NoSampling:
    pass


class _ViewByView(Decoder):
    def forward(self, latents: Tensor) -> Tensor:
        """Decodes each view under activation checkpointing, so that the backward pass holds one view's activations."""
        decode = super().forward
        return torch.cat([checkpoint(decode, view, use_reentrant=False) for view in latents.split(1)])


def view_losses(decoded: Tensor, pixels: Tensor, alpha_weight: float) -> Tensor:
    """Returns each view's loss: the RGB MSE over the object (0 if empty), plus the weighted alpha MSE over the view."""
    foreground = pixels[:, 3:] > 0
    errors = (decoded[:, :3] - from_pixels(pixels[:, :3])).square() * foreground
    losses = errors.sum((1, 2, 3)) / (3 * foreground.sum((1, 2, 3))).clamp(min=1)
    if decoded.shape[1] == 4:
        losses = losses + alpha_weight * (decoded[:, 3:] - (2 * foreground - 1)).square().mean((1, 2, 3))
    return losses


class UltraTexDecoderModule(Stage):
    """Fine-tunes a VAE decoder to reconstruct the object when the latents around it are those of a plain background.

    Args:
        backbone: The family whose VAE is tuned: `qwen21`, `krea2` or `flux2`.
        pretrained: A Hub id, a diffusers folder, or `miniature`.
        autoencoder: A Hub id or folder that replaces the pipeline's VAE.
        alpha_weight: The weight of the alpha channel's loss, for a VAE that has one.
    """

    sampling_type = NoSampling
    architecture_keys = ("backbone",)

    model: Decoder

    def __init__(
        self,
        backbone: BackboneName = "qwen21",
        *,
        pretrained: str = MINIATURE,
        autoencoder: str | None = None,
        resolution: PositiveInt = 64,
        alpha_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(backbone, pretrained, autoencoder, resolution)
        self.save_hyperparameters(logger=False)
        self.codec.patch  # noqa: B018  (refuses other kinds of autoencoder)
        self.model = deepcopy(_ViewByView(self.codec.network))
        self.checkpointed_blocks = list(self.model.decoder.up_blocks)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_("time_conv" not in name)  # Those never act on a single frame.

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        losses = []
        for place in range(len(batch.keys)):
            canvas = self.codec.compose(tokens_in(batch, place, "target", self.codec), self.side)
            decoded = self.model(self.codec.latents(canvas)).float()
            losses.append(view_losses(decoded, batch[f"{place}/target/pixels"], self.hparams.alpha_weight).sum())
        return {"loss": torch.stack(losses)}

    def views_of(self, asset: Asset, framing: ViewSettings, seed: int, sampling: Any, tuned: bool = True) -> Tensor:
        truth = asset.views(framing.target, self.side)
        canvas = self.codec.compose(tokenize(self.codec, truth, self.device, condition=False), self.side)
        if not tuned:
            return self.codec.pixels(canvas, truth.foreground)
        return whitened(self.model(self.codec.latents(canvas)), truth.foreground)

    def baselines(
        self,
        framing: ViewSettings,
        known: Sequence[Asset],
        assets: Sequence[Asset],
        seeds: Sequence[int],
        sampling: Any,
    ) -> dict[str, float]:
        def untuned(asset: Asset, seed: int) -> Tensor:
            return self.views_of(asset, framing, seed, sampling, tuned=False)

        return {"psnr_untuned": self.mean_psnr(untuned, assets, seeds[:1], framing)}

    def sampling(self, **options: Any) -> NoSampling:
        return NoSampling()

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        raise UserError("This is a decoder. Sample from the transformer's run, with model.decoder=<this checkpoint>.")

    def exporters(self) -> Exporters:
        metadata = {"backbone": self.hparams.backbone, "background": self.codec.background}
        return {**super().exporters(), "original": lambda out: files.write_decoder(self.model, metadata, out)}

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        state, metadata = files.read_decoder(source)
        backbone = settings.get("backbone") or metadata.get("backbone", "flux2")
        if backbone not in BACKBONES:
            raise UserError(f"{source} is for {backbone}. The backbones are: {', '.join(BACKBONES)}.")
        known = {"backbone": backbone, "pretrained": FAMILIES[backbone].published, "resolution": 2048}
        module = cls(**checked(cls, {**known, **settings}, "model."))
        if (background := metadata.get("background", module.codec.background)) != module.codec.background:
            raise UserError(
                f"{source} was tuned on {background}, but {backbone} composes on {module.codec.background}."
            )
        files.load_original(module.model, state, source)
        return ImportedModel(module, None, 0, {})


def is_decoder_file(path: Path) -> bool:
    if path.suffix == ".safetensors" and path.is_file():
        return not any("lora" in name for name in list_tensors(path)[0])
    return path.suffix in (".pt", ".pth")


def tuned_decoder(path: Path, codec: Codec, backbone: str) -> nn.Module:
    """Loads the decoder from upstream's file or from a run of this stage, and refuses one for another `codec`."""
    if path.is_file() and (path.suffix in (".pt", ".pth") or is_foreign_safetensors(path)):
        state, metadata = files.read_decoder(path)
        if metadata.get("backbone", backbone) != backbone or metadata.get("background") not in (None, codec.background):
            raise UserError(f"model.decoder={path} was tuned for another backbone or background than this model's.")
        files.load_original(decoder := deepcopy(Decoder(codec.network)), state, path)
        return decoder
    stage = load_part(path, "model.decoder", UltraTexDecoderModule, "from the decoder stage (stage=decoder)")
    if (stage.codec.identity, stage.codec.background) != (codec.identity, codec.background):
        raise UserError(f"model.decoder={path} was tuned for another autoencoder or backbone than this model's.")
    return stage.model
