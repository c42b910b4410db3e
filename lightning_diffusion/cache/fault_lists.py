"""Lists of faulty files for error messages and warnings."""

import logging
from collections.abc import Sequence

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.cache_location import private_cache

log = logging.getLogger(__name__)


def fault_list(lines: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    """Joins the first `limit` lines for a message. If there are more, writes all to a file and adds its path."""
    shown = listing(lines, limit, separator)
    if len(lines) <= limit:
        return shown
    text = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
    try:
        path = private_cache("lists") / f"{digest(text)[:12]}.txt"
        with atomic_file(path, durable=False) as file:
            file.write(text)
    except UserError as error:
        return f"{shown} ({error})"
    return f"{shown} (all are in {path})"


def report_problems(problems: Sequence[str], total: int, noun: str, skip: bool) -> None:
    """Refuses a dataset with faulty examples. With `skip`, only warns of them, unless all are faulty."""
    if not problems:
        return
    lines = f"{len(problems):,} of {total:,} {noun} cannot be used:\n  " + fault_list(problems, 50, "\n  ")
    if len(problems) == total:
        raise UserError(lines)
    if not skip:
        raise UserError(f"{lines}\nMend or remove them, or add data.skip_unreadable=true to go on without them.")
    log.warning("%s\nGoing on without them.", lines)
