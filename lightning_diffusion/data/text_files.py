"""Text as editors, Windows and Excel save it."""

import codecs
import json
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(data: bytes, name: object, fallback: str | None = None, *, has_key: bool = True) -> str:
    """With `\\n` line ends. Legacy code pages all accept any bytes, so one is used only when named as `fallback`.

    `has_key` says that the user can name one, with `data.encoding`.
    """
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    # UTF-16 without a mark is known by ASCII's zero bytes. A stray one is not enough: any text would pass as Chinese.
    if not encodings and 3 * data.count(0) > len(data):
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", *filter(None, [fallback])]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        except LookupError as error:
            raise UserError(f"data.encoding={fallback} is not an encoding. Try cp1252 or shift_jis.") from error
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
    other_way = ", or name it, as in data.encoding=cp1252" if has_key else ""
    cause = ", which has NUL characters" if b"\0" in data else ""
    raise UserError(f"Cannot tell the encoding of {name}{cause}. Save it as UTF-8{other_way}.")


def read_json(path: Path) -> Any:
    try:
        return json.loads(decode_text(path.read_bytes(), path, has_key=False))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
