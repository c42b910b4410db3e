"""Short notes that commands keep in the user's private cache. If one is lost, the user is asked for its value."""

import os
from contextlib import suppress

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.cache_location import private_cache


def write_note(topic: str, text: str) -> None:
    if read_note(topic) != text:
        with suppress(UserError), atomic_file(private_cache("notes") / digest(topic), durable=False) as file:
            file.write(os.fsencode(text))


def read_note(topic: str) -> str | None:
    with suppress(OSError, UserError):
        return os.fsdecode((private_cache("notes") / digest(topic)).read_bytes())
    return None
