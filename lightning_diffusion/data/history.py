"""What a run remembers of its data, so that it resumes on the examples that it began with."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import numpy as np

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.splitting import Split, split_by_content
from lightning_diffusion.data.twins import ExampleHashes, as_numbers
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.folders import prefix_of

log = logging.getLogger(__name__)

_ROOT = "<root>/"

T = TypeVar("T")
Manifest = Mapping[str, Sequence[Sequence[Any]]]  # For each part of the data, a row for each example: its name first.


# Makes a split from the example count, a function that returns their hashes, `data.val_size` and `data.val_max`.
SplitRule = Callable[[int, Callable[[], ExampleHashes], float, int], Split]


class SplitRecord(TypedDict):
    """A run's train/validation split, as checkpoints store it. Its indices are valid while `examples` matches."""

    examples: str  # a hash of all examples' contents
    held_out: list[int]
    unused: list[int]  # near-duplicates of held-out examples, added to the data after the split
    train_order: list[int] | None  # None means ascending
    contents: list[str]  # the hashes of the held-out examples


def empty_split() -> SplitRecord:
    return SplitRecord(examples="", held_out=[], unused=[], train_order=None, contents=[])


class History:
    """What a resumed run knows about its data from the checkpoint.

    With its `manifest`, examples whose files have since gone bad keep their places. With its `split`, the run holds out
    what it held out then, and nothing else. A split that is `borrowed` from another run holds only if the data
    has any of its held-out examples.
    """

    def __init__(
        self,
        root: Path | None = None,
        manifest: Manifest | None = None,
        split: SplitRecord | SplitRule | None = None,
        borrowed: bool = False,
    ) -> None:
        self.earlier_split, self._borrowed, self._earlier = split, borrowed, manifest or {}
        self.split_record = empty_split()
        self._prefix = prefix_of(root.parent if root.is_file() else root) if root else _ROOT
        self._parts: dict[str, tuple[Sequence[Any], Callable[[Any], Sequence[Any]]]] = {}

    @property
    def has_manifest(self) -> bool:
        return bool(self._earlier)

    def split(self, count: int, hashes: Callable[[], ExampleHashes], size: float, limit: int) -> Split:
        """Returns the training and validation indices, and keeps them in `split_record`."""
        hashes, earlier = cache(hashes), self.earlier_split
        if self._borrowed and isinstance(earlier, dict) and not (earlier["contents"] and _found(earlier, hashes())):
            earlier = None
        if callable(earlier):
            train, held = earlier(count, hashes, size, limit)
        elif earlier and earlier["contents"]:
            train, held = _recalled(earlier, hashes())
        elif size and not earlier:
            train, held = split_by_content(hashes(), size, limit)
        else:
            train, held = np.arange(count), np.arange(0)
        if not len(train):
            raise UserError("Only examples that this run holds out are left. Restore the others, or start a new run.")
        if len(held):
            self.split_record = _recorded(train, held, hashes())
        return train, held

    def complete(
        self, part: str, examples: list[T], describe: Callable[[T], Sequence[Any]], restore: Callable[..., T]
    ) -> list[T]:
        """Returns `examples` with the lost or changed ones put back in their places, and records them for `manifest`.

        `describe` turns an example into a manifest row, and `restore` builds an example from that row's values.
        """
        if earlier := self._earlier.get(part):
            present = [json.dumps(describe(example)) for example in examples]
            rows, unchanged = [[self._located(name), *rest] for name, *rest in earlier], set(present)
            lost = [(place, row) for place, row in enumerate(rows) if json.dumps(row) not in unchanged]
            if 0 < 2 * len(lost) <= len(earlier):  # If more than half differ, it is another dataset.
                names, known = {row[0] for _, row in lost}, set(map(json.dumps, rows))
                pairs = zip(examples, present, strict=True)
                examples = [one for one, text in pairs if text in known or describe(one)[0] not in names]
                for place, row in lost:
                    examples.insert(place, restore(*row))
                log.warning(
                    "These are lost or changed, but keep their places in the run, and others stand in for them where "
                    'needed: %s. "allow_changes=[data.root]" would drop them and reshuffle the rest.',
                    fault_list([row[0] for _, row in lost]),
                )
        self._parts[part] = examples, describe
        return examples

    def _located(self, name: str) -> str:
        """Returns the path of a manifest's entry. The run may have moved between Windows and another system."""
        if not name.startswith(_ROOT):
            return name
        return self._prefix + name.removeprefix(_ROOT).replace("/", os.sep)

    def manifest(self) -> Manifest:
        """Returns a row for each example of each part, with paths made relative to the dataset's root."""
        return {
            part: [
                [name.replace(self._prefix, _ROOT, 1).replace(os.sep, "/"), *rest]
                for name, *rest in map(describe, examples)
            ]
            for part, (examples, describe) in self._parts.items()
        }


def _recorded(train: np.ndarray, held: np.ndarray, hashes: ExampleHashes) -> SplitRecord:
    return SplitRecord(
        examples=digest(hashes.content),
        held_out=held.tolist(),
        unused=np.setdiff1d(np.arange(len(hashes)), np.concatenate([train, held])).tolist(),
        train_order=None if (np.diff(train) > 0).all() else train.tolist(),
        contents=[f"{content:016x}" for content in hashes.content[held].tolist()],
    )


def _found(record: SplitRecord, hashes: ExampleHashes) -> list[int]:
    """Returns the current indices of the examples that `record` held out."""
    contents = as_numbers(dict.fromkeys(record["contents"]))
    return [index for content in contents for index in hashes.copies_of(content).tolist()]


def _recalled(record: SplitRecord, hashes: ExampleHashes) -> Split:
    """Rebuilds a recorded split. If the data has changed, finds the held-out examples by their content hashes."""
    if record["examples"] == digest(hashes.content):
        held, unused, order = record["held_out"], record["unused"], record["train_order"]
    else:
        held, order = _found(record, hashes), None
        unused = [twin for index in held for twin in hashes.twins_of(index).tolist()]
    train = np.setdiff1d(np.arange(len(hashes)), held + unused) if order is None else np.array(order)
    return train, np.array(held, np.int64)
