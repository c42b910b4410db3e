"""Reading PNG files whose metadata Pillow refuses because it is large or damaged."""

import io
import zlib
from contextlib import suppress
from typing import IO

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_NEEDED = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_MAX_PROFILE_BYTES = 2**25


def without_metadata(file: IO[bytes]) -> tuple[io.BytesIO, bytes | None]:
    """Returns a copy of the PNG with only its pixel and EXIF chunks, and separately its ICC profile."""
    file.seek(len(SIGNATURE))
    kept, profile = [SIGNATURE], None
    while len(head := file.read(8)) == 8:
        kind, body = head[4:], file.read(int.from_bytes(head[:4]) + 4)
        if kind in _NEEDED or (kind == b"eXIf" and zlib.crc32(kind + body[:-4]) == int.from_bytes(body[-4:])):
            kept += [head, body]
        elif kind == b"iCCP":
            with suppress(zlib.error):
                profile = zlib.decompressobj().decompress(body.partition(b"\0")[2][1:-4], _MAX_PROFILE_BYTES)
    return io.BytesIO(b"".join(kept)), profile
