"""The 1-D UNet. Audio has a downward path of its own, which joins at the bottom, and may at each level."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.recipes.osufusion.audio import BINS, SILENCE
from lightning_diffusion.recipes.osufusion.layers import Double, Halve, ResidualBlock, Stem, TransformerBlock, Widen

LEVELS = 4

_MULTIPLE = 16
_AUDIO_MEAN, _AUDIO_DEVIATION = -3.0, 2.5  # Fixed, so that the first layer starts with inputs of ordinary size.


class Level(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], resampler: nn.Module) -> None:
        super().__init__()
        self.layers, self.resampler = nn.ModuleList(layers), resampler

    def forward(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the features after resampling, and those before it for the skip connection."""
        for layer in self.layers:
            x = layer(x, condition)
        return self.resampler(x), x


class UNet1D(nn.Module):
    """The denoiser of the six signals. Its finest `attention_from` levels have no transformer blocks."""

    def __init__(
        self, width: int, depth: int, heads: int, head_width: int, attention_from: int, audio_skips: bool = False
    ) -> None:
        super().__init__()
        self.audio_skips = audio_skips
        widths, embedding = [width, *(width * (level + 1) for level in range(LEVELS))], 4 * width

        def level(number: int, channels: int, inner: int, conditioning: int, resampler: nn.Module) -> Level:
            layers: list[nn.Module] = [ResidualBlock(channels, inner, conditioning)]
            for _ in range(depth):
                layers.append(ResidualBlock(inner, inner, conditioning))
                if number >= attention_from:
                    layers.append(TransformerBlock(inner, heads, head_width))
            return Level(layers, resampler)

        def downward(conditioning: int) -> nn.ModuleList:
            return nn.ModuleList(
                level(n, widths[n], widths[n], conditioning, (Halve if n < LEVELS - 1 else Widen)(*widths[n : n + 2]))
                for n in range(LEVELS)
            )

        self.width, joined, bottom = width, 2 * embedding, widths[-1]
        self.signal_stem, self.audio_stem = Stem(6, width), Stem(BINS, width)
        self.time = nn.Sequential(nn.Linear(embedding, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.context = nn.Sequential(nn.Linear(5, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.no_context = nn.Parameter(torch.randn(embedding))
        self.down, self.audio = downward(joined), downward(0)
        attending = [TransformerBlock(bottom, heads, head_width) for _ in range(depth)]
        self.middle = Level(
            [ResidualBlock(2 * bottom, bottom, joined), *attending, ResidualBlock(bottom, bottom, joined)],
            nn.Identity(),
        )
        self.up = nn.ModuleList(
            level(
                n, widths[n + 1] + widths[n], widths[n + 1], joined, (Double if n else Widen)(widths[n + 1], widths[n])
            )
            for n in reversed(range(LEVELS))
        )
        self.head, self.output = ResidualBlock(2 * width, width, joined), nn.Conv1d(width, 6, 1)
        self._initialize()

    def _initialize(self) -> None:
        """Initialises convolutions to preserve variance: with torch's defaults, audio fades over a dozen in a row."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
            elif isinstance(layer, ResidualBlock):
                nn.init.constant_(layer.norm2.weight, 0.1)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def levels(self) -> Iterable[nn.Module]:
        return [*self.audio, *self.down, self.middle, *self.up]

    def forward(self, x: Tensor, audio: Tensor, time: Tensor, context: Tensor, dropped: Tensor) -> Tensor:
        """Returns the prediction for `x` at `time`, from 0 to 1,000. `dropped` marks the examples without `context`.

        `x` may repeat the batch of `audio`, as guidance does; the audio is then encoded only once.
        """
        frames, half = x.shape[2], 2 * self.width
        x, audio = (functional.pad(t, (0, -frames % _MULTIPLE), value=fill) for t, fill in ((x, -1), (audio, SILENCE)))
        angles = time.float()[:, None] * 10_000 ** -(torch.arange(half, device=x.device) / (half - 1))
        embedded = torch.where(dropped[:, None], self.no_context, self.context(context))
        condition = functional.silu(torch.cat([self.time(torch.cat([angles.sin(), angles.cos()], 1)), embedded], 1))

        audio = self.audio_stem((audio - _AUDIO_MEAN) / _AUDIO_DEVIATION)
        skips, copies = [x := self.signal_stem(x)], len(x) // len(audio)
        for audio_level, level in zip(self.audio, self.down, strict=True):
            audio, heard = audio_level(audio, None)
            x, skip = level(x + heard.repeat(copies, 1, 1) if self.audio_skips else x, condition)
            skips.append(skip)
        x, _ = self.middle(torch.cat([x, audio.repeat(copies, 1, 1)], 1), condition)
        for level in self.up:
            x, _ = level(torch.cat([x, skips.pop()], 1), condition)
        return self.output(self.head(torch.cat([x, skips.pop()], 1), condition))[..., :frames].float()
