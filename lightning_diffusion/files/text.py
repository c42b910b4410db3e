"""Reading text and JSON files in the encodings that editors, Windows and Excel use."""

import codecs
import json
import logging
import re
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from lightning_diffusion.errors import UserError

MAX_JSON_BYTES = 2**30

_EMPTY_FILES = (
    b"",
    codecs.BOM_UTF8,
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
    codecs.BOM_UTF32_LE,
    codecs.BOM_UTF32_BE,
)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19\x1b]")  # No text has these, but UTF-8 would let them pass.

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode_text(data: bytes, name: object, encoding: str | None = None, *, remedy: str = "") -> str:
    """Decodes by a byte-order mark, else as UTF-8, else as `encoding`, and makes all line ends `\\n`.

    The `encoding` "any" accepts UnicodeDammit's guess, for formats in which a wrong guess garbles only labels.
    """
    if data in _EMPTY_FILES:  # The library finds no encoding in these.
        return ""
    named = [encoding] if encoding and encoding != "any" else []
    unfit = ["utf-8"] if encoding != "any" and _CONTROL_BYTES.search(data) else []
    decoded = UnicodeDammit(data, user_encodings=["utf-8", *named], exclude_encodings=unfit)
    # UnicodeDammit falls back to guessing, but a guess could turn a caption into mojibake.
    allowed = (decoded.detector.sniffed_encoding or "utf-8", *map(str.lower, named))
    is_sure = decoded.original_encoding in allowed and not decoded.contains_replacement_characters
    text = decoded.unicode_markup or ""
    if not (is_sure or encoding == "any") or "\0" in text:
        cause = ", which has NUL characters" if b"\0" in data else ""
        raise UserError(f"Cannot tell the encoding of {name}{cause}. Save it as UTF-8{remedy}.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise UserError(f"data.encoding={encoding} is not an encoding. Try cp1252 or shift_jis.") from error


def check_size(size: int, limit: int, name: object) -> None:
    if size > limit:
        raise UserError(f"{name} is larger than the limit of {limit >> 20:,} MB for such a file.")


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the content of a file of at most `limit` bytes."""
    try:
        check_size(path.stat().st_size, limit, path)
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path, MAX_JSON_BYTES), path)


def parse_json(data: bytes, name: object) -> Any:
    try:
        return json.loads(decode_text(data, name))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from error
