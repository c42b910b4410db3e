"""Failures that the user can put right, and the wording they share."""

import errno
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

_NO_MEMORY = r"(?i)out of memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED"


class UserError(Exception):
    """A mistake in the configuration, data or environment. Commands print it without a traceback."""


class DataError(UserError):
    """A batch could not be loaded. Every rank raises it at the same place, where the run can still be saved."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the nearest choice, or all of them when none is near."""
    options = sorted(choices)
    elsewhere = [option for option in options if option.endswith(f".{word.rpartition('.')[2]}")]  # in another section
    near = get_close_matches(word, elsewhere, cutoff=0) or get_close_matches(word, options, n=1, cutoff=0.7)
    section = word.rpartition(".")[0]
    options = [option for option in options if option.startswith(f"{section}.")] or options
    return f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {listing(options, 60)}."


def listing(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def missing_extra(feature: str, extra: str) -> UserError:
    in_checkout = (Path(__file__).parents[1] / "pyproject.toml").is_file()
    command = 'In the checkout, run: pip install -e ".' if in_checkout else 'Run: pip install "lightning-diffusion'
    return UserError(f'{feature} needs the {extra} extra. {command}[{extra}]"')


def require_extra(feature: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(feature, extra)


def newer_format(path: object, version: object, newest: int) -> UserError:
    return UserError(
        f"{path} has format version {version}, and this release reads up to version {newest}. "
        "Upgrade lightning_diffusion."
    )


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The lack of memory behind `error`, if any. Readers that catch everything would blame their file for it."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return error
        if isinstance(error, RuntimeError) and re.search(_NO_MEMORY, str(error)):
            return error
        error = error.__cause__
    return None


def failed_read(error: BaseException | None) -> OSError | None:
    """Returns the disk's or the network's failure behind `error`, if any, which says nothing of the file's content."""
    while error is not None:
        # Damage can make a reader seek to before the file's start, which is EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            return error
        error = error.__cause__ or error.__context__
    return None


def as_problem(error: UserError) -> str:
    """The line for a list of faulty examples. A lack of memory is no fault of the example, so that is raised."""
    if failed_allocation(error):
        raise error
    return str(error)
