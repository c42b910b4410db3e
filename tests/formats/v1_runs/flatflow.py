# flatflow.py
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from lightning_diffusion import DiffusionData, ExampleRandom, Examples, ImageModule, UserError


class Pictures(Examples):
    def __init__(self, paths, side):
        self.paths, self.side, self.indices = paths, side, range(len(paths))

    def load(self, indices, random):
        pictures = [Image.open(self.paths[i]).convert("RGB").resize((self.side, self.side)) for i in indices]
        return {"clean": torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1}

    def name(self, index):
        return str(self.paths[index])


class FlatData(DiffusionData):
    def __init__(
        self, root: Path, resolution: PositiveInt, batch_size: PositiveInt, num_workers: NonNegativeInt, seed=0
    ):
        super().__init__(root, batch_size, num_workers, seed)
        self.side, self.paths = resolution, sorted(root.rglob("*.png"))
        if len(self.paths) < 3:
            raise UserError(f"data.root={root} needs at least 3 PNG files.")

    def open(self):
        return Pictures(self.paths[2:], self.side), Pictures(self.paths[:2], self.side)  # training, held out

    def summary(self):
        return f"Using {len(self.paths)} pictures."

    def fingerprint(self):
        return sha256(b"".join(path.read_bytes() for path in self.paths)).hexdigest()

    def model_settings(self, configured):
        return {**configured, "side": self.side}


@dataclass
class FlatSampling:
    steps: PositiveInt = 20


class FlatModule(ImageModule):
    sampling_type, architecture_keys = FlatSampling, ("side", "width")

    def __init__(self, side: PositiveInt, width: PositiveInt):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.shape, size = (3, side, side), 3 * side * side
        self.model = nn.Sequential(nn.Linear(size + 1, width), nn.SiLU(), nn.Linear(width, size))

    def forward(self, x, time):
        return self.model(torch.cat([x.flatten(1), time.flatten(1)], 1)).float().view_as(x)

    def loss(self, batch):
        clean, noise = batch["clean"], batch.random.normal("noise", *self.shape)
        time = batch.random.uniform("time", 1, 1, 1)
        return {"loss": (self(clean.lerp(noise, time), time) - (noise - clean)).square().mean((1, 2, 3))}

    def generate(self, seeds, sampling):
        x = ExampleRandom.for_seeds(seeds, self.device).normal("noise", *self.shape)
        for step in range(sampling.steps, 0, -1):
            x = x - self(x, x.new_full((len(x), 1), step / sampling.steps)) / sampling.steps
        return x

    def decode(self, samples):
        return ((samples + 1) * 127.5).clamp(0, 255).byte()

    def picture_side(self):
        return self.shape[-1]
