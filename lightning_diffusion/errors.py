"""Errors that the user can fix, and helpers for their messages."""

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
    """A failure to load a batch. Every rank raises it at the same step, so a checkpoint can still be saved."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest of `choices`, or lists them if none is close."""
    options = sorted(choices)
    elsewhere = [option for option in options if option.endswith(f".{word.rpartition('.')[2]}")]  # in another section
    near = get_close_matches(word, elsewhere, cutoff=0) or get_close_matches(word, options, n=1, cutoff=0.7)
    section = word.rpartition(".")[0]
    options = [option for option in options if option.startswith(f"{section}.")] or options
    return f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {listing(options, 60)}."


def listing(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """Joins the first `limit` items, followed by a count of the rest."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's exception, or its type's name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def missing_extra(feature: str, extra: str) -> UserError:
    """Returns the error that tells the user how to install an optional extra."""
    in_checkout = (Path(__file__).parents[1] / "pyproject.toml").is_file()
    command = 'In the checkout, run: pip install -e ".' if in_checkout else 'Run: pip install "lightning-diffusion'
    return UserError(f'{feature} needs the {extra} extra. {command}[{extra}]"')


def require_extra(feature: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(feature, extra)


def newer_format(path: object, version: object, newest: int) -> UserError:
    """Returns the error for a file whose format version is too new to read."""
    return UserError(
        f"{path} has format version {version}, and this release reads up to version {newest}. "
        "Upgrade lightning_diffusion."
    )


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """Returns the out-of-memory error behind `error`, if any. A reader that catches everything blames its file."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return error
        if isinstance(error, RuntimeError) and re.search(_NO_MEMORY, str(error)):
            return error
        error = error.__cause__
    return None


def failed_read(error: BaseException | None) -> OSError | None:
    """Returns the disk or network error behind `error`, if any. Such an error does not mean the file is damaged."""
    while error is not None:
        # Damage can make a reader seek to before the file's start, which is EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            return error
        error = error.__cause__ or error.__context__
    return None


def as_problem(error: UserError) -> str:
    """Returns `error` as a line for a list of faulty examples. Raises it instead if memory ran out."""
    if failed_allocation(error):
        raise error
    return str(error)
