"""Reading an audio file, and computing the spectrogram that the model is conditioned on."""

import warnings
from pathlib import Path

import numpy as np

from lightning_diffusion.errors import UserError, require_extra
from lightning_diffusion.files.archives import MAX_MEMBER_BYTES
from lightning_diffusion.files.cache_location import move_out_of_home
from lightning_diffusion.recipes.osufusion.audio_files import decoding

RATE, HOP, BINS = 22_050, 176, 96
FRAME_MS = 1000 * HOP / RATE
SILENCE = -23.0

_LOWEST_PITCH = 16.3516  # C0
_MIN_SECONDS, _MIN_PEAK = 0.5, 1e-4
_FRAMES_AT_ONCE, _MARGIN = 8192, 128  # The longest filter spans 9 frames.


def require_osu_libraries() -> None:
    require_extra("OsuFusion", "osufusion", "librosa", "soundfile", "soxr", "rosu_pp_py", "av", "anyascii")
    # Importing librosa fails unless numba can write its cache: beside librosa, in the home folder, or in this one.
    move_out_of_home("NUMBA_CACHE_DIR", "numba")


def audio_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    if path.stat().st_size > MAX_MEMBER_BYTES:
        raise UserError(f"{path} is larger than {MAX_MEMBER_BYTES >> 20:,} MB.")
    return path.read_bytes()


def read_audio(source: Path | bytes, name: object = None) -> np.ndarray:
    """Returns the audio as mono float32 at `RATE`, decoded in blocks. Refuses very short or silent audio."""
    require_osu_libraries()
    import soxr

    name, data = (name or source, audio_bytes(source)) if isinstance(source, Path) else (name or "The audio", source)
    with decoding(data, name) as (rate, blocks):
        resampler = soxr.ResampleStream(rate, RATE, 1)
        pieces = [resampler.resample_chunk(block.mean(1)) for block in blocks]
        samples = np.concatenate([*pieces, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
    if len(samples) < _MIN_SECONDS * RATE:
        raise UserError(f"{name} has less than {_MIN_SECONDS} seconds of audio.")
    if not np.isfinite(samples).all():
        raise UserError(f"{name} has samples that are not finite.")
    if np.ptp(samples) < _MIN_PEAK:
        raise UserError(f"{name} is silent.")
    return samples


def spectrogram(samples: np.ndarray) -> np.ndarray:
    """Returns ln(|VQT| + 1e-10) as float32 (96, 1 + samples // 176), computed in overlapping chunks to bound memory."""
    import librosa

    result = np.empty((BINS, 1 + len(samples) // HOP), np.float32)
    warnings.filterwarnings("ignore", "n_fft=.* is too large")
    for start in range(0, result.shape[1], _FRAMES_AT_ONCE):
        lead, target = min(start, _MARGIN), result[:, start : start + _FRAMES_AT_ONCE]
        piece = samples[(start - lead) * HOP : (start + _FRAMES_AT_ONCE + _MARGIN) * HOP]
        transform = librosa.vqt(piece, sr=RATE, hop_length=HOP, fmin=_LOWEST_PITCH, n_bins=BINS, bins_per_octave=12)
        target[:] = np.log(np.abs(transform[:, lead : lead + target.shape[1]]) + 1e-10)
    return result
