"""The YAML of ostris's ai-toolkit, whose first process describes a run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_diffusion.config.compose import flatten
from lightning_diffusion.data.captioned.prompt_file import parse_prompt
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import names_under, with_suffix_in
from lightning_diffusion.other_trainers.conversion import (
    FLOW,
    SD,
    WHOLE_LOKR_RANK,
    Conversion,
    anything,
    flag,
    name,
    number,
    refuse_base,
    text,
    whole,
)
from lightning_diffusion.other_trainers.optimizers import carry_optimizer, carry_schedule

_RECIPES = {
    **dict.fromkeys(("sd1", "sd15", "sd2", "sdxl"), SD),
    **dict.fromkeys(("flux2_klein_4b", "flux2_klein_9b", "zimage", "krea2", "qwen_image_2", "qwen_image_21"), FLOW),
    "anima": FLOW,
}
_FLAGGED_BASES = {"is_flux": "flux", "is_v3": "sd3", "is_lumina2": "lumina2", "is_pixart": "pixart", "is_xl": "sdxl"}
_GENERAL = {
    "trigger_word": ("data.trigger", text),
    "training_seed": ("seed", whole),
    "train.batch_size": ("data.batch_size", whole),
    "train.steps": ("trainer.max_steps", whole),
    "train.max_grad_norm": ("trainer.gradient_clip_val", number),
    "train.gradient_checkpointing": ("activation_checkpointing", flag),
    "train.noise_offset": ("model.offset_noise", number),
    "save.save_every": ("save_every", whole),
    "save.max_step_saves_to_keep": ("keep_checkpoints", whole),
    "sample.sample_every": ("eval_every", whole),
}
# A dataset's keys, each with our key, its key in a kohya dataset file, and its kind.
_OF_A_DATASET = {
    "caption_dropout_rate": ("condition_dropout", "caption_dropout_rate", number),
    "token_dropout_rate": ("data.tag_dropout", "caption_tag_dropout_rate", number),
    "shuffle_tokens": ("data.shuffle_tags", "shuffle_caption", flag),
    "keep_tokens": ("data.keep_tokens", "keep_tokens", whole),
    "flip_x": ("data.flip", "flip_aug", flag),
    "random_crop": ("data.random_crop", "random_crop", flag),
    "default_caption": ("data.default_caption", "class_tokens", text),
    "mask_path": ("data.mask_root", "conditioning_data_dir", text),
}
_NEEDLESS = (
    *(
        "training_folder",
        "device",
        "sqlite_db_path",
        "performance_log_every",
        "logging.*",
        "save.dtype",
        "save.save_format",
    ),
    *("train.dtype", "train.noise_scheduler", "train.train_unet", "train.unload_text_encoder", "train.cache_*"),
    *("train.xformers", "train.sdp", "train.force_first_sample", "train.switch_boundary_every", "sample.fps"),
    *("model.low_vram", "model.quantize_te", "model.qtype_te", "model.layer_offloading_*", "model.compile"),
    *("model.is_v2", "sample.sampler", "network.lokr_*", "network.conv_alpha"),
)
_IDLE = {
    **{"train.content_or_style": "balanced", "train.loss_type": "mse", "sample.num_frames": 1},
    **{"sample.network_multiplier": 1, "train.max_denoising_steps": 1000},
}


def convert_ai_toolkit(path: Path, content: Any, recipe: str | None, base: str | None) -> Conversion:
    """Converts the file. `base` replaces its model, and `recipe` the one that its settings suggest."""
    try:
        run_name, (process, *further) = content["config"].get("name"), content["config"]["process"]
        source = flatten({**process, "name": run_name})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not ai-toolkit's configuration: it needs `config:`, with a list `process:`."
        ) from error
    conversion = Conversion(path, source, remarks={"process": "only the first is converted"} if further else {})
    conversion.drop_idle(_IDLE)
    if (kind := conversion.take("type", name, "sd_trainer")) not in ("sd_trainer", "ui_trainer", "diffusion_trainer"):
        conversion.remarks["type"] = f"the job is plain fine-tuning, and not {kind}"
    _base(conversion, recipe, base)
    # Not in its `training_folder`, where ai-toolkit keeps its own run of this name.
    conversion.put("run_dir", f"runs/{conversion.take('name', text, 'imported')}")
    _datasets(conversion)
    _adapter(conversion)
    conversion.carry(_GENERAL)
    _optimization(conversion)
    _previews(conversion)
    if conversion.take("train.diff_output_preservation", flag):
        conversion.carry({"train.diff_output_preservation_class": ("data.class_word", text)})
        weight = conversion.take("train.diff_output_preservation_multiplier", number, 1.0)
        conversion.put("model.preservation_weight", weight)
    conversion.ignore(["train.diff_output_*", *([] if conversion.source.get("save.push_to_hub") else ["save.hf_*"])])
    conversion.ignore(_NEEDLESS)
    return conversion


def _base(conversion: Conversion, recipe: str | None, base: str | None) -> None:
    flagged = [family for key, family in _FLAGGED_BASES.items() if conversion.take(f"model.{key}", flag)]
    family = conversion.take("model.arch", name, flagged[0] if flagged else "sd1").partition(":")[0]
    own = conversion.take("model.name_or_path")
    if family not in _RECIPES and not base:
        raise refuse_base(conversion.path, family)
    if not (base or own):
        raise UserError(f"{conversion.path} names no model. Add model.pretrained=<its base>.")
    conversion.job.update({"recipe": recipe or _RECIPES.get(family, FLOW), "model.pretrained": base or own})
    if not base:
        conversion.carry({"model.vae_path": ("model.autoencoder", text)})
    if family not in _RECIPES:  # These suit only the other model.
        conversion.ignore(["sample.guidance_scale", "sample.sample_steps"])
    if conversion.job["recipe"] == SD:
        conversion.carry({"train.min_snr_gamma": ("model.min_snr_gamma", number)})
        conversion.carry({"model.is_v_pred": ("model.prediction_type", lambda value: flag(value) and "v_prediction")})
        conversion.carry({"train.train_text_encoder": ("model.train_text_encoder", flag)})
        return
    if not base:
        conversion.carry({"model.assistant_lora_path": ("model.training_adapter", text)})
    if conversion.source.get("train.timestep_type") in ("sigmoid", "shift", "linear"):
        kind = conversion.take("train.timestep_type")
        conversion.put("model.mu", None if kind == "shift" else 0.0)
        conversion.put("model.time_distribution", "uniform" if kind == "linear" else None)


def _reference_folders(conversion: Conversion, start: str) -> list[str]:
    named = conversion.take(f"{start}control_path", anything) or []
    numbered = (conversion.take(f"{start}control_path_{number}") for number in (1, 2, 3))
    return [text(folder) for folder in (*(named if isinstance(named, list) else [named]), *numbered) if folder]


def _datasets(conversion: Conversion) -> None:
    datasets = conversion.take("datasets", anything)
    if not (isinstance(datasets, list) and all(isinstance(one, dict) for one in datasets)):
        raise UserError(f"{conversion.path} has no list of datasets.")
    subsets, resolutions = [], []
    for index, dataset in enumerate(datasets):
        start = f"datasets[{index}]."
        conversion.source.update({f"{start}{key}": value for key, value in dataset.items()})
        conversion.drop_idle({f"{start}{key}": 1 for key in ("network_weight", "num_frames", "num_repeats")})
        subset = {"image_dir": conversion.take(f"{start}folder_path") or conversion.take(f"{start}dataset_path")}
        if not subset["image_dir"]:
            raise UserError(f"{conversion.path} has a dataset without a folder_path.")
        kinds = {key: (theirs, kind) for key, (_, theirs, kind) in _OF_A_DATASET.items()}
        for key, (theirs, kind) in {**kinds, "num_repeats": ("num_repeats", whole), "is_reg": ("is_reg", flag)}.items():
            if value := conversion.take(f"{start}{key}", kind):
                subset[theirs] = value
        if (ending := conversion.take(f"{start}caption_ext", name, "txt").lstrip(".")) not in ("txt", "caption"):
            subset["caption_extension"] = ending
        if conversion.job["recipe"] == FLOW and (references := _reference_folders(conversion, start)):
            if len(datasets) == 1:
                conversion.put("data.reference_root", references if len(references) > 1 else references[0])
            elif len(references) == 1:
                subset["control_directory"] = references[0]
            else:
                raise UserError(f"{conversion.path} has several datasets, so each can have only one control_path.")
        subsets.append(subset)
        resolutions.append(conversion.take(f"{start}resolution", _resolutions, [512]))
        idle = ["cache_*", "buckets", "shrink_video_to_frames", "do_i2v", "fps", "num_workers"]
        conversion.ignore(
            f"{start}{key}" for key in [*idle, *([] if "conditioning_data_dir" in subset else ["mask_min_value"])]
        )
    if len(subsets) == 1 and "caption_extension" not in subsets[0]:
        conversion.put("data.root", subsets[0]["image_dir"])
        for ours, theirs, _ in _OF_A_DATASET.values():
            conversion.put(ours, subsets[0].get(theirs))
    else:
        subsets = [{**one, "image_dir": folder} for one in subsets for folder in _folders(conversion, one["image_dir"])]
        # JSON's strings, numbers and booleans are TOML's too.
        tables = (
            "".join(f"{key} = {json.dumps(v, ensure_ascii=False)}\n" for key, v in one.items()) for one in subsets
        )
        conversion.dataset_file = "[[datasets]]\n" + "".join(f"\n[[datasets.subsets]]\n{table}" for table in tables)
    conversion.put("data.resolution", resolutions[0] if len(resolutions[0]) > 1 else resolutions[0][0])
    conversion.job.update({"data.buckets": True, "data.caption_lines": "whole"})
    for index, own in enumerate(resolutions):
        if own != resolutions[0]:
            conversion.remarks[f"datasets[{index}].resolution"] = "every dataset gets the first one's"


def _folders(conversion: Conversion, root: str) -> list[str]:
    """Returns each folder with images under `root`. ai-toolkit reads subfolders, and a dataset file does not."""
    if not Path(root).is_dir():
        conversion.remarks["datasets"] = "its folders are not here, so images in their subfolders are not listed"
        return [root]
    folders = {Path(image).parent for image in with_suffix_in(names_under(Path(root)), IMAGE_SUFFIXES)}
    return sorted(folder.as_posix() for folder in folders if folder.name != "_controls") or [root]


def _resolutions(value: Any) -> list[int]:
    return sorted({whole(side) for side in (value if isinstance(value, list) else [value])})


def _adapter(conversion: Conversion) -> None:
    if not any(key.startswith("network.") for key in conversion.source):
        conversion.put("model.adapter", "none")
        return
    take, is_sd = conversion.take, conversion.job["recipe"] == SD
    kind, rank = take("network.type", name, "lora"), take("network.linear", whole) or take("network.rank", whole, 4)
    alpha = take("network.linear_alpha", number) or take("network.alpha", number, 1.0)
    if kind not in ("lora", "dora", "lokr"):
        conversion.remarks["network.type"], kind = f"the job trains a LoRA in the place of {kind}", "lora"
    if kind == "lokr" and take("network.lokr_full_rank", flag, True):
        rank = alpha = WHOLE_LOKR_RANK
    if weights := take("network.pretrained_lora_path"):
        conversion.put("init_from", weights)  # It decides the adapter.
    else:  # For a transformer, ai-toolkit replaces alpha by the rank.
        conversion.job.update({"model.adapter": kind, "model.rank": rank, "model.alpha": alpha if is_sd else rank})
        conversion.put("model.targets", "kohya" if is_sd else None)
        conversion.put("model.lokr_factor", take("network.lokr_factor", whole, -1) if kind == "lokr" else None)
    if kind != "lokr" and (dropout := take("network.dropout", number)):
        conversion.put("model.dropout", dropout)
        conversion.remarks["network.dropout"] = "model.dropout drops whole rank components"
    quantization = take("model.qtype", name, "")
    if take("model.quantize", flag):
        conversion.put("model.quantize", "nf4" if quantization.startswith(("uint3", "uint4", "qint4")) else "int8")
    conversion.ignore([] if is_sd else ["network.conv"])  # A transformer has no convolutions.


def _optimization(conversion: Conversion) -> None:
    take, start = conversion.take, "train.optimizer_params."
    batches = take("train.gradient_accumulation", whole, 1) * take("train.gradient_accumulation_steps", whole, 1)
    conversion.put("trainer.accumulate_grad_batches", batches if batches > 1 else None)
    arguments = {
        key.removeprefix(start): take(key, anything) for key in list(conversion.source) if key.startswith(start)
    }
    general = take("train.lr", number)
    rate = take("train.unet_lr", number) or general
    has_rates = carry_optimizer(
        conversion, "train.optimizer", take("train.optimizer", name, "adamw"), rate, arguments, start[:-1]
    )
    if has_rates and conversion.job.get("model.train_text_encoder") and conversion.job["optimizer"] != "prodigy":
        conversion.carry({"train.text_encoder_lr": ("model.text_encoder_lr", number)})
    warmup = take("train.lr_scheduler_params.num_warmup_steps", whole, 0)
    carry_schedule(conversion, "train.lr_scheduler", take("train.lr_scheduler", name, "constant"), warmup, None)
    decay = take("train.ema_config.ema_decay", number, 0.999)
    conversion.put("callbacks.ema.decay", decay if take("train.ema_config.use_ema", flag) else None)


def _previews(conversion: Conversion) -> None:
    take = conversion.take
    if take("train.disable_sampling", flag):
        conversion.job["callbacks.previews"] = None
        conversion.ignore(["sample.*", "train.skip_first_sample"])
        return
    conversion.put("callbacks.previews.at_start", False if take("train.skip_first_sample", flag) else None)
    sizes = {
        f"sample.{key}": (f"sample.{key}", lambda side: max(32, whole(side) // 32 * 32)) for key in ("width", "height")
    }
    conversion.carry(sizes)
    conversion.carry({"sample.sample_steps": ("sample.steps", whole), "sample.neg": ("sample.negative_prompt", text)})
    conversion.carry({"sample.guidance_scale": ("sample.guidance", number)})
    seed, walks = take("sample.seed", whole), take("sample.walk_seed", flag, False)
    entries, prompts = take("sample.samples", list) or take("sample.prompts", list, []), []
    for index, entry in enumerate(entries):
        line = parse_prompt(_under_kohyas_names(entry), f"{conversion.path} prompt {index + 1}")
        if "data.trigger" not in conversion.job:  # ai-toolkit then puts nothing in its place.
            line = line._replace(text=line.text.replace("[trigger]", "").strip())
        if line.seed is None and seed is not None and seed >= 0:
            line = line._replace(seed=seed + index * walks)
        conversion.remarks.update({f"sample.prompts: {option}": "" for option in line.unused})
        prompts.append(line.entry)
    conversion.put("sample.prompts", prompts or None)


def _under_kohyas_names(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return str(entry).replace(" --cfg ", " --l ").replace(" --seed ", " --d ")
    names = {"neg": "negative_prompt", "guidance_scale": "scale"}
    return {names.get(key, key): value for key, value in entry.items()}
