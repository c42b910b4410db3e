"""The data module of both UltraTex stages."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.config.build import Fraction
from lightning_diffusion.data.stream import Examples, Order
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import open_rgba
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.ultratex.backbones import BackboneName
from lightning_diffusion.recipes.ultratex.canvas import TOKEN_SIDE, check_resolution
from lightning_diffusion.recipes.ultratex.codec import Codec
from lightning_diffusion.recipes.ultratex.data import manifests
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, Asset
from lightning_diffusion.recipes.ultratex.data.checking import AssetCheck
from lightning_diffusion.recipes.ultratex.data.examples import AssetExamples, ViewSettings
from lightning_diffusion.recipes.ultratex.data.order import LengthOrder
from lightning_diffusion.recipes.ultratex.data.prepare import prepare_assets
from lightning_diffusion.recipes.ultratex.data.rendered import built_in_assets
from lightning_diffusion.recipes.ultratex.data.token_counts import counted, covering, shaped_batch
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from lightning_diffusion.training.datamodule import DiffusionData

log = logging.getLogger(__name__)


class UltraTexData(DiffusionData):
    """Reads rendered assets for either stage.

    Args:
        root: A folder of assets, or a manifest; by default generated shapes.
        manifest: The training manifest; by default `train.json` in `root`, or else all of its subfolders.
        val_manifest: The validation manifest; by default `eval.json` in `root`.
        foreground_ratios: A file of the share of pixels that each asset covers; by default `foreground_ratios.json`.
        batch_size: The examples on each device.
        num_workers: The data loader's processes.
        resolution: The side of one view in pixels: a multiple of 16, up to 4,096.
        target: What the model paints: `albedo` or `roughness_metallic`.
        degrade: Resizes reference images to 512 px and back.
        length_aware: Batches assets of similar foreground ratio, so that ranks finish a step together.
        cache_latents: Encodes every image once, and caches its foreground tokens.
        check_pictures: Opens every image before the first step; with false, only their presence is checked.
        skip_unreadable: Lists faulty assets and trains without them.
        val_size: How much to hold out, as a fraction or a count; by default a fifth, and at most 32 assets.
        val_max: The most validation assets taken by a fraction, or from a validation manifest.
    """

    free_keys = (*DiffusionData.free_keys, "manifest", "val_manifest", "foreground_ratios")

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        manifest: Path | None = None,
        val_manifest: Path | None = None,
        foreground_ratios: Path | None = None,
        batch_size: PositiveInt = 1,
        num_workers: NonNegativeInt = 0,
        resolution: PositiveInt = 64,
        target: Literal["albedo", "roughness_metallic"] = "albedo",
        degrade: bool = False,
        length_aware: bool = True,
        cache_latents: bool = True,
        check_pictures: bool = True,
        skip_unreadable: bool = False,
        val_size: NonNegativeFloat | None = None,
        val_max: PositiveInt | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(root or manifest, batch_size, num_workers, seed)
        check_resolution(resolution, "data.resolution")
        self.manifest, self.val_manifest, self.foreground_ratios = manifest, val_manifest, foreground_ratios
        self.framing = ViewSettings(resolution, target, degrade)
        self.length_aware, self.cache_latents, self.val_size = length_aware, cache_latents, val_size
        self.check_pictures, self.skip_unreadable, self.val_max = check_pictures, skip_unreadable, val_max
        self._coverage: tuple[float, float] | None = None

    @cached_property
    def assets(self) -> tuple[list[Asset], list[Asset]]:
        """The training assets and the validation assets."""
        root = self.root or built_in_assets(self.framing.side)
        folder = root if root.is_dir() else None
        if self.manifest:
            if not root.exists():
                raise UserError(f"{root} does not exist.")
            train, held_out = manifests.read_manifest(self.manifest, folder), None
        else:
            train, held_out = manifests.find_assets(root, "data.root")
        beside = [path for path in (place / manifests.EVAL for place in self._beside) if path.is_file()]
        named = self.manifest or root
        if val_manifest := self.val_manifest or next((path for path in beside if not path.samefile(named)), None):
            held_out = manifests.read_manifest(val_manifest, folder)
            ids = {asset.id for asset in held_out}
            train = [asset for asset in train if asset.id not in ids]
        if not train:
            raise UserError(f"{self.manifest or root} has no assets to train on.")
        if self.val_size is not None and held_out and not self.val_manifest:
            train, held_out = sorted(train + held_out, key=lambda asset: asset.id), None
        train = self.checked(train)
        if held_out:
            return train, self.checked(held_out[: self.val_max], "val")
        if self.root is None:
            return manifests.reserve(train, self.val_size, self.val_max)
        size, limit = self.val_size, self.val_max or len(train)
        if size is None:
            size, limit = 0.2 if len(train) >= 5 else 0, min(32, limit)
        sides = self.hold_out(len(train), lambda: ExampleHashes.of([digest(asset.id) for asset in train]), size, limit)
        kept, held = ([train[index] for index in indices] for indices in sides)
        return kept, held

    @property
    def _beside(self) -> list[Path]:
        """The folders that may hold the dataset's validation manifest, foreground ratios and text cache."""
        return [path if path.is_dir() else path.parent for path in (self.manifest, self.root) if path]

    @cached_property
    def _ratios(self) -> dict[str, float] | None:
        found = filter(Path.is_file, (folder / manifests.RATIOS for folder in self._beside))
        path = self.foreground_ratios or next(found, None)
        return manifests.read_ratios(path) if path else None

    def checked(self, assets: Sequence[Asset], part: str = "train") -> list[Asset]:
        kinds, side = (self.framing.target, NORMALS), self.framing.side
        check = AssetCheck(kinds, side, self.check_pictures, self.skip_unreadable, self._ratios, self.history)
        return check.assets(assets, self.root, part)

    def open(self) -> tuple[Examples, Examples | None]:
        train, held_out = self.assets
        return AssetExamples(train, self.framing), AssetExamples(held_out, self.framing, True) if held_out else None

    def order(self, global_batch: int, start: int) -> Order:
        if not self.length_aware:
            return super().order(global_batch, start)
        return LengthOrder([asset.ratio for asset in self.assets[0]], self.seed, global_batch, start)

    @property
    def validation_batch_size(self) -> int:
        """The validation batch size. It is 1, as each example is a forward pass and sharded ranks need equally many."""
        return 1

    def summary(self) -> str:
        train, held_out = self.assets
        found = f"{len(train):,} training and {len(held_out):,} held-out assets"
        if self.root is None:
            return f"Using generated shapes ({found}). Add data.root=<folder from `prepare`> to train on your meshes."
        notes = [f"Using {self.root}: {found} at {self.framing.side} px."]
        with suppress(UserError):  # The first asset's files may have been lost during the run.
            if (side := open_rgba(train[0].files(NORMALS)[0]).width) < self.framing.side:
                notes.append(f"Their views have only {side} px, and are enlarged.")
        if self.length_aware and self._ratios is None and not self.check_pictures:
            notes.append(f"Without {manifests.RATIOS} or data.check_pictures=true, steps are not balanced by length.")
        if unlit := sum(not asset.has_lit_front and not asset.picture for asset in train):
            notes.append(f"{unlit:,} lack render_*/000.webp, so their fourth example takes render_ref_0.")
        return " ".join(notes)

    def fingerprint(self) -> str:
        """Returns a hash of the training assets' ids, prompts, foreground ratios and front views' file sizes.

        The images are not hashed, since reading terabytes would delay every launch.
        """
        train = self.assets[0]
        marks = [(a.id, a.prompt, round(a.ratio, 4), list(a.sizes) if self.root else []) for a in train]
        return f"{len(train):,} assets at {self.framing.side} px with fingerprint {digest(marks)[:12]}"

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {**configured, "resolution": self.framing.side}

    def assume(self, coverage: tuple[Fraction, Fraction]) -> None:  # type: ignore[override]
        self._coverage = coverage

    def extreme_batches(self, module: Any) -> list[Mapping[str, Tensor]]:
        self.framing.conditions = module.prompts is not None
        if self._coverage:
            least, most = (covering(share, self.framing.side) for share in self._coverage)
        else:
            least, most = (counted(pick(self.assets[0], key=lambda a: a.ratio), self.framing) for pick in (min, max))
            if self._ratios is None and not self.check_pictures:
                log.warning("The assets' sizes are unknown, so this is for one that fills its views.")
                most = covering(1, self.framing.side)
        counts = [most, least] if least != most else [most]
        if sum(least.values()) < (whole := module.longest_whole_asset() or 0) < sum(most.values()):
            counts.append({role: count * whole // sum(most.values()) for role, count in most.items()})
        text = module.prompts and module.prompts.embed("", torch.device("cpu"))
        width = module.codec.token_width if self.cache_latents else None
        return [shaped_batch(tokens, self.framing, self.batch_size, width, text) for tokens in counts]

    def cache_bytes(self, module: Any) -> int:
        if not self.cache_latents:
            return 0
        views = [
            (asset, 12 + len(asset.references()) if module.prompts else 6) for part in self.assets for asset in part
        ]
        tokens = sum(asset.ratio * count for asset, count in views) * (self.framing.side // TOKEN_SIDE) ** 2
        return round(tokens * module.codec.token_width * 4)

    def fill_cache(self, module: Any, device: torch.device) -> None:
        self.encode_with(module.codec, module.prompts, device)

    def encode_with(self, codec: Codec, prompts: Prompts | None, device: torch.device) -> None:
        """Fills the text and latent caches. Without `prompts`, batches are made for the decoder stage."""
        self.framing.conditions = prompts is not None
        if prompts:
            for folder in self._beside:
                prompts.consider(folder)
            self.framing.texts = prompts.places({asset.prompt for split in self.assets for asset in split}, device)
        if self.cache_latents:
            self.framing.encoder = codec.identity
            if count := sum(cast(AssetExamples, split).cache(codec, device) for split in self.splits if split):
                log.info("Encoded %s pictures and canvases into %s", f"{count:,}", self.framing.store.folder)
            self.refuse_unreadable(list(self.framing.store.unreadable.values()))

    @classmethod
    def prepare_dataset(  # type: ignore[override]
        cls,
        source: Path,
        out: Path,
        device: torch.device,
        *,
        resolution: PositiveInt = 512,
        val_size: NonNegativeFloat | None = None,
        skip_unreadable: bool = False,
        num_workers: NonNegativeInt | None = None,
        backbone: BackboneName = "qwen21",
        pretrained: str = MINIATURE,
    ) -> None:
        check_resolution(resolution, "data.resolution")
        prompts = Prompts(backbone, pretrained)
        prepare_assets(
            source, out, device, prompts, side=resolution, val_size=val_size, skip=skip_unreadable, threads=num_workers
        )
