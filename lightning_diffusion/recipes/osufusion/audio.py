"""From an audio file to the spectrogram that the model hears."""

import io
import warnings
from pathlib import Path

import numpy as np

from lightning_diffusion.errors import UserError, require_extra
from lightning_diffusion.files.archives import MAX_MEMBER_BYTES
from lightning_diffusion.files.cache_location import move_out_of_home
from lightning_diffusion.recipes.osufusion.mp3 import mended

RATE, HOP, BINS = 22_050, 176, 96
FRAME_MS = 1000 * HOP / RATE
SILENCE = -23.0
MAX_MINUTES = 60

_LOWEST_PITCH = 16.3516  # C0
_MIN_SECONDS, _MIN_PEAK = 0.5, 1e-4
_FRAMES_AT_ONCE, _MARGIN = 8192, 128  # The longest filter spans 9 frames.


def require_osu_libraries() -> None:
    require_extra("OsuFusion", "osufusion", "librosa", "soundfile", "soxr", "rosu_pp_py")
    # librosa cannot be imported unless numba can keep compiled code beside it, at home, or here.
    move_out_of_home("NUMBA_CACHE_DIR", "numba")


def audio_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    if path.stat().st_size > MAX_MEMBER_BYTES:
        raise UserError(f"{path} is larger than {MAX_MEMBER_BYTES >> 20:,} MB.")
    return path.read_bytes()


def playable_ending(data: bytes, name: object) -> str:
    """For audio that `read_audio` accepts: the file ending of its format, if the game plays that."""
    import soundfile

    info = soundfile.info(io.BytesIO(mended(data)))
    ending = {"MP3": "mp3", "WAV": "wav", "WAVEX": "wav", "OGG": "ogg"}.get(info.format)
    if ending is None or info.subtype == "OPUS":
        raise UserError(f"{name} is {info.format} ({info.subtype}). A set needs MP3, Ogg Vorbis or WAV, so convert it.")
    return ending


def read_audio(source: Path | bytes, name: object = None) -> np.ndarray:
    """Mono float32 at `RATE`, decoded a piece at a time. The format is told from the content."""
    require_osu_libraries()
    import soundfile
    import soxr

    name, data = (name or source, audio_bytes(source)) if isinstance(source, Path) else (name or "The audio", source)
    file = io.BytesIO(mended(data))
    too_long = UserError(f"{name} is longer than {MAX_MINUTES} minutes. Cut it.")
    pieces, count = [], 0
    try:
        with soundfile.SoundFile(file) as sound:
            if MAX_MINUTES * 60 * sound.samplerate < sound.frames < 2**62:  # The largest count stands for "unknown".
                raise too_long
            resampler = soxr.ResampleStream(sound.samplerate, RATE, 1)
            while len(block := sound.read(2**18, "float32", always_2d=True)):
                pieces.append(resampler.resample_chunk(block.mean(1)))
                if (count := count + len(pieces[-1])) > MAX_MINUTES * 60 * RATE:
                    raise too_long
            samples = np.concatenate([*pieces, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
    except (soundfile.SoundFileError, OSError) as error:
        raise UserError(f"{name} cannot be decoded. Give MP3, Ogg Vorbis or WAV audio.") from error
    if len(samples) < _MIN_SECONDS * RATE:
        raise UserError(f"{name} has less than {_MIN_SECONDS} seconds of audio.")
    if not np.isfinite(samples).all():
        raise UserError(f"{name} has samples that are not finite.")
    if np.ptp(samples) < _MIN_PEAK:
        raise UserError(f"{name} is silent.")
    return samples


def spectrogram(samples: np.ndarray) -> np.ndarray:
    """ln(|VQT| + 1e-10), float32 (96, 1 + samples // 176). In overlapping pieces, which bounds the memory."""
    import librosa

    result = np.empty((BINS, 1 + len(samples) // HOP), np.float32)
    warnings.filterwarnings("ignore", "n_fft=.* is too large")
    for start in range(0, result.shape[1], _FRAMES_AT_ONCE):
        lead, target = min(start, _MARGIN), result[:, start : start + _FRAMES_AT_ONCE]
        piece = samples[(start - lead) * HOP : (start + _FRAMES_AT_ONCE + _MARGIN) * HOP]
        transform = librosa.vqt(piece, sr=RATE, hop_length=HOP, fmin=_LOWEST_PITCH, n_bins=BINS, bins_per_octave=12)
        target[:] = np.log(np.abs(transform[:, lead : lead + target.shape[1]]) + 1e-10)
    return result


def onset_strength(features: np.ndarray) -> np.ndarray:
    """For each frame of a spectrogram: how much more than usual its bins have just grown."""
    loudness = np.log1p(30 * np.exp(features))
    growth = np.maximum(np.diff(loudness, prepend=loudness[:, :1]), 0).sum(0)
    return np.maximum(growth - np.median(growth), 0)
