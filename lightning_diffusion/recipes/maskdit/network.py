"""The asymmetric transformer: a wide encoder on the kept patches, then a narrow decoder on all of them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_diffusion.recipes.maskdit.architecture import Architecture
from lightning_diffusion.recipes.maskdit.block import DiTBlock, rotary_table
from lightning_diffusion.recipes.maskdit.layers import (
    LabelEmbedding,
    Modulation,
    PatchEmbedding,
    Projection,
    TimeEmbedding,
    normalize,
    patchify,
    position_table,
    unpatchify,
)
from lightning_diffusion.recipes.maskdit.routing import Route

# Called after each encoder block with its index, its output patch tokens, and those patches' indices (None: all).
Observer = Callable[[int, Tensor, Tensor | None], None]


class MaskDiT(nn.Module):
    pos_embed: Tensor
    decoder_pos_embed: Tensor
    rope: Tensor | None
    decoder_rope: Tensor | None

    def __init__(self, shape: Architecture, label_init: float = 0.02) -> None:
        super().__init__()
        self.shape = shape
        width, decoder = shape.width, shape.use_decoder
        last_width = shape.decoder_width if decoder else width

        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if shape.pad_cls_token else None
        self.mask_token = nn.Parameter(torch.empty(1, 1, last_width)) if decoder and shape.mask_token else None
        self.register_buffer("pos_embed", position_table(shape.grid, width, shape.pad_cls_token))
        self.x_embedder = PatchEmbedding(shape.channels, shape.patch, width)
        self.t_embedder = TimeEmbedding(width, shape.diffusers_frequencies)
        self.y_embedder = LabelEmbedding(shape.classes, width) if shape.classes else None
        self.blocks = nn.ModuleList(DiTBlock(width, shape.heads, shape) for _ in range(shape.depth))
        self._add_rope("rope", width // shape.heads, shape.pad_cls_token)
        if decoder:
            self.register_buffer("decoder_pos_embed", position_table(shape.grid, last_width, shape.direct_cls_token))
            self.decoder_layer = Projection(width, last_width, width, shape.rms_norm)
            self.decoder_blocks = nn.ModuleList(
                DiTBlock(last_width, shape.decoder_heads, shape) for _ in range(shape.decoder_depth)
            )
            self._add_rope("decoder_rope", last_width // shape.decoder_heads, shape.direct_cls_token)
        self.cls_token_embedder = nn.Linear(width, width) if decoder and shape.pad_cls_token else None
        outputs = shape.patch**2 * shape.channels * (1 + shape.learn_variance)
        self.final_layer = Projection(last_width, outputs, width, shape.rms_norm)
        if shape.internal_block is not None:
            self.early_layer = Projection(width, shape.patch**2 * shape.channels, width, shape.rms_norm)
        self._initialize(label_init)

    def _add_rope(self, name: str, head_width: int, leading: int) -> None:
        table = rotary_table(self.shape.grid, head_width, leading) if self.shape.rope else None
        self.register_buffer(name, table, persistent=False)

    def _initialize(self, label_init: float) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for name, parameter in self.named_parameters():
            if name.startswith(("t_embedder", "y_embedder", "cls_token", "mask_token")) and not name.endswith("bias"):
                nn.init.normal_(parameter, std=label_init if name.startswith("y_embedder") else 0.02)
        for layer in self.modules():
            if isinstance(layer, Modulation | Projection):
                for parameter in layer.parameters():
                    nn.init.zeros_(parameter)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        labels: Tensor,
        keep: Tensor | None = None,
        *,
        route: Route | None = None,
        observe: Observer | None = None,
        early: bool = False,
        extra: Tensor | None = None,
    ) -> Tensor:
        """Returns F(x, time, labels). `keep` (B, k) indexes the tokens that the encoder sees; by default it sees all.

        With `early`, two outputs are stacked: the last layer's, and that of the one after `internal_block`.
        `extra` (B, width) is added to the embeddings of the time and the label.
        """
        shape, outputs = self.shape, []
        condition = self.t_embedder(time)
        if self.y_embedder is not None:
            condition = condition + self.y_embedder(labels)
        if extra is not None:
            condition = condition + extra

        def watch(index: int, tokens: Tensor, patches: Tensor | None) -> None:
            if early and index == shape.internal_block:
                outputs.append(self._restore(self.early_layer(tokens, condition), patches, None))
            if observe:
                observe(index, tokens, patches)

        tokens = self._embed(patchify(x, shape.patch), keep)
        tokens = self._encode(tokens, condition, keep, route, watch if early else observe)

        if self.cls_token_embedder is not None:
            condition = condition + self.cls_token_embedder(normalize(tokens[:, 0], shape.rms_norm))
        if shape.pad_cls_token and not (shape.use_decoder and shape.direct_cls_token):
            tokens = tokens[:, 1:]

        if shape.use_decoder:
            output = self.final_layer(self._decode(tokens, condition, keep), condition)[:, -shape.tokens :]
        else:
            output = self._restore(self.final_layer(tokens, condition), keep, None)
        images = [unpatchify(part, shape.patch) for part in (output, *outputs)]
        return torch.stack(images) if early else images[0]

    def _embed(self, patches: Tensor, keep: Tensor | None) -> Tensor:
        positions = self.pos_embed[0, -self.shape.tokens :]
        if keep is not None:
            patches, positions = patches.take_along_dim(keep[..., None], dim=1), positions[keep]
        tokens = self.x_embedder(patches) + positions
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return tokens

    def _encode(
        self, tokens: Tensor, condition: Tensor, keep: Tensor | None, route: Route | None, observe: Observer | None
    ) -> Tensor:
        def run(indices: range, tokens: Tensor, patches: Tensor | None, exact: int | None = None) -> Tensor:
            rope = self.rope if self.rope is None or patches is None else self.rope[self._rows(patches)]
            for index in indices:
                tokens = self.blocks[index](tokens, condition, rope, index == exact, patches)
                if observe:
                    observe(index, tokens[:, self.shape.pad_cls_token :], patches)
            return tokens

        if route is None:
            return run(range(self.shape.depth), tokens, keep)
        span, rows = route.span, self._rows(route.kept)[..., None].expand(-1, -1, self.shape.width)
        tokens = run(range(span.start), tokens, keep)
        worked = run(span, tokens.gather(1, rows), route.kept if keep is None else keep.gather(1, route.kept))
        # Tokens of very different sizes meet in the next block, so TREAD runs that one in fp32.
        tokens = tokens.scatter(1, rows, worked.to(tokens.dtype))
        return run(range(span.stop, self.shape.depth), tokens, keep, exact=span.stop)

    def _rows(self, patches: Tensor) -> Tensor:
        """Returns the patches' indices in the token sequence, led by the class token's if there is one."""
        return nn.functional.pad(patches + 1, (1, 0)) if self.shape.pad_cls_token else patches

    def _decode(self, tokens: Tensor, condition: Tensor, keep: Tensor | None) -> Tensor:
        tokens = self.decoder_layer(tokens, condition)
        if self.shape.direct_cls_token:
            tokens = torch.cat([tokens[:, :1], self._restore(tokens[:, 1:], keep, self.mask_token)], dim=1)
        else:
            tokens = self._restore(tokens, keep, self.mask_token)
        tokens = tokens + self.decoder_pos_embed
        for block in self.decoder_blocks:
            tokens = block(tokens, condition, self.decoder_rope)
        return tokens

    def _restore(self, tokens: Tensor, keep: Tensor | None, filler: Tensor | None) -> Tensor:
        """Scatters the kept tokens back to their positions, with `filler` or zeros in the gaps."""
        if keep is None:
            # DDP waits for every parameter's gradient, so an unused mask token is given one of zero.
            return tokens + 0 * filler.to(tokens.dtype) if filler is not None and self.training else tokens
        size = (len(tokens), self.shape.tokens, tokens.shape[-1])
        canvas = tokens.new_zeros(size) if filler is None else filler.to(tokens.dtype).expand(size)
        return canvas.scatter(1, keep[..., None].expand_as(tokens), tokens)
