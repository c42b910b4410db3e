"""Decoding an audio file, reading its tags, and converting it for the game."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, takewhile

import numpy as np

from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.osufusion.mp3 import mended

MAX_MINUTES = 60

_BLOCK = 2**15  # libsndfile's Vorbis encoder keeps a whole block on the stack.
_HIGHEST_RATE, _VORBIS_COMPRESSION = 48_000, 0.4  # which gives about 192 kbit/s
_CONTAINERS = {"format_whitelist": "mp3,ogg,flac,wav,aiff,mov"}  # FFmpeg would also follow playlists.

Blocks = Iterator[np.ndarray]  # float32 (frames, channels)


@contextmanager
def decoding(data: bytes, name: object) -> Iterator[tuple[int, Blocks]]:
    """Yields the sample rate and an iterator over blocks of samples. The format is detected from the content."""
    import av
    import soundfile

    too_long = UserError(f"{name} is longer than {MAX_MINUTES} minutes. Cut it.")

    def limited(blocks: Blocks, rate: int, seconds: float) -> Blocks:
        total = 0
        if seconds > 60 * MAX_MINUTES:
            raise too_long
        for block in blocks:
            if (total := total + len(block)) > 60 * MAX_MINUTES * rate:
                raise too_long
            yield block

    try:
        if data[4:8] == b"ftyp":
            with av.open(io.BytesIO(data), "r", options=_CONTAINERS, metadata_errors="replace") as container:
                stream = container.streams.audio[0]
                planar = av.AudioResampler("fltp", stream.layout, stream.rate, frame_size=_BLOCK)
                frames = (
                    piece for frame in chain(container.decode(stream), [None]) for piece in planar.resample(frame)
                )
                blocks: Blocks = (frame.to_ndarray().T for frame in frames)
                yield stream.rate, limited(blocks, stream.rate, (container.duration or 0) / av.time_base)
            return
        data, lost = mended(data)
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            sound.seekable = lambda: False  # It would seek after each block, which makes the MP3 decoder stutter.
            blocks = takewhile(len, (sound.read(_BLOCK, "float32", always_2d=True) for _ in count()))
            # libsndfile reports an unknown length as the largest integer.
            seconds = sound.frames / sound.samplerate if sound.frames < 2**62 else 0
            yield (
                sound.samplerate,
                limited(chain([np.zeros((lost, sound.channels), np.float32)], blocks), sound.samplerate, seconds),
            )
    except (soundfile.SoundFileError, av.FFmpegError, OSError, IndexError) as error:
        raise UserError(f"{name} cannot be decoded. Give MP3, Ogg, WAV, FLAC, Opus or M4A audio.") from error


def playable_ending(data: bytes) -> str | None:
    """Returns the file extension of the audio's format, or None if the game cannot play it. `data` must decode."""
    import soundfile

    if data[4:8] == b"ftyp" or (info := soundfile.info(io.BytesIO(mended(data)[0]))).subtype == "OPUS":
        return None
    return {"MP3": "mp3", "WAV": "wav", "WAVEX": "wav", "OGG": "ogg"}.get(info.format)


def as_vorbis(data: bytes, name: object) -> bytes:
    """Converts audio to stereo Ogg Vorbis, which unlike MP3 adds no delay."""
    import soundfile
    import soxr

    with decoding(data, name) as (rate, blocks):
        resampler, file = soxr.ResampleStream(rate, min(rate, _HIGHEST_RATE), 2), io.BytesIO()
        options = {"format": "OGG", "subtype": "VORBIS", "compression_level": _VORBIS_COMPRESSION}
        with soundfile.SoundFile(file, "w", min(rate, _HIGHEST_RATE), 2, **options) as sound:
            for block in blocks:
                stereo = block if block.shape[1] == 2 else block.mean(1, keepdims=True).repeat(2, 1)
                sound.write(resampler.resample_chunk(np.ascontiguousarray(stereo)))
            sound.write(resampler.resample_chunk(np.zeros((0, 2), np.float32), last=True))
    return file.getvalue()


def tags_of(data: bytes) -> dict[str, str]:
    """Returns the audio's metadata tags by their lower-case names, such as `artist`."""
    import av

    with (
        suppress(av.FFmpegError, IndexError),
        av.open(io.BytesIO(data), "r", options=_CONTAINERS, metadata_errors="replace") as container,
    ):
        return {
            key.lower(): value.strip()
            for key, value in (container.streams.audio[0].metadata | container.metadata).items()
        }
    return {}
