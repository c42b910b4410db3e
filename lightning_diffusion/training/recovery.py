"""Recovery from a batch that fails to load: the cache is rebuilt, another example replaces it, or all ranks stop."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from lightning_diffusion.cache.folders import restore_folders
from lightning_diffusion.cache.tensor_store import LostEntryError
from lightning_diffusion.data.stream import Batch, BatchPlan, Examples
from lightning_diffusion.errors import DataError, UserError, failed_allocation
from lightning_diffusion.files.atomic import WriteError
from lightning_diffusion.models.frozen import unloading
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.weights import frozen_networks

log = logging.getLogger(__name__)

_SUBSTITUTES = 16  # tried for one example
_ROUNDS = 100  # of cache repair, for one batch
_FINE, _SUBSTITUTED, _LOST, _FATAL = range(4)


class Failure:
    """A placeholder for a batch that failed to load. A worker's exception would reach only one rank, at any moment."""

    def __init__(self, plan: BatchPlan | None, split: int, problem: str = "") -> None:
        self.plan, self.split, self.problem = plan, split, problem


@dataclass(frozen=True)
class Substitution:
    example: str
    stand_in: str
    reason: str
    held_out: bool


def attempt(examples: Examples, plan: BatchPlan, split: int) -> Batch | Failure:
    try:
        return examples.batch(plan)
    except Exception:  # The main process tries again, and sees it for itself.
        return Failure(plan, split)


def recovered(data: Any, outcome: Any) -> Any:
    """Returns the batch, after a `Failure` by reloading it, refilling the cache or substituting examples.

    Raises `DataError` on all ranks if that fails. Every rank must call this for every batch.
    """
    for _ in range(_ROUNDS):
        state, error = _FINE, None
        made: list[Substitution] = []
        if isinstance(outcome, Failure):
            try:
                outcome = _loaded_again(data, outcome, made)
                state = _SUBSTITUTED if made else _FINE
            except Exception as failure:
                state, error = _LOST if isinstance(failure, LostEntryError) else _FATAL, failure
        if (worst := ranks.highest(state)) == _FINE:
            return outcome
        shares = ranks.gather((made if state == _SUBSTITUTED else [], error and _explained(error, data), state))
        data.substitutions += [one for theirs, _, _ in shares for one in theirs]
        problem = next(problem for _, problem, theirs in shares if theirs == worst)
        if worst == _SUBSTITUTED:
            return outcome
        if worst == _FATAL or not data.trainer:
            break
        log.warning("%s It is made again.", problem)
        _refill_cache(data)
    raise DataError(problem) from error


def _refill_cache(data: Any) -> None:
    module = data.trainer.lightning_module
    try:
        restore_folders()
        with unloading(frozen_networks(module)), ranks.in_step():
            data.fill_cache(module, data.trainer.strategy.root_device)
    except Exception as error:
        if ranks.world_size() > 1 or isinstance(error, DataError):  # The other ranks may not have failed.
            raise
        raise DataError(_explained(error, data)) from error


def _loaded_again(data: Any, failure: Failure, made: list[Substitution]) -> Batch:
    if (plan := failure.plan) is None:
        raise DataError(failure.problem)
    examples = data.splits[failure.split]
    try:
        return examples.batch(plan)
    except (UserError, OSError) as error:
        if not _is_the_examples_fault(error):
            raise
        restore_folders()  # The built-in data is in the cache.
        if not getattr(data, "skip_unreadable", False):
            return examples.batch(plan)
    rows = [
        _or_substitute(examples, *row, bool(failure.split), made) for row in zip(plan.indices, plan.keys, strict=True)
    ]
    return examples.batch(plan._replace(indices=[index for index, _ in rows], keys=[key for _, key in rows]))


def _or_substitute(
    examples: Examples, index: int, key: int, held_out: bool, made: list[Substitution]
) -> tuple[int, int]:
    """Returns the example's index and key, or a substitute's if it is unreadable.

    The choice follows from the example's position, so it is the same on any rank and after a resume.
    """
    if (reason := _fault(examples, index, key)) is None:
        return index, key
    others = examples.substitutes(index)
    for turn in range(1, _SUBSTITUTES + 1):
        other, other_key = int(others[(key + turn) % len(others)]), key ^ turn
        if _fault(examples, other, other_key) is None:
            made.append(Substitution(examples.name(index), examples.name(other), reason, held_out))
            return other, other_key
    raise DataError(f"{reason}\nNone of the examples tried in its place can be read either.")


def _fault(examples: Examples, index: int, key: int) -> str | None:
    try:
        examples.batch(BatchPlan([index], [key]))
    except (UserError, OSError) as error:
        if not _is_the_examples_fault(error):
            raise
        return str(error)
    return None


def _is_the_examples_fault(error: BaseException) -> bool:
    mendable = isinstance(error, DataError | LostEntryError | WriteError)
    return isinstance(error, UserError | OSError) and not mendable and not failed_allocation(error)


def _explained(error: BaseException, data: Any) -> str:
    if _is_the_examples_fault(error) and hasattr(data, "skip_unreadable") and not data.skip_unreadable:
        return f"{error}\nMend it, or add data.skip_unreadable=true to have other examples stand in for it."
    return str(error) if isinstance(error, UserError | OSError) else "".join(traceback.format_exception(error))
