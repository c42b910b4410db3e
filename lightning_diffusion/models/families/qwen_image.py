"""Qwen-Image 2.1."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.flow_transformer import (
    FlowTransformer,
    as_grid,
    as_sequence,
    linear_shift,
    references_of,
    rows_and_columns,
)
from lightning_diffusion.runtime.ragged import SLOTS, TEXT, unpadded

_SLOT_PIXELS = 32 * 32  # that one token of the text encoder covers


class QwenImage21(FlowTransformer):
    key, title = "qwen21", "Qwen-Image 2.1"
    transformer_class, pipeline_class = "QwenImage21Transformer2DModel", "QwenImage21Pipeline"
    text_encoder_class = "Qwen3VLForConditionalGeneration"
    tokenizer_part = ("processor", "Qwen3VLProcessor")
    published = "Qwen/Qwen-Image-2.1"
    file_marks = ("txt_in.text_norm.",)

    native_names: ClassVar = {"img_mlp.gate_up": ["img_mlp.gate_layer", "img_mlp.proj"]}
    side_multiple, samples_posterior, takes_batches = 32, True, False
    edits, sees_references, stretches_references, sizing_reference = True, True, True, -1
    usual_sampling = (40, 1.0)

    @staticmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """Predicts the velocity one example at a time, since an image's positions depend on the length of its text."""
        examples = zip(x.split(1), time.split(1), texts, strict=True)
        return torch.cat([network(*example) for example in examples])

    def denoise(self, network: Any, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        if not (references := references_of(condition)):
            return super().denoise(network, x, time, condition)
        results = [
            network(x[n : n + 1], time[n : n + 1], text.float(), [one[n : n + 1] for one in references], slots)
            for n, (text, slots) in enumerate(zip(unpadded(condition), condition[SLOTS].tolist(), strict=True))
        ]
        return torch.cat(results).float()

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        network, lazy = super().lazy_network(dtype)
        network.forward = _forward.__get__(network)
        return network, lazy

    def caption_limit(self) -> tuple[Any, int | None]:
        return self.tokenizer.tokenizer, None

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        return pipeline.encode_prompt(prompt, device=device)[0][0]

    def encode_instruction(
        self, pipeline: Any, prompt: str, references: Sequence[Image.Image], device: torch.device
    ) -> Condition:
        """Returns the text's rows alone, since the transformer puts the references' latents in the place of theirs."""
        batch, _, image_mask = pipeline.encode_prompt(prompt, references, device)
        rows, is_image = batch[0], image_mask[0]
        if is_image.sum() != sum(image.width * image.height for image in references) // _SLOT_PIXELS:
            sizes = ", ".join(f"{image.width}×{image.height}" for image in references)
            raise UserError(f"The text encoder would resize references of {sizes}. Train at a usual resolution.")
        if rows.isnan().any():
            raise UserError("model.text_encoder lacks its vision part, which editing needs. Give a file that has it.")
        starts = is_image & ~is_image.roll(1)
        return {TEXT: rows[~is_image], SLOTS: (~is_image).cumsum(0)[starts]}

    @staticmethod
    def text_width(config: Any) -> int:
        return config.context_in_dim

    @staticmethod
    def training_shift(tokens: int) -> float:
        return linear_shift(tokens, 0.9, 8192)


def _forward(
    network: Any, x: Tensor, time: Tensor, text: Tensor, references: Sequence[Tensor] = (), slots: Sequence[int] = ()
) -> Tensor:
    """Runs the transformer on one example. diffusers' own locates the images by a mask, which forces a GPU sync.

    The sequence is text, a reference, text and so on, and ends with `x`. `slots` are where the text is cut.
    """
    pieces, positions, segments = [], [], list[tuple[int, int, bool]]()
    counter = end = 0
    for words, image in zip(network.txt_in(text[None]).tensor_split(list(slots), 1), [*references, x], strict=True):
        pieces += [words, network.img_in(as_sequence(image))]
        # A word has the counter on all three axes. An image is one frame, and is centred on row and column 0.
        frame, (rows, columns), (row, column) = counter + words.shape[1], image.shape[2:], rows_and_columns(image).T
        positions.append(torch.arange(counter, frame, device=x.device).float().expand(3, -1))
        positions.append(torch.stack([torch.full_like(row, frame), row - (rows + 1) // 2, column - (columns + 1) // 2]))
        length = end + words.shape[1]  # of all that precedes the image
        segments += [(end, length, True), (length, length + rows * columns, False)]
        counter, end = frame + max(rows, columns), length + rows * columns
    hidden, rope = torch.cat(pieces, 1), network.pos_embed
    angles = [
        axis[:, None] * rope.theta ** -(torch.arange(0, width, 2, device=x.device) / width)
        for axis, width in zip(torch.cat(positions, 1), rope.axes_dim, strict=True)
    ]
    rotation = torch.polar(torch.ones_like(joined := torch.cat(angles, 1)), joined)

    timed = None
    if network.config.causal_condition:  # The text and the references are then modulated by time 0.
        time, timed = torch.cat([time, torch.zeros_like(time)]), torch.arange(len(rotation), device=x.device) >= length
    embedded = network.time_text_embed(time, hidden)
    modulation = network.modulation(embedded)
    for block in network.transformer_blocks:
        hidden = block(hidden, modulation, rotation, target_token_mask=timed, segments=segments[:-1])
    return as_grid(network.proj_out(network.norm_out(hidden[:, length:], embedded[:1])), x)
