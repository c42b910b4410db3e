"""TOML, in which kohya's scripts keep their datasets, prompts and training settings."""

import re
import tomllib
from typing import Any

from lightning_diffusion.errors import UserError

_MAX_KEY_PARTS = 32
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_KEY_PARTS}}}""")


def parse_toml(text: str, name: object) -> dict[str, Any]:
    if _LONG_KEY.search(text):  # The parser's time grows with the square of a key's parts.
        raise UserError(f"{name} has a key of more than {_MAX_KEY_PARTS} parts, which is the limit.")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{name} is not valid TOML: {error}. A path with backslashes needs 'single' quotes.") from error
