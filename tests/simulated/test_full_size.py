"""Every experiment at its full size, through the real commands, on a simulated GPU that holds no values."""

import pytest
import torch
import trimesh
from PIL import Image

from benchmarks.full_size import briefly, save_constant_checkpoint, substitutes
from lightning_diffusion import DiffusionModule, UltraTexDecoderModule, UltraTexModule
from lightning_diffusion.commands.resolve import resolve
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.verbs import OPEN_KEYS
from lightning_diffusion.files.tensors import save_tensors
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.recipes.ultratex.decoder.files import original_state
from lightning_diffusion.recipes.ultratex.fused_lora import original_pairs
from lightning_diffusion.training.weights import stored_state
from tests.conformance.recipes import experiments
from tests.forks import in_a_fork
from tests.running import command, metrics, planned
from tests.simulated import needs_cuda_build, simulate

pytestmark = [pytest.mark.slow, needs_cuda_build]


def on_the_device(*words, gib=80):
    """The peak in GiB."""
    from lightning_diffusion.commands import model_choice, train

    simulate(values=False, capability=(8, 6) if "model.quantize=int8" in words else (9, 0))
    torch.cuda.get_device_properties(0).total_memory = gib * 2**30
    for module, name in ((train, "build_module"), (model_choice, "load_model"), (model_choice, "module_of")):
        setattr(module, name, on_meta(getattr(module, name)))
    with without_weights():
        command(*words)
    return torch.cuda.max_memory_allocated() / 2**30


def on_24_gb(*words):
    return on_the_device(*words, gib=24)


def on_meta(build):
    def built(*args, **kwargs):
        with torch.device("meta"):
            return build(*args, **kwargs)

    return built


def trained(tmp_path, name, *further, coverage=1.0):
    words = [*substitutes(name, tmp_path, coverage), *briefly(name), f"run_dir={tmp_path / 'run'}", *further]
    peak = in_a_fork(on_the_device, "train", *words, HF_HUB_OFFLINE="1", LIGHTNING_DIFFUSION_CACHE=str(tmp_path / "c"))
    assert metrics(tmp_path / "run")[-1]["step"] == 2 and list(tmp_path.glob("run/previews/*.png"))
    return peak


SMALL_CARDS = {
    "flux2_klein_lora": ("rtx3060", 12),
    "zimage_lora": ("rtx3060", 12),
    "krea2_lora": ("rtx4090", 24),
    "qwen21_lora": ("rtx3060", 12),
    "anima_lora": ("8gb", 8),
}


@pytest.mark.parametrize("name", experiments(without=SMALL_CARDS))
def test_an_experiment_fits_as_planned(name, tmp_path):
    card = "rtx3060" if name == "sdxl_lora" else "h100"
    plan, peak = planned(tmp_path, f"experiment={name}", f"card={card}"), trained(tmp_path, name)
    print(f"{name}: planned {plan['peak_memory_gib']:.2f} GiB, simulated {peak:.2f} GiB")
    assert peak <= 76 and plan["fits"]
    assert plan["peak_memory_gib"] == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize(
    ("name", "words", "card", "gib"),
    [
        ("maskdit_imagenet256", [], "rtx4090", 24),
        *(
            pytest.param(name, [], *card, marks=[] if "klein" in name else [pytest.mark.thorough])
            for name, card in SMALL_CARDS.items()
        ),
        pytest.param("krea2_lora", [], "rtx3060", 12, marks=pytest.mark.thorough),
        pytest.param("sdxl_lora", ["model.half_precision_base=false"], "rtx3060", 12, marks=pytest.mark.thorough),
    ],
)
def test_what_fit_finds_does_fit(name, words, card, gib, tmp_path):
    plan = planned(tmp_path, f"experiment={name}", *words, f"card={card}", "fit=true")
    assert plan["fits"] and (plan["overrides"] or name == "anima_lora")
    peak = trained(tmp_path, name, *words, *plan["overrides"])
    print(f"{name} {plan['overrides']}: planned {plan['peak_memory_gib']:.2f} GiB, simulated {peak:.2f} GiB")
    assert peak < gib - 1 and plan["peak_memory_gib"] == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("adapter", ["lora", pytest.param("none", marks=pytest.mark.thorough)])
def test_sdxl_samples_within_10_gib(adapter, tmp_path):
    config = resolve(
        compose("train", to_overrides(["experiment=sdxl_lora", f"model.adapter={adapter}"], OPEN_KEYS["train"]))
    ).plain()
    with without_weights(), torch.device("meta"):
        weights = stored_state(build(config["model"], DiffusionModule, "model"))
    save_constant_checkpoint(tmp_path / "a.ckpt", config, weights)
    words = ["sample", f"checkpoint={tmp_path / 'a.ckpt'}", f"out={tmp_path}", "seeds=0", "steps=1", "prompt=a dog"]
    peak = in_a_fork(on_the_device, *words, HF_HUB_OFFLINE="1")
    print(f"{adapter}: {peak:.2f} GiB")
    assert peak < 10 - 1 and Image.open(tmp_path / "000000.png").size == (1024, 1024)


@pytest.mark.parametrize(
    ("backbone", "words"),
    [
        ("qwen21", ["data.resolution=1024"]),
        pytest.param("flux2", ["data.resolution=1024", "model.quantize=int8_weights"], marks=pytest.mark.thorough),
    ],
)
def test_published_ultratex_weights_texture_a_cube_within_24_gb(backbone, words, tmp_path):
    published, home = FAMILIES[backbone].published, tmp_path / backbone
    with without_weights(), torch.device("meta"):
        module = UltraTexModule(backbone, pretrained=published)
        decoder = original_state(UltraTexDecoderModule(backbone, pretrained=published).model)
    lora = {
        f"base_model.model.{name}.lora_{letter}.default.weight": matrix
        for name, pair in original_pairs(module.model, None).items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    for name, tensors in (("lora/dit_lora.safetensors", lora), ("decoder_step1.safetensors", decoder)):
        save_tensors(
            home / name, {key: torch.zeros(one.shape, dtype=torch.bfloat16) for key, one in tensors.items()}, {}
        )
    trimesh.creation.box().export(tmp_path / "cube.glb")
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    inputs = [f"mesh={tmp_path / 'cube.glb'}", f"reference={tmp_path / 'photo.png'}", "cut_out=false", "steps=2"]
    sampling = ["sample", f"checkpoint={home}", *inputs, "texture_size=256", f"out={tmp_path / 'out'}"]
    cache = str(tmp_path / "cache")
    peak = in_a_fork(on_24_gb, *sampling, HF_HUB_OFFLINE="1", LIGHTNING_DIFFUSION_CACHE=cache)
    plan = planned(tmp_path, f"experiment=ultratex_{backbone}", *words, "card=rtx4090")
    print(f"{backbone}: planned {plan['sampling_memory_gib']:.2f} GiB, simulated {peak:.2f} GiB")
    assert peak < 22 and plan["sampling_memory_gib"] > 0.85 * peak and (tmp_path / "out" / "000000.glb").exists()
