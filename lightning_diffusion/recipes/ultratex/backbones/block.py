"""A transformer block split into attention and two token-wise halves around it, which can run in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.recipes.ultratex.attention import AttentionPattern

# The number of chunks is fixed, so that one compiled graph serves all long assets.
PIECES = 8


class Places(NamedTuple):
    """The rotary embedding and the choice of timestep for each token, one row per token."""

    cos: Tensor  # of the rotary angles, in float32
    sin: Tensor
    timed: Tensor  # False for tokens that take the modulation's second row, which is for timestep 0


class PiecewiseBlock(nn.Module, ABC):
    """A transformer block that can run in chunks. It takes over a diffusers block's layers under the same names."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, part in [*stock.named_parameters(recurse=False), *stock.named_children()]:
            setattr(self, name, part)

    @abstractmethod
    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values, each (1, tokens, heads, width), and whatever else `after` needs."""

    @abstractmethod
    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        """Returns the block's output, given the attention's output and the extra tensors from `before`."""

    def forward(
        self, x: Tensor, modulation: Tensor, places: Places, attention: AttentionPattern, long: bool, text: int = 0
    ) -> Tensor:
        """Runs the block. The first `text` tokens go through the text stream's own layers.

        If `long`, both halves run in checkpointed chunks, so that only one chunk's activations exist at a time.
        """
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
        # Popped, so that the chunks of the queries, keys and values are freed once they are concatenated.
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
    """Returns each token's modulation as (1, 1 or tokens, width). A second row in `rows`, if any, is for timestep 0."""
    return rows[None] if len(rows) == 1 else torch.where(places.timed[None, :, None], rows[0], rows[1])


def heads_of(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width))


def turned(x: Tensor, norm: Any, width: int, places: Places) -> Tensor:
    """Splits queries or keys into heads, normalises them, and applies the rotary embedding (RoPE)."""
    x = norm(heads_of(x, width))
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    across = torch.stack([-second, first], -1).flatten(-2)
    return (x.float() * places.cos[:, None] + across.float() * places.sin[:, None]).to(x.dtype)
