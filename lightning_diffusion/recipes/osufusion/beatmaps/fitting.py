"""Fitting cubic Bézier curves to a path (Schneider, Graphics Gems, 1990)."""

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.curves import bernstein

_MAX_SQUARED_ERROR = 50
_REFINEMENTS = 32


def fit_path(points: np.ndarray) -> np.ndarray:
    """Fits a Bézier slider of two or more whole-pixel anchors to `points`. A repeated anchor joins two pieces."""
    points = points[np.concatenate([[True], np.linalg.norm(np.diff(points, axis=0), axis=1) > 1e-6])]
    pieces, waiting = [], [(points, _direction(points), _direction(points[::-1]))] if len(points) > 1 else []
    while waiting:
        part, leaving, arriving = waiting.pop()
        anchors, worst = _fit(part, leaving, arriving)
        if worst is None:
            rounded = anchors.round()
            pieces.append(rounded[np.concatenate([[True], np.diff(rounded, axis=0).any(1)])])
        else:
            through = _direction(np.array([part[worst - 1], part[worst + 1]]))
            waiting += [(part[worst:], through, arriving), (part[: worst + 1], leaving, -through)]
    pieces = [piece for piece in pieces if len(piece) > 1]
    return np.concatenate(pieces) if pieces else points[0].round() + np.array([[0, 0], [1, 0]])


def _direction(points: np.ndarray) -> np.ndarray:
    """Returns the path's initial unit direction, over a few points since one step of a model's path is mostly noise."""
    step = points[min(3, len(points) - 1)] - points[0]
    return step / max(float(np.linalg.norm(step)), 1e-9)


def _fit(points: np.ndarray, leaving: np.ndarray, arriving: np.ndarray) -> tuple[np.ndarray, int | None]:
    """Returns the anchors of a fitted line or cubic, and the index to split at if neither is close enough."""
    first, last = points[0], points[-1]
    along = np.clip((points - first) @ (last - first) / max(((last - first) ** 2).sum(), 1e-9), 0, 1)
    if ((first + along[:, None] * (last - first) - points) ** 2).sum(1).max() < _MAX_SQUARED_ERROR:
        return points[[0, -1]], None
    t = np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])
    t, length = t / t[-1], t[-1]
    for _ in range(_REFINEMENTS):
        weights = bernstein(3, t)
        columns = np.column_stack([np.outer(weights[:, 1], leaving).ravel(), np.outer(weights[:, 2], arriving).ravel()])
        rest = points - weights @ np.array([first, first, last, last])
        reach = np.linalg.lstsq(columns, rest.ravel())[0]
        if not (0 < reach.min() <= reach.max() < 2 * length):
            reach = np.full(2, length / 3)
        anchors = np.array([first, first + reach[0] * leaving, last + reach[1] * arriving, last])
        offsets = weights @ anchors - points
        errors = (offsets**2).sum(1)
        if errors.max() < _MAX_SQUARED_ERROR:
            return anchors, None
        # Newton's step towards each point's nearest place on the curve.
        speed, bend = 3 * bernstein(2, t) @ np.diff(anchors, axis=0), 6 * bernstein(1, t) @ np.diff(anchors, 2, axis=0)
        t = np.clip(t - (offsets * speed).sum(1) / np.maximum((speed**2 + offsets * bend).sum(1), 1e-9), 0, 1)
    return anchors, 1 + int(errors[1:-1].argmax())
