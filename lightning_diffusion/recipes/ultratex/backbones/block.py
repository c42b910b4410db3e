"""A transformer block as attention between two halves that treat each token alone, and so can run in pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.recipes.ultratex.attention import AttentionPattern

# Always as many, so that one compiled graph serves all long assets.
PIECES = 8


class Places(NamedTuple):
    """What a block knows of each token, a row for each."""

    cos: Tensor  # of the rotary angles, in float32
    sin: Tensor
    timed: Tensor  # False where a modulation's second row, that of time 0, applies


class PiecewiseBlock(nn.Module, ABC):
    """Takes over the layers of a diffusers block under the same names."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, part in [*stock.named_parameters(recurse=False), *stock.named_children()]:
            setattr(self, name, part)

    @abstractmethod
    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        """The queries, keys and values, each (1, tokens, heads, width), and anything else that `after` needs."""

    @abstractmethod
    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        """The block's output, from the attention's and the rest of what `before` gave."""

    def forward(
        self, x: Tensor, modulation: Tensor, places: Places, attention: AttentionPattern, long: bool, text: int = 0
    ) -> Tensor:
        """The first `text` tokens have layers of their own. If `long`, only one piece's activations exist at a time."""
        count, rest = PIECES if long else 1, x.shape[1] - text
        sizes = [*([text] if text else []), *[rest // count] * (count - 1), rest - rest // count * (count - 1)]
        pieces = [
            (piece, modulation, Places(*rows), text > 0 and index == 0)
            for index, (piece, *rows) in enumerate(
                zip(_split(x, sizes), *(t.split(sizes) for t in places), strict=True)
            )
        ]
        run = _recomputed if long else _called
        halves = list(zip(*(run(self.before, *piece) for piece in pieces), strict=True))
        # Popped, so that each part's pieces are freed once they are joined.
        attended = _split(attention(*[_joined(halves.pop(0)) for _ in range(3)]), sizes)
        further = zip(pieces, attended, *halves, strict=True)
        x = _joined([run(self.after, *piece, *parts) for piece, *parts in further])
        return x.clamp(-65504, 65504) if x.dtype == torch.float16 else x


def _called(half: Callable[..., Any], *arguments: Any) -> Any:
    return half(*arguments)


def _recomputed(half: Callable[..., Any], *arguments: Any) -> Any:
    return checkpoint(half, *arguments, use_reentrant=False, preserve_rng_state=False)


def _split(x: Tensor, sizes: list[int]) -> Any:
    return x.split(sizes, 1) if len(sizes) > 1 else [x]


def _joined(pieces: Any) -> Tensor:
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def by_token(rows: Tensor, places: Places) -> Tensor:
    """(1, 1 or tokens, width), from a row for the example's time and perhaps a second for time 0."""
    return rows[None] if len(rows) == 1 else torch.where(places.timed[None, :, None], rows[0], rows[1])


def heads_of(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width))


def turned(x: Tensor, norm: Any, width: int, places: Places) -> Tensor:
    """Queries or keys: split into heads, normalised and rotated."""
    x = norm(heads_of(x, width))
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    across = torch.stack([-second, first], -1).flatten(-2)
    return (x.float() * places.cos[:, None] + across.float() * places.sin[:, None]).to(x.dtype)
