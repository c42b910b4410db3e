"""Mending MP3 streams that players accept and libsndfile refuses or cuts short."""

import re

_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # of Layer III frames
_KILOBITS = {
    1: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    2: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_SEARCHED_BYTES = 2**20
_DECODER_DELAY = 529  # samples, which are dropped from a stream with a Xing header, and from no other


def _frame_size(header: bytes) -> int:
    """Returns the MP3 frame's size in bytes, or 0 if `header` is not a frame header."""
    if len(header) < 4 or not _SYNC.match(header) or header[2] >> 2 & 3 == 3:
        return 0
    divisor = {3: 1, 2: 2, 0: 4}[header[1] >> 3 & 3]
    rate, version = (44_100, 48_000, 32_000)[header[2] >> 2 & 3] // divisor, min(divisor, 2)
    size = 144_000 // version * _KILOBITS[version][header[2] >> 4] // rate
    return size and size + (header[2] >> 1 & 1)


def mended(data: bytes) -> tuple[bytes, int]:
    """Returns an MP3 stream that libsndfile reads in full, and how many samples its start will lack.

    libsndfile needs a frame at the very start. Without a Xing header it guesses the length from that frame's bit rate
    and stops there, which loses the end of a stream whose bit rate varies. Other formats are returned as they are.
    """
    if data[:4] in (b"RIFF", b"RF64", b"OggS", b"fLaC", b"FORM"):
        return data, 0
    after_tag = 10 + sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1])) if data[:3] == b"ID3" else 0
    for match in _SYNC.finditer(data, after_tag, after_tag + _SEARCHED_BYTES):
        rates, end = [], match.start()
        while size := _frame_size(data[end : end + 4]):
            rates.append(data[end + 2] >> 4)
            end += size
        if len(rates) > 3:
            stream = data[match.start() :]
            has_header = re.search(rb"Xing|Info", stream[:44])
            if has_header or len(set(rates)) == 1:
                return stream, 0
            return _xing_frame(stream[:4], len(rates)) + stream, _DECODER_DELAY
    return data, 0


def _xing_frame(like: bytes, frames: int) -> bytes:
    header = bytes([like[0], like[1] | 1, 9 << 4 | like[2] & 12, like[3]])
    is_mono, is_first_version = like[3] >> 6 == 3, like[1] >> 3 & 3 == 3
    side_info = (17 if is_mono else 32) if is_first_version else (9 if is_mono else 17)
    return (header + bytes(side_info) + b"Xing" + (1).to_bytes(4) + frames.to_bytes(4)).ljust(
        _frame_size(header), b"\0"
    )
