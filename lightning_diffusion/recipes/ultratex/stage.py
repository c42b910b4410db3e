"""The base of the transformer and decoder stages, which share a VAE and are scored on an asset's six views."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.config.sections import Section
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.ultratex.canvas import check_resolution
from lightning_diffusion.recipes.ultratex.codec import Codec
from lightning_diffusion.recipes.ultratex.data.assets import Asset
from lightning_diffusion.recipes.ultratex.data.examples import ViewSettings
from lightning_diffusion.recipes.ultratex.data.manifests import find_assets
from lightning_diffusion.recipes.ultratex.datamodule import UltraTexData
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from lightning_diffusion.recipes.ultratex.sheets import asset_sheet, foreground_psnr
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.module import DiffusionModule

_KNOWN_ASSETS = 256
_PREVIEW_SIDE = 256  # of a view, at most


class StageDefaults(RecipeDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        return [] if model.pretrained == MINIATURE else ["ultratex"]

    def toy_advice(self, module: Any) -> str | None:
        return "Add model.pretrained=<hub id or folder>." if module.hparams.pretrained == MINIATURE else None


class Stage(DiffusionModule):
    defaults = StageDefaults()
    exported_data_keys = ("target", "degrade")
    preview_scores = ("psnr",)

    prompts: Prompts | None = None

    def __init__(self, backbone: str, pretrained: str, autoencoder: str | None, resolution: int) -> None:
        super().__init__()
        check_resolution(resolution, "model.resolution")
        self.codec, self.side = Codec(backbone, pretrained, autoencoder), resolution

    @abstractmethod
    def views_of(self, asset: Asset, framing: ViewSettings, seed: int, sampling: Any) -> Tensor:
        """Returns the stage's six views of an asset, as uint8 (6, 3, R, R) on the CPU."""

    @abstractmethod
    def baselines(
        self,
        framing: ViewSettings,
        known: Sequence[Asset],
        assets: Sequence[Asset],
        seeds: Sequence[int],
        sampling: Any,
    ) -> dict[str, float]:
        """Returns baseline scores to compare the PSNR on `assets` with. `known` are some training assets."""

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        if self.hparams.autoencoder:
            return {"model.autoencoder/vae": self.codec.weights_hash}
        return {} if self.hparams.pretrained == MINIATURE else {"model.pretrained/vae": self.codec.weights_hash}

    def sampling_for(self, assets: Sequence[Asset]) -> Any:
        """Returns sampling options shared by all previews, as sharded ranks must make equally many forward passes."""
        return self.sampling()

    def longest_whole_asset(self) -> int | None:
        """Returns the most image tokens that run unchunked. Such an asset may take more memory than any longer one."""
        return None

    def sample_batch_size(self, sampling: Any) -> int:
        return 1

    def check_batch(self, tensors: Mapping[str, Tensor]) -> int:
        return sum(name.endswith("/target/cells") for name in tensors)

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor | float]:
        data: UltraTexData = self.run.data
        (train, held_out), framing = data.assets, data.framing
        assets = (held_out or train)[:count]
        sampling = self.sampling_for(assets)

        def judge(asset: Asset) -> tuple[float, Tensor]:
            result = self.views_of(asset, framing, 0, sampling)
            sheet = asset_sheet(asset, result, framing.target, framing.degrade).float()
            shrunk = functional.avg_pool2d(sheet, -(-self.side // _PREVIEW_SIDE)).round().byte()
            return foreground_psnr(result, asset.views(framing.target, self.side)), shrunk

        scores, sheets = zip(*ranks.map_items(judge, assets), strict=True)
        return {"sheets": torch.cat(sheets, 1), **({"psnr": fmean(scores)} if held_out else {})}

    def measure(self, reference: Path | None, sampling: Any, seeds: Sequence[int]) -> dict[str, Any]:
        if reference is not None:
            stored = self.run.config.data
            kept = {key: stored[key] for key in ("target", "degrade", "skip_unreadable") if key in stored}
            data = UltraTexData(reference, resolution=self.side, **kept)
            every, held_out = find_assets(reference, "reference")
            known, assets = data.checked(every[:_KNOWN_ASSETS]), data.checked(held_out or every)
        else:
            data = self.run.reopen_data(UltraTexData)
            known, assets = data.assets[0][:_KNOWN_ASSETS], data.assets[1]
        if not assets:
            raise UserError("There are no held-out assets. Give reference=<folder or manifest of assets>.")
        score = self.mean_psnr(
            lambda asset, seed: self.views_of(asset, data.framing, seed, sampling), assets, seeds, data.framing
        )
        return {
            "psnr": score,
            **self.baselines(data.framing, known, assets, seeds, sampling),
            "count": len(assets) * len(seeds),
        }

    def mean_psnr(
        self,
        paint: Callable[[Asset, int], Tensor],
        assets: Sequence[Asset],
        seeds: Sequence[int],
        framing: ViewSettings,
    ) -> float:
        def score(job: tuple[Asset, int]) -> float:
            return foreground_psnr(paint(*job), job[0].views(framing.target, self.side))

        return fmean(ranks.map_items(score, [(asset, seed) for asset in assets for seed in seeds], "Scoring"))
