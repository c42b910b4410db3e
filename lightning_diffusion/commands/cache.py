"""`cache`: what the cache holds, and deleting what has not been used for a while."""

import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import date

from lightning_diffusion.cache.contents import KINDS, Entry, cache_entries
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.verbs import CacheConfig
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.disk import free_bytes, spelled_size
from lightning_diffusion.files.partial import discard, remove_abandoned_files

_USUAL_DAYS = 30


def run(composed: Composed) -> None:
    request, entries = CacheConfig.parse(composed), list(cache_entries())
    if not request.prune and (request.unused_days, request.max_gb) != (None, None):
        raise UserError("unused_days and max_gb say what to delete, so they need prune=true.")
    if request.prune:
        for folder in {entry.path.parent for entry in entries}:
            remove_abandoned_files(folder)
        chosen = _to_prune(entries, request)
        for entry in chosen:
            discard(entry.path)
        entries = [entry for entry in entries if entry.path.exists()]
        deleted = [entry for entry in chosen if not entry.path.exists()]
        print(f"Deleted {len(deleted):,} entries, which took {spelled_size(sum(entry.size for entry in deleted))}.")
        if len(deleted) < len(chosen):
            print(f"{len(chosen) - len(deleted):,} more could not be deleted. They may be another user's.")
    print(_table(entries))


def _to_prune(entries: Sequence[Entry], request: CacheConfig) -> list[Entry]:
    """Returns the entries that are too old, and then the least recently used until the rest is small enough."""
    days = _USUAL_DAYS if (request.unused_days, request.max_gb) == (None, None) else request.unused_days
    size, chosen = sum(entry.size for entry in entries), []
    for entry in sorted(entries, key=lambda entry: entry.used):
        is_old = days is not None and time.time() - entry.used >= days * 86400
        if is_old or (request.max_gb is not None and size > request.max_gb * 1e9):
            chosen.append(entry)
            size -= entry.size
    return chosen


def _table(entries: Sequence[Entry]) -> str:
    groups = defaultdict(list)
    for entry in entries:
        groups[KINDS[entry.kind]].append(entry)
    sizes = {content: sum(entry.size for entry in group) for content, group in groups.items()}
    total, free = spelled_size(sum(sizes.values())), spelled_size(free_bytes(cache_folder()))
    lines = [f"{cache_folder()} holds {total}, and its disk has {free} free."]
    for content in sorted(sizes, key=sizes.__getitem__, reverse=True):
        last = date.fromtimestamp(max(entry.used for entry in groups[content]))
        lines.append(f"  {spelled_size(sizes[content]):>8}  last used {last}  {content}")
    return "\n".join(lines)
