"""Checking assets before they are used."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_diffusion.cache.fault_lists import report_problems
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.cached_map import cached_map
from lightning_diffusion.data.history import History
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.ultratex.data.assets import Asset, foreground_ratio


@dataclass(frozen=True)
class AssetCheck:
    """A check that assets have their reference images and the views of `kinds`. `decode` also opens every image."""

    kinds: Sequence[str]
    side: int
    decode: bool
    skip: bool
    ratios: Mapping[str, float] | None = None
    history: History = field(default_factory=History)

    def assets(self, assets: Sequence[Asset], origin: Path | None, part: str = "train") -> list[Asset]:
        """Returns the assets that pass, with their foreground ratios. Faulty ones are an error unless `skip` is set."""
        scope = digest("assets", str(origin and origin.absolute()), part, self.kinds, self.side, self.decode)
        _, findings = cached_map(scope, assets, lambda a: file_stamp(self._files(a)), self._inspect, "Checking assets")
        report_problems([finding for finding in findings if isinstance(finding, str)], len(assets), "assets", self.skip)
        whole = []
        for asset, finding in zip(assets, findings, strict=True):
            if isinstance(finding, bytes):
                ratio, sizes = json.loads(finding)
                ratio = ratio if self.ratios is None else self.ratios.get(asset.id, 1.0)
                whole.append(replace(asset, ratio=ratio, sizes=tuple(sizes)))
        return self.history.complete(part, whole, _row, self._restored)

    def _files(self, asset: Asset) -> list[Path]:
        return [*(path for kind in self.kinds for path in asset.files(kind)), *asset.references()]

    def _inspect(self, asset: Asset) -> bytes:
        if not asset.folder.is_dir():
            raise UserError(f"{asset.folder} does not exist")
        if missing := [path for path in self._files(asset) if not path.is_file()]:
            names = [str(p.relative_to(asset.folder) if p.is_relative_to(asset.folder) else p) for p in missing]
            raise UserError(f"{asset.folder} lacks {', '.join(names)}")
        if self.decode:
            for kind in self.kinds:
                asset.views(kind, self.side)
            for number in range(len(asset.references())):
                asset.reference(number, self.side)
        ratio = foreground_ratio(asset, self.kinds[0]) if self.decode else 1.0
        return json.dumps([ratio, [asset.files(kind)[0].stat().st_size for kind in self.kinds]]).encode()

    def _restored(self, folder: str, name: str, prompt: str, picture: str | None, *facts: Any) -> Asset:
        has_lit_front, ratio, sizes = facts
        own = Path(picture) if picture else None
        return Asset(name, Path(folder), prompt, own, has_lit_front, ratio, tuple(sizes))


def _row(asset: Asset) -> tuple[object, ...]:
    picture = asset.picture and str(asset.picture)
    return str(asset.folder), asset.id, asset.prompt, picture, asset.has_lit_front, asset.ratio, asset.sizes
