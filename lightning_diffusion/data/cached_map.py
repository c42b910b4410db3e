"""Applying a function to many files or texts, with the results cached on disk."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

from lightning_diffusion.cache.packs import Packs
from lightning_diffusion.errors import UserError, as_problem
from lightning_diffusion.files.atomic import WriteError
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

T = TypeVar("T")
Finding = bytes | str  # the result (bytes), or an error message (str)


def cached_map(
    scope: str,
    things: Sequence[T],
    stamp: Callable[[T], str],
    inspect: Callable[[T], bytes],
    title: str,
    threads: int | None = None,
) -> tuple[list[str], list[Finding]]:
    """Returns each thing's `stamp`, a hash that changes whenever it may have, and its cached result of `inspect`.

    A thing that fails gets an error message as its result. Results are cached as they come, so an interrupted call
    resumes, and ranks that call this together divide the work. `scope` is a hash of what is inspected and how.
    """
    rank, count = (ranks.rank(), ranks.world_size()) if ranks.are_in_step() else (0, 1)
    packs, mine = Packs(cache_folder() / "checks-3" / scope), things[rank::count]
    known: dict[str, Finding] = {**packs.everything()}
    stamps, cached = list(map(stamp, mine)), len(known)
    unknown = {key: thing for key, thing in zip(stamps, mine, strict=True) if key not in known}
    known.update(_inspected(unknown, inspect, packs, title, threads))
    findings = [known[key] for key in stamps]
    if count > 1:
        shares = ranks.gather((len(things), stamps, findings))
        if len({total for total, _, _ in shares}) > 1:
            raise UserError("The ranks see different data. Put it on a disk that all nodes share, and leave it alone.")
        stamps, findings = [""] * len(things), [""] * len(things)
        for other, (_, their_stamps, their_findings) in enumerate(shares):
            stamps[other::count], findings[other::count] = their_stamps, their_findings
    if not rank:
        packs.tidy(keep=set(stamps) if cached > 2 * len(stamps) + 1000 else None)
    return stamps, findings


def cached_map_or_raise(
    scope: str, things: Sequence[T], stamp: Callable[[T], str], inspect: Callable[[T], bytes], title: str
) -> list[bytes]:
    """Returns the results of `cached_map` run in one thread, and raises the first error among them."""
    _, findings = cached_map(scope, things, stamp, inspect, title, threads=1)
    if problem := next((finding for finding in findings if isinstance(finding, str)), None):
        raise UserError(problem)
    return cast(list[bytes], findings)


def attempt(inspect: Callable[[T], bytes], thing: T) -> Finding:
    """Returns `inspect(thing)`, or the message of the `UserError` that it raises."""
    try:
        return inspect(thing)
    except UserError as error:
        return as_problem(error)


def _inspected(
    things: dict[str, T], inspect: Callable[[T], bytes], packs: Packs, title: str, threads: int | None
) -> dict[str, Finding]:
    findings: dict[str, Finding] = {}
    results = zip(things, map_in_threads(partial(attempt, inspect), list(things.values()), title, threads), strict=True)
    try:
        with packs.adding() as add:
            for key, finding in results:
                findings[key] = finding
                if isinstance(finding, bytes):  # Errors are not cached, since the network may have caused them.
                    add(key, finding)
    except WriteError as error:
        log.warning("Going on without a cache. %s", error)
        findings.update(results)
    return findings
