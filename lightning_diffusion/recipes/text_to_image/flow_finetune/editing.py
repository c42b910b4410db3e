"""Editing a dataset's own examples, to show and to score the results beside the truth."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.config.build import build
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.errors import DataError, UserError
from lightning_diffusion.files.images import make_table
from lightning_diffusion.recipes.text_to_image.flow_finetune.datamodule import FlowFinetuneData
from lightning_diffusion.recipes.text_to_image.flow_finetune.sampling import FlowTextSampling, PreparedEdit
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar

MAX_PREVIEWS = 8


class Edit(NamedTuple):
    sampling: PreparedEdit
    truth: Tensor

    @property
    def references(self) -> list[Tensor]:
        return list(map(torch.from_numpy, self.sampling.pixels))

    def errors(self, result: Tensor) -> Tensor:
        """Returns the mean squared errors of the result, and of the reference that is nearest to the truth."""
        truth = self.truth.float()
        unchanged = (functional.interpolate(one[None].float(), truth.shape[1:], mode="area") for one in self.references)
        error = (result.cpu() - truth).square().mean()
        return torch.stack([error, min((reference - truth).square().mean() for reference in unchanged)])


def edits_of(items: Iterable[Item], data: FlowFinetuneData, options: FlowTextSampling) -> Iterator[Edit]:
    """Yields each example as training sees it, under its first instruction."""
    for item in items:
        framing, (width, height) = item.transform.framing if item.transform else data.framing, item.bucket
        try:
            pixels = [item.reference_pixels(number, framing) for number in range(len(item.references))]
            truth = torch.from_numpy(framing.frame(item.image(), item.bucket))
        except UserError as error:
            raise DataError(str(error)) from error
        yield Edit(PreparedEdit.of(options, pixels, prompt=str(item.captions[0]), width=width, height=height), truth)


def _edited_items(data: FlowFinetuneData, split: int) -> list[Item]:
    return [item for item in getattr(data.splits[split], "items", ()) if item.references]


def preview_edits(data: FlowFinetuneData, options: FlowTextSampling, count: int = MAX_PREVIEWS) -> list[Edit]:
    """Returns the first held-out examples, or training examples if none is held out."""
    items = _edited_items(data, 1) or _edited_items(data, 0)
    return list(edits_of(items[: min(count, MAX_PREVIEWS)], data, options))


def previews(module: Any, count: int) -> dict[str, Any]:
    """Returns a row of references, result and truth for each preview. Every rank draws them all."""
    data, rows, errors = module.run.data, [], torch.zeros(2)
    edits = preview_edits(data, module.preview_sampling(), count)
    with progress_bar("Previews", len(edits), leave=False) as bar:
        for seed, edit in enumerate(edits):
            result = module.decode(module.generate([seed], edit.sampling))[0].cpu()
            rows.append([*edit.references, result, edit.truth])
            errors += edit.errors(result)
            bar.update()
    score = {"edit_error": float(errors[0] / errors[1])} if errors[1] and _edited_items(data, 1) else {}
    return {"edits": make_table(rows), **score}


def scored_edits(module: Any, dataset: Path | None, options: FlowTextSampling) -> Iterator[Edit]:
    """Yields the edits of another `dataset`, or else the run's held-out ones."""
    side = {"resolution": module.run.config.data.get("resolution") or module.hparams.resolution}
    if dataset is None:
        data = module.run.reopen_data(FlowFinetuneData, **side)
    else:
        kept = {**module.run.config.data, "_target_": "lightning_diffusion.FlowFinetuneData"}
        data = build({**kept, **side, "root": dataset, "reference_root": None}, FlowFinetuneData, "data")
    data.suit(module.family)
    items = [item for item in (data.items[0] + data.items[1]) if item.references] if dataset else _edited_items(data, 1)
    if not items:
        where = f"reference={dataset} has no editing pairs" if dataset else "The run holds out no editing pairs"
        raise UserError(f"{where}. Give reference=<a table or a TOML file of pairs>.")
    return edits_of(items, data, options)


def score(module: Any, edits: Sequence[Edit], seeds: Sequence[int]) -> dict[str, Any]:
    """Returns the results' error against the truth, divided by that of returning the reference unchanged."""

    def errors_of(numbers: Sequence[int]) -> Tensor:
        edit = edits[numbers[0]]
        return torch.stack([edit.errors(module.pictures([seed], edit.sampling)[0]) for seed in seeds]).mean(0)[None]

    rows = []
    with progress_bar("Editing", len(edits)) as bar:
        for batch in ranks.map_batches(errors_of, range(len(edits)), 1):
            rows.append(batch)
            bar.update(len(batch))
    error, unchanged = (torch.cat(rows).mean(0) / 255**2).tolist()
    ratio = error / unchanged if unchanged else None
    return {"edit_error": ratio, "mse": error, "mse_unchanged": unchanged, "count": len(edits)}
