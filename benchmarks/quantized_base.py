"""FLUX.2 klein 4B at full size with random weights: the host's memory while it loads quantised, and one real step.

python -m benchmarks.quantized_base <folder with 8 GB free> [further words for train]
"""

import json
import multiprocessing
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image

from benchmarks.full_size import with_random_weights
from lightning_diffusion.commands.cli import main
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.models.frozen_base import FrozenBase
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.runtime.hardware import peak_memory_mb, resident_bytes

KLEIN = "black-forest-labs/FLUX.2-klein-base-4B"


def write_pipeline(folder: Path) -> None:
    """The transformer and the autoencoder have their full size. The text encoder has only its full width."""
    from transformers import AutoConfig, Qwen3ForCausalLM

    shutil.copytree(open_family("miniature").source, folder, ignore=shutil.ignore_patterns("transformer", "vae"))
    config = AutoConfig.from_pretrained(folder / "text_encoder", hidden_size=2560)
    Qwen3ForCausalLM(config).save_pretrained(folder / "text_encoder")
    family = open_family(str(folder))
    family.tokenizer.model_max_length = 512
    family.tokenizer.save_pretrained(folder / "tokenizer")
    with without_weights(with_random_weights):
        klein = open_family(KLEIN)
        vae = klein.autoencoder().network
        type(vae).from_config(vae.config).save_pretrained(folder / "vae")
        network = klein.network(torch.bfloat16)
        for weight in network.parameters():  # The random weights share their memory, which safetensors refuses.
            weight.data = weight.data.to(torch.bfloat16, copy=True)
        network.save_pretrained(folder / "transformer")


def measure(folder: Path, words: list[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    load = FrozenBase.load

    def timed_load(base: FrozenBase) -> None:
        before, start = resident_bytes(), time.perf_counter()
        load(base)
        weights = sum(tensor.nbytes for tensor in [*base.network.parameters(), *base.network.buffers()])
        figures.update(
            loading_seconds=time.perf_counter() - start,
            weights_gib=(weights + base.host_bytes) / 2**30,
            before_loading_gib=before / 2**30,
            peak_gib=peak_memory_mb(torch.device("cpu")) / 2**10,  # Mapped files count too.
        )

    FrozenBase.load = timed_load  # type: ignore[method-assign, assignment]
    (data := folder / "data").mkdir()
    Image.radial_gradient("L").save(data / "0.png")
    (data / "0.txt").write_text("a photo of sks dog")
    places = [f"model.pretrained={folder / 'klein'}", f"data.root={data}", f"run_dir={folder / 'run'}"]
    short = ["data.resolution=128", "data.num_workers=0", "trainer.max_steps=1", "eval_every=0", "log_every=1"]
    main("train", ["experiment=flux2_klein_lora", "model.quantize=int8", *places, *short, *words])
    step = json.loads((folder / "run" / "metrics.jsonl").read_text())
    return {**figures, "peak_over_weights": figures["peak_gib"] / figures["weights_gib"], **step}


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[1]) as scratch:
        # In another process, whose memory is not counted.
        writer = multiprocessing.get_context("spawn").Process(target=write_pipeline, args=[Path(scratch, "klein")])
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit("The pipeline could not be written.")
        print(json.dumps(measure(Path(scratch), sys.argv[2:]), indent=2))
