"""Failures that the user can put right, and the wording they share."""

import logging
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in the configuration, data or environment. Commands print it without a traceback."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the nearest choice, or all of them when none is near."""
    options = sorted(choices)
    near = get_close_matches(word, options, n=1, cutoff=0.7)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {listing(options, 40)}."


def listing(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def missing_extra(feature: str, extra: str) -> UserError:
    return UserError(f'{feature} needs the {extra} extra. In the checkout, run: pip install ".[{extra}]"')


def report_problems(problems: Sequence[str], total: int, noun: str, skip: bool) -> None:
    """Refuse a dataset with faulty examples, or with `skip` only list them."""
    if not problems:
        return
    lines = f"{len(problems):,} of {total:,} {noun} cannot be used:\n  " + listing(problems, 50, "\n  ")
    if len(problems) == total:
        raise UserError(lines)
    if not skip:
        raise UserError(f"{lines}\nMend or remove them, or add data.skip_unreadable=true to go on without them.")
    logging.getLogger(__name__).warning("%s\nGoing on without them.", lines)
