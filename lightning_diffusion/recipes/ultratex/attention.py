"""Full and block-causal attention over one example's tokens, and the KV cache for sampling."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.recipes.ultratex.sparse import QUERY_BLOCK, sparse_attention
from lightning_diffusion.runtime.offloading import Parked, fetched


@dataclass
class PrefixCache:
    """The KV cache of a block-causal prefix (the text and the conditions), which is the same at every sampling step.

    Each layer stores the prefix's queries that share a query block with the target, and all of its keys and values.
    """

    keep_ratio: float  # of the steps that use the cache
    layers: dict[int, list[Tensor | Parked]] = field(default_factory=dict)
    on_host: bool = False


@dataclass(frozen=True)
class AttentionPattern:
    """One layer's attention: full, or block-causal if `prefix` gives the end index of the text and each condition."""

    keep_ratio: float = 1.0
    prefix: tuple[int, ...] = ()
    cache: PrefixCache | None = None
    layer: int = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends with inputs of shape (1, tokens, heads, width), and returns (1, tokens, heads·width)."""
        query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if not self.prefix:
            output = sparse_attention(query, key, value, self.keep_ratio)
        elif self.cache and self.layer in self.cache.layers:
            pairs = zip(map(fetched, self.cache.layers[self.layer]), (query, key, value), strict=True)
            queries, keys, values = (torch.cat(pair, 1) for pair in pairs)
            output = sparse_attention(queries, keys, values, self.cache.keep_ratio)[:, -query.shape[1] :]
        else:
            output = self._block_causal(query, key, value)
        return output.transpose(0, 1).flatten(1)[None]

    def _block_causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = [
            functional.scaled_dot_product_attention(
                query[None, :, start:end], key[None, :, :end], value[None, :, :end], is_causal=index == 0
            )[0]
            for index, (start, end) in enumerate(pairwise((0, *self.prefix)))
        ]
        # Query blocks are counted from the first token, so the target's first block begins within the prefix.
        end = self.prefix[-1]
        start = end - end % QUERY_BLOCK
        if self.cache:
            parts = query[:, start:end], key[:, :end], value[:, :end]
            self.cache.layers[self.layer] = [Parked(part) if self.cache.on_host else part.clone() for part in parts]
        target = sparse_attention(query[:, start:], key, value, self.keep_ratio)[:, end - start :]
        return torch.cat([*rows, target], 1)
