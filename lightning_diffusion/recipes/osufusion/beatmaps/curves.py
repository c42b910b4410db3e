"""Slider paths, travelled at constant speed."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.interpolate import BSpline
from scipy.special import gammaln, xlog1py, xlogy

# A curve type (B, C, L, P, or B with a spline's degree, as in B3) and its anchors.
Segment = tuple[str, np.ndarray]

_MAX_SAMPLES = 1000


class Curve:
    def __init__(self, segments: Sequence[Segment], length: float = 0.0) -> None:
        """Builds the path, cut or extended to `length`. With 0 it keeps its natural length."""
        points = np.concatenate([_polyline(kind, np.asarray(anchors, float)) for kind, anchors in segments])
        self.points = points[np.concatenate([[True], np.linalg.norm(np.diff(points, axis=0), axis=1) > 1e-9])]
        self.distances = np.concatenate([[0], np.linalg.norm(np.diff(self.points, axis=0), axis=1).cumsum()])
        self.length = length or float(self.distances[-1])
        if len(self.points) > 1 and self.length > self.distances[-1]:
            stretch = (self.length - self.distances[-2]) / (self.distances[-1] - self.distances[-2])
            self.points[-1] = self.points[-2] + stretch * (self.points[-1] - self.points[-2])
            self.distances[-1] = self.length

    def at(self, fractions: np.ndarray) -> np.ndarray:
        return np.column_stack([np.interp(fractions * self.length, self.distances, axis) for axis in self.points.T])


def bernstein(degree: int, t: np.ndarray) -> np.ndarray:
    """Returns the Bernstein basis, (len(t), degree + 1), in logarithms since some maps have hundreds of anchors."""
    k, t = np.arange(degree + 1), t[:, None]
    return np.exp(
        gammaln(degree + 1) - gammaln(k + 1) - gammaln(degree - k + 1) + xlogy(k, t) + xlog1py(degree - k, -t)
    )


def _polyline(kind: str, anchors: np.ndarray) -> np.ndarray:
    if kind == "L" or len(anchors) < 3:
        return anchors
    if kind == "C":
        return _catmull_rom(anchors)
    if kind == "P" and len(anchors) == 3:
        return _arc(anchors)
    repeats = np.flatnonzero((anchors[1:] == anchors[:-1]).all(1)) + 1
    return np.concatenate([_bezier(piece, int(kind[1:] or 0)) for piece in np.split(anchors, repeats)])


def _samples(length: float) -> np.ndarray:
    return np.linspace(0, 1, int(np.clip(length / 2, 8, _MAX_SAMPLES)))


def _bezier(anchors: np.ndarray, spline_degree: int) -> np.ndarray:
    if len(anchors) < 3:
        return anchors
    t = _samples(np.linalg.norm(np.diff(anchors, axis=0), axis=1).sum())
    if not 0 < spline_degree < len(anchors) - 1:
        return bernstein(len(anchors) - 1, t) @ anchors
    knots = np.pad(np.linspace(0, 1, len(anchors) - spline_degree + 1), spline_degree, "edge")
    return BSpline(knots, anchors, spline_degree)(t)


def _arc(anchors: np.ndarray) -> np.ndarray:
    start, (middle, end) = anchors[0], (anchors[1:] - anchors[0]) @ (1, 1j)
    turn = (middle.conjugate() * end).imag
    if abs(turn) < 1e-3:
        return anchors
    centre = 1j * (abs(end) ** 2 * middle - abs(middle) ** 2 * end) / (2 * turn)
    sweep = np.sign(turn) * ((np.sign(turn) * np.angle((end - centre) / -centre)) % (2 * np.pi))
    points = centre * (1 - np.exp(1j * sweep * _samples(abs(centre * sweep))))
    return start + np.column_stack([points.real, points.imag])


def _catmull_rom(anchors: np.ndarray) -> np.ndarray:
    """Samples a Catmull-Rom spline. As in the game, the first anchor is repeated and the last extrapolated."""
    padded = np.concatenate([anchors[:1], anchors, 2 * anchors[-1:] - anchors[-2:-1]])
    tangents, weights = (padded[2:] - padded[:-2]) / 2, bernstein(3, np.linspace(0, 1, 51))
    pairs = zip(pairwise(anchors), pairwise(tangents), strict=True)
    return np.concatenate([weights @ np.array([a, a + s / 3, b - t / 3, b]) for (a, b), (s, t) in pairs])
