"""The asymmetric transformer: a wide encoder on the kept patches, then a narrow decoder on all of them."""

import torch
from torch import Tensor, nn

from lightning_diffusion.recipes.maskdit.architecture import Architecture
from lightning_diffusion.recipes.maskdit.layers import (
    Block,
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


class MaskDiT(nn.Module):
    pos_embed: Tensor
    decoder_pos_embed: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        width, decoder = shape.width, shape.use_decoder
        last_width = shape.decoder_width if decoder else width

        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if shape.pad_cls_token else None
        self.mask_token = nn.Parameter(torch.empty(1, 1, last_width)) if decoder and shape.mask_token else None
        self.register_buffer("pos_embed", position_table(shape.grid, width, shape.pad_cls_token))
        self.x_embedder = PatchEmbedding(shape.channels, shape.patch, width)
        self.t_embedder = TimeEmbedding(width)
        self.y_embedder = LabelEmbedding(shape.classes, width) if shape.classes else None
        self.blocks = nn.ModuleList(Block(width, shape.heads, width) for _ in range(shape.depth))
        if decoder:
            self.register_buffer("decoder_pos_embed", position_table(shape.grid, last_width, shape.direct_cls_token))
            self.decoder_layer = Projection(width, last_width, width)
            self.decoder_blocks = nn.ModuleList(
                Block(last_width, shape.decoder_heads, width) for _ in range(shape.decoder_depth)
            )
        self.cls_token_embedder = nn.Linear(width, width) if decoder and shape.pad_cls_token else None
        self.final_layer = Projection(last_width, shape.patch**2 * shape.channels, width)
        self._initialize()

    def _initialize(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for name, parameter in self.named_parameters():
            if name.startswith(("t_embedder", "y_embedder", "cls_token", "mask_token")) and not name.endswith("bias"):
                nn.init.normal_(parameter, std=0.02)
        for layer in self.modules():
            if isinstance(layer, Modulation | Projection):
                for parameter in layer.parameters():
                    nn.init.zeros_(parameter)

    def forward(self, x: Tensor, time: Tensor, labels: Tensor, keep: Tensor | None = None) -> Tensor:
        """F(x, time, labels). `keep` (B, k) holds the tokens that the encoder sees; without it, it sees all."""
        shape = self.shape
        condition = self.t_embedder(time)
        if self.y_embedder is not None:
            condition = condition + self.y_embedder(labels)
        tokens = self._encode(patchify(x, shape.patch), condition, keep)

        if self.cls_token_embedder is not None:
            condition = condition + self.cls_token_embedder(normalize(tokens[:, 0]))
        if shape.pad_cls_token and not (shape.use_decoder and shape.direct_cls_token):
            tokens = tokens[:, 1:]

        if shape.use_decoder:
            output = self.final_layer(self._decode(tokens, condition, keep), condition)[:, -shape.tokens :]
        else:
            output = self._restore(self.final_layer(tokens, condition), keep, None)
        return unpatchify(output, shape.patch)

    def _encode(self, patches: Tensor, condition: Tensor, keep: Tensor | None) -> Tensor:
        positions = self.pos_embed[0, -self.shape.tokens :]
        if keep is not None:
            patches, positions = patches.take_along_dim(keep[..., None], dim=1), positions[keep]
        tokens = self.x_embedder(patches) + positions
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens, condition)
        return tokens

    def _decode(self, tokens: Tensor, condition: Tensor, keep: Tensor | None) -> Tensor:
        tokens = self.decoder_layer(tokens, condition)
        if self.shape.direct_cls_token:
            tokens = torch.cat([tokens[:, :1], self._restore(tokens[:, 1:], keep, self.mask_token)], dim=1)
        else:
            tokens = self._restore(tokens, keep, self.mask_token)
        tokens = tokens + self.decoder_pos_embed
        for block in self.decoder_blocks:
            tokens = block(tokens, condition)
        return tokens

    def _restore(self, tokens: Tensor, keep: Tensor | None, filler: Tensor | None) -> Tensor:
        """Put kept tokens back in their places, with `filler` or zeros in the gaps."""
        if keep is None:
            # DDP waits for every parameter's gradient, so an unused mask token is given one of zero.
            return tokens + 0 * filler.to(tokens.dtype) if filler is not None and self.training else tokens
        size = (len(tokens), self.shape.tokens, tokens.shape[-1])
        canvas = tokens.new_zeros(size) if filler is None else filler.to(tokens.dtype).expand(size)
        return canvas.scatter(1, keep[..., None].expand_as(tokens), tokens)
