"""What the suite must know about each recipe. In any text here, `{name}` stands for the fixture of that name."""

import re
from dataclasses import dataclass, field

import pytest

from lightning_diffusion.config.search_path import choices

SHORT = (
    "data.batch_size=4 trainer.accelerator=cpu trainer.max_steps=4 schedule.shape=constant schedule.warmup_steps=0 "
    "log_every=1 eval_every=0 callbacks.previews.count=3 optimizer.eps=1e-4"
)


@dataclass(frozen=True)
class Recipe:
    train: str
    variants: dict[str, str]  # Further words that take other paths through training. The first is also killed.
    sample: str
    evaluate: str
    score: str
    sizes: tuple[str, ...]
    too_large: dict[str, str]  # by verb
    lone: str  # leaves one example, asset or song to train on
    indivisible: str | None = None
    prepare: str | None = None
    from_the_hub: str | None = None  # a key that can name a hub id
    extra: tuple[str, ...] = ()  # the modules of the extra that has the recipe's name
    learnable: str = ""  # if the usual data is noise
    guidable: str | None = ""  # to give guidance two conditions that differ; None without any condition
    fp8: str = ""  # to have layers that fp8 can take
    replacing: dict[str, str] = field(default_factory=dict)  # a variant's own `train`


_PICTURE_SCORES = "seeds=0-3 features=dinov2 dinov2_model={tiny_teacher} dinov2_size=28"
_CAPTIONED = "data.root={captioned} data.buckets=true data.flip=true data.val_size=3 sample.steps=2"
_FLOW = "data.root={captioned} data.flip=true data.val_size=3 data.resolution=32 sample.steps=2 optimizer.lr=1e-3"
_LORA = "model.adapter=lora model.rank=4"

RECIPES = {
    "maskdit": Recipe(
        train="data.root={photos} data.flip=true data.val_size=3 model.width=32 model.depth=2 model.heads=2 "
        "model.decoder_width=16 model.decoder_depth=1 model.decoder_heads=2 sample.steps=2",
        variants={"masked": "", "dit": "model.objective=ddpm model.learn_variance=true sample.solver=ancestral"},
        sample="guidance=2",
        evaluate=_PICTURE_SCORES,
        score="fd_dinov2",
        sizes=("data.resolution", "model.width", "model.depth", "model.heads", "model.patch"),
        too_large={
            "train": "model.width=65536",
            "sample": "seeds=0-59999 batch_size=60000",
            "evaluate": "seeds=0-59999 batch_size=60000",
        },
        lone="data.val_size=11",
        indivisible="data.resolution=15",
        prepare="source={photos} model.autoencoder={tiny_autoencoder} data.resolution=16",
        from_the_hub="prepare model.autoencoder",
        learnable="data.root=null",
    ),
    "latent_unet": Recipe(
        train=f"{_CAPTIONED} model.autoencoder=miniature model.text_encoder=miniature",
        variants={"buckets": ""},
        sample="prompt=red guidance=2",
        evaluate=_PICTURE_SCORES,
        score="fd_dinov2",
        sizes=("data.resolution", "model.depth", "model.heads", "model.max_tokens"),
        too_large={
            "train": "model.widths=[65536,65536]",
            "sample": "width=8192 height=8192",
            "evaluate": "width=8192 height=8192",
        },
        lone="data.val_size=11",
        indivisible="data.resolution=15",
        prepare="source={captioned} model.autoencoder=miniature model.text_encoder=miniature data.resolution=16",
        from_the_hub="train model.text_encoder",
    ),
    "sd_finetune": Recipe(
        train=_CAPTIONED,
        variants={
            "sdxl_lora": f"model.pretrained=miniature-xl {_LORA} model.train_text_encoder=true model.min_snr_gamma=5 "
            "data.class_prompt=thing data.prior_count=2",
            "full": "data.random_crop=true data.shuffle_tags=true model.offset_noise=0.1",
        },
        sample="prompt=red guidance=2",
        evaluate=_PICTURE_SCORES,
        score="fd_dinov2",
        sizes=("data.resolution", "model.rank"),
        too_large={"train": "model.adapter=lora model.rank=100000000", "sample": "width=8192 height=8192"},
        lone="data.val_size=11",
        indivisible="data.resolution=15",
        from_the_hub="train model.pretrained",
    ),
    "flow_finetune": Recipe(
        train=f"{_FLOW} model.rank=4",
        variants={
            "int8": "model.quantize=int8 model.swap_blocks=3 data.buckets=true data.bucket_step=16 data.bucket_min=16",
            "zimage_dora": "model.family=zimage model.adapter=dora model.quantize=nf4 data.shuffle_tags=true",
            "krea2_full": "model.family=krea2 model.adapter=none",
            "qwen21": "model.family=qwen21 model.quantize=fp8",
            "anima": "model.family=anima data.tag_dropout=0.3 data.trigger=sks data.class_word=dog",
            "klein_edit": "data.root={pairs}/after data.reference_root={pairs}/before",
            "qwen21_edit": "model.family=qwen21 data.root={pairs}/after data.reference_root={pairs}/before",
        },
        replacing={"krea2_full": _FLOW},
        sample="prompt=red guidance=2",
        evaluate=_PICTURE_SCORES,
        score="fd_dinov2",
        sizes=("data.resolution", "model.rank"),
        too_large={"train": "model.rank=100000000", "sample": "width=8192 height=8192"},
        lone="data.val_size=11",
        indivisible="data.resolution=40",
        from_the_hub="train model.pretrained",
        learnable="optimizer.lr=1e-2",
    ),
    "ddpm_finetune": Recipe(
        train="data.root={photos} data.flip=true data.val_size=3 sample.steps=2",
        variants={"lora": _LORA},
        sample="",
        evaluate=_PICTURE_SCORES,
        score="fd_dinov2",
        sizes=("data.resolution", "model.rank"),
        too_large={"train": "model.adapter=lora model.rank=100000000"},
        lone="data.val_size=11",
        indivisible="data.resolution=15",
        from_the_hub="train model.pretrained",
        learnable="data.root=null",
        guidable=None,
    ),
    "ultratex": Recipe(
        train="data.root={assets} data.val_size=2 data.resolution=32 model.keep_ratio=0.7 sample.steps=2 "
        "sample.texture_size=64",
        variants={
            "qwen21_lora": f"{_LORA} model.block_indices=[0,2] data.resolution=64 sample.guidance=2",
            "krea2": "model.backbone=krea2 model.ref_timestep_zero=true",
            "flux2_lora": f"model.backbone=flux2 {_LORA} model.block_indices=[1]",
            "decoder": "stage=decoder model.backbone=krea2 model.autoencoder={video_autoencoder} optimizer.lr=1e-3",
        },
        replacing={"decoder": "data.root={assets} data.val_size=3 data.resolution=16"},
        sample="mesh={meshes}/ring004.glb reference={object_photo}",
        evaluate="",
        score="psnr",
        sizes=("data.resolution", "model.rank"),
        too_large={"train": "model.adapter=lora model.rank=100000000", "sample": "texture_size=8192"},
        lone="data.val_size=4",
        indivisible="data.resolution=40",
        prepare="source={meshes} data.resolution=16",
        from_the_hub="train model.pretrained",
        guidable="prompt=red",
        extra=("trimesh", "embreex", "xatlas"),
    ),
    "osufusion": Recipe(
        train="data.root={maps} data.val_size=2 model.width=8 model.head_width=4 model.attention_from=2 sample.steps=3",
        variants={
            "random_length": "data.mode=random_length data.rerate=true init_from={mapper} init_optimizer=true",
            "diffusion": "model.objective=diffusion condition_dropout=0",
            "full_dora": "data.mode=full model.adapter=dora model.rank=2 model.pretrained={mapper}",
        },
        sample="audio={songs}/set\\ 3/song.wav",
        evaluate="",
        score="onset_f1_25ms",
        sizes=("data.frames", "model.width", "model.depth", "model.heads"),
        too_large={"train": "model.width=65536 data.frames=256"},
        lone="data.val_size=3",
        prepare="source={songs}",
        extra=("librosa", "soundfile", "soxr", "rosu_pp_py", "av", "anyascii"),
        fp8="model.width=16 model.head_width=16",
    ),
}

# A recipe without an entry above fails here.
ALL = {name: RECIPES[name] for name in choices("recipe")}
VARIANTS = [f"{name}-{variant}" for name, recipe in ALL.items() for variant in recipe.variants]
# A variant without words of its own is the recipe itself.
FURTHER = [f"{name}-{variant}" for name, recipe in ALL.items() for variant, words in recipe.variants.items() if words]


# One variant of each recipe, with as many of its options on as any.
RICHEST = [f"{name}-{next(iter(recipe.variants))}" for name, recipe in ALL.items()]


def each(names):
    return pytest.mark.parametrize("user", list(names), indirect=True)


def each_and_its_variants(tier):
    """Each recipe, and under the mark `tier` its further variants."""
    return each([*ALL, *(pytest.param(name, marks=getattr(pytest.mark, tier)) for name in FURTHER)])


def each_with(attribute):
    return each(name for name, recipe in ALL.items() if getattr(recipe, attribute))


def experiments(without=()):
    """The experiments. Those that differ little from another are left to `make test-thorough`."""
    alike = ("maskdit_fashion", "maskdit_imagenet512", "sd15", "sd21", "osufusion_original", "ultratex_krea2")
    alike += ("qwen21_edit", "sit_xl2")
    return [
        pytest.param(
            name, marks=[pytest.mark.thorough] if name.startswith(alike) or re.search("finetune|turbo", name) else []
        )
        for name in choices("experiment")
        if name not in without
    ]
