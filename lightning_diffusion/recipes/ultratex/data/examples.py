"""Batches of assets. Examples differ in length, so each has its own tensors, under keys such as `0/target/cells`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.stream import Batch, Examples
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.recipes.ultratex.canvas import Tokens, Views
from lightning_diffusion.recipes.ultratex.codec import Codec
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, VARIANTS, Asset
from lightning_diffusion.recipes.ultratex.prompts import Place


class Part(NamedTuple):
    asset: Asset
    role: str  # target, normals or reference
    number: int = 0  # the index of the reference image


@dataclass
class ViewSettings:
    """The settings that turn an asset's images into tensors. The data module completes them before the first step."""

    side: int
    target: str = "albedo"
    degrade: bool = False
    conditions: bool = True  # The decoder stage takes the target's pixels instead.
    encoder: str | None = None  # the identity of the VAE whose latents are cached
    texts: Mapping[str, Place] = field(default_factory=dict)
    store: TensorStore = field(default_factory=lambda: TensorStore(cache_folder() / "ultratex-latents-2"))

    def views(self, part: Part) -> Views:
        if part.role == "reference":
            return part.asset.reference(part.number, self.side, self.degrade)
        return part.asset.views(self._kind(part), self.side)

    def key(self, part: Part) -> str:
        if part.role == "reference":
            stamp = file_stamp([part.asset.references()[part.number]])
            return digest(self.encoder, self.side, self.degrade, stamp)
        return digest(self.encoder, self.side, part.role, file_stamp(part.asset.files(self._kind(part))))

    def _kind(self, part: Part) -> str:
        return self.target if part.role == "target" else NORMALS


class AssetExamples(Examples):
    """The examples of some assets: four per training asset, or one per validation asset, with its first reference."""

    def __init__(self, assets: Sequence[Asset], framing: ViewSettings, held_out: bool = False) -> None:
        self.assets, self.framing, self.held_out = assets, framing, held_out
        self.indices = range(0, VARIANTS * len(assets), VARIANTS if held_out else 1)

    def name(self, index: int) -> str:
        return str(self.assets[index // VARIANTS].folder)

    def _parts(self, asset: Asset, numbers: Sequence[int]) -> list[Part]:
        parts = [Part(asset, "target")]
        if self.framing.conditions:
            parts += [Part(asset, "normals"), *(Part(asset, "reference", number) for number in numbers)]
        return parts

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        framing, tensors = self.framing, {}
        for place, (index, draw) in enumerate(zip(indices, random.uniform("reference").tolist(), strict=True)):
            asset = self.assets[index // VARIANTS]
            for part in self._parts(asset, [0 if self.held_out else asset.reference_number(index % VARIANTS, draw)]):
                fields = framing.store.read(framing.key(part)) if framing.encoder else {}
                if not (framing.encoder and framing.conditions):
                    views = framing.views(part)
                    fields.update(views._asdict(), cells=views.cells)
                tensors.update({f"{place}/{part.role}/{name}": tensor for name, tensor in fields.items()})
            if framing.conditions:
                tensors[f"{place}/text"] = framing.texts[asset.prompt].read()
        return tensors

    def cache(self, codec: Codec, device: torch.device) -> int:
        """Caches the foreground tokens of every image that an example can use. Every rank must call this.

        Returns how many entries had to be encoded.
        """
        counts = ((asset, 1 if self.held_out else len(asset.references())) for asset in self.assets)
        wanted = {self.framing.key(part): part for asset, count in counts for part in self._parts(asset, range(count))}

        def encode(job: tuple[Part, Views]) -> dict[str, Tensor]:
            tokens = tokenize(codec, job[1], device, condition=job[0].role != "target")
            return {name: tensor[None] for name, tensor in tokens._asdict().items()}

        return self.framing.store.fill(wanted, lambda part: (part, self.framing.views(part)), encode, "Encoding views")


def tokenize(codec: Codec, views: Views, device: torch.device, *, condition: bool) -> Tokens:
    placed = Views(views.pixels.to(device), views.mask.to(device))
    return codec.tokens(placed, views.cells.to(device), condition=condition)


def tokens_in(batch: Batch, place: int, role: str, codec: Codec) -> Tokens:
    """Returns the tokens of example `place` for `role`: cached ones if the batch has them, or else newly encoded."""
    name = f"{place}/{role}"
    if f"{name}/values" in batch:
        return Tokens(batch[f"{name}/values"], batch[f"{name}/cells"])
    views = Views(batch[f"{name}/pixels"], batch[f"{name}/mask"])
    return codec.tokens(views, batch[f"{name}/cells"], condition=role != "target")
