"""The training TOML of kohya's sd-scripts and musubi-tuner, whose keys are their command lines' options."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from lightning_diffusion.config.compose import flatten
from lightning_diffusion.data.captioned.buckets import side_of_area
from lightning_diffusion.data.captioned.kohya_toml import stated_keys
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.stored_tensors import list_tensors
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

_FLOW_MODULES = ("lora_zimage", "lora_flux_2", "lora_krea2", "lora_anima")
_GENERAL_MODULES = ("", "lora", "lokr", "loha", "kohya", "dylora", "lora_fa", "oft", "locon_kohya")
_OTHER_BASES = {
    "t5xxl": "FLUX.1 or SD 3",
    "gemma2": "Lumina",
    "text_encoder1": "a video model",
    "t5": "Wan",
}
_OF_THE_DATASET = {
    "train_batch_size": ("data.batch_size", whole),
    "bucket_reso_steps": ("data.bucket_step", whole),
    "min_bucket_reso": ("data.bucket_min", whole),
    "max_bucket_reso": ("data.bucket_max", whole),
    "bucket_no_upscale": ("data.bucket_no_upscale", flag),
    "flip_aug": ("data.flip", flag),
    "random_crop": ("data.random_crop", flag),
    "shuffle_caption": ("data.shuffle_tags", flag),
    "keep_tokens": ("data.keep_tokens", whole),
    "keep_tokens_separator": ("data.keep_tokens_separator", text),
    "caption_dropout_rate": ("condition_dropout", number),
    "caption_tag_dropout_rate": ("data.tag_dropout", number),
}
_GENERAL = {
    "seed": ("seed", lambda value: max(0, whole(value))),
    "gradient_accumulation_steps": ("trainer.accumulate_grad_batches", whole),
    "gradient_checkpointing": ("activation_checkpointing", flag),
    "reg_data_dir": ("data.prior_root", text),
    "masked_loss": ("data.masked_loss", flag),
    "noise_offset": ("model.offset_noise", number),
    "sample_prompts": ("sample.prompts", text),
}
_OF_SD = {
    "min_snr_gamma": ("model.min_snr_gamma", number),
    "zero_terminal_snr": ("model.zero_terminal_snr", flag),
    "v_parameterization": ("model.prediction_type", lambda value: flag(value) and "v_prediction"),
    "max_token_length": ("model.max_tokens", lambda value: whole(value) > 77 and whole(value)),
}
_NEEDLESS = (
    *("cache_*", "vae_batch_size", "vae_chunk_size", "skip_cache_check"),
    *("xformers", "sdpa", "mem_eff_attn", "flash_attn", "flash3", "sage_attn", "split_attn", "attn_mode", "dynamo_*"),
    *("mixed_precision", "full_bf16", "full_fp16", "no_half_vae", "lowram", "highvram", "compile*", "cuda_*"),
    *("max_data_loader_n_workers", "persistent_data_loader_workers", "num_cpu_threads_per_process", "ddp_*"),
    *("save_model_as", "save_precision", "save_state*", "save_last_n_epochs_state", "save_last_n_steps_state"),
    *("logging_dir", "log_*", "console_log_*", "v2", "sdxl", "sample_at_first", "fp8_scaled", "fp8_llm", "fp8_vl"),
    *(
        "fp8_text_encoder",
        "disable_mmap*",
        "use_pinned_memory_for_block_swap",
        "dim_from_weights",
        "config_file",
        "epoch",
    ),
)
_IDLE = {
    **{"loss_type": "l2", "prior_loss_weight": 1, "lr_scheduler_power": 1, "weighting_scheme": "none"},
    **{"max_timestep": 1000, "dataset_repeats": 1, "token_warmup_min": 1, "caption_separator": ",", "clip_skip": 1},
    **{"noise_offset_type": "original", "sigmoid_scale": 1, "lr_scheduler_num_cycles": 1},
}


def convert_kohya(path: Path, content: Mapping[str, Any], recipe: str | None, base: str | None) -> Conversion:
    """Converts the file. `base` replaces its model, and `recipe` the one that its settings suggest."""
    if "datasets" in content:
        raise UserError(f"{path} is a dataset file, which `train` reads as it is. Give it as data.root.")
    # Those scripts ignore the names of the tables.
    conversion = Conversion(path, {key.rpartition(".")[2]: value for key, value in flatten(dict(content)).items()})
    conversion.drop_idle(_IDLE)
    module = conversion.take("network_module", name, "").rpartition(".")[2]
    _base(conversion, module, recipe, base)
    if folder := conversion.take("output_dir"):
        conversion.put("run_dir", (PureWindowsPath(folder) / conversion.take("output_name", text, "last")).as_posix())
    elif output_name := conversion.take("output_name"):
        conversion.put("run_dir", f"runs/{output_name}")
    _data(conversion)
    _adapter(conversion, module)
    _optimization(conversion)
    conversion.carry(_GENERAL)
    if "data.prior_root" in conversion.job or conversion.job.get("data.root", "").lower().endswith(".toml"):
        conversion.put("model.prior_loss_weight", conversion.take("prior_loss_weight", number))
    for theirs, ours in (("save", "save_every"), ("sample", "eval_every")):
        epochs, steps = (conversion.take(f"{theirs}_every_n_{unit}", whole) for unit in ("epochs", "steps"))
        conversion.put(f"{ours}_epochs" if epochs else ours, epochs or steps or None)
        if epochs and steps and theirs == "save":
            conversion.remarks["save_every_n_steps"] = "the job saves by epochs alone"
    conversion.ignore(_NEEDLESS)
    return conversion


def _base(conversion: Conversion, module: str, recipe: str | None, base: str | None) -> None:
    is_flow = bool({"dit", "qwen3"} & conversion.source.keys()) or module not in _GENERAL_MODULES
    other = next((family for key, family in _OTHER_BASES.items() if conversion.source.get(key)), None)
    if module not in (*_FLOW_MODULES, *_GENERAL_MODULES):
        other = f"the model of networks.{module}"
    if module == "lora_flux_2" and "klein" not in conversion.take("model_version", name, "klein"):
        other = "FLUX.2 dev"
    if other and not base:
        raise refuse_base(conversion.path, other)
    own = conversion.take("dit") or conversion.take("pretrained_model_name_or_path")
    if not (base or own):
        raise UserError(f"{conversion.path} names no model. Add model.pretrained=<its base>.")
    conversion.job.update({"recipe": recipe or (FLOW if is_flow or other else SD), "model.pretrained": base or own})
    if not base:
        conversion.carry({"vae": ("model.autoencoder", text), "text_encoder": ("model.text_encoder", text)})
        conversion.carry({"qwen3": ("model.text_encoder", text)})
    if conversion.job["recipe"] == SD:
        conversion.carry(_OF_SD)
        skip = conversion.take("clip_skip", whole)
        if skip and not _is_sdxl(conversion):  # sd-scripts takes it for SDXL, and does not use it.
            conversion.put("model.clip_skip", skip)
    elif not other:
        _training_times(conversion)


def _is_sdxl(conversion: Conversion) -> bool:
    """Tells SDXL by its file if that is here, and else by the settings and names that go with it."""
    base, source = conversion.job["model.pretrained"], conversion.source
    with suppress(UserError):
        return any(key.startswith("conditioner.embedders.1.") for key in list_tensors(Path(base))[0])
    has_settings = any(source.get(key) for key in ("sdxl", "no_half_vae", "cache_text_encoder_outputs"))
    is_large = bool(re.search(r"\d{4}", str(source.get("resolution", ""))))
    return has_settings or is_large or bool(re.search("(?i)xl|pony|illustrious|noob", PureWindowsPath(base).name))


def _training_times(conversion: Conversion) -> None:
    kind, shift = conversion.take("timestep_sampling", name), conversion.take("discrete_flow_shift", number)
    if kind in ("sigmoid", "uniform") or (kind == "shift" and (shift or 0) > 0):
        conversion.put("model.mu", round(math.log(shift), 4) if kind == "shift" else 0.0)
    elif kind and not kind.endswith("_shift"):  # Those follow the image's size, as ours do.
        conversion.remarks["timestep_sampling"] = "the job has the family's usual logit-normal times"
    if kind == "uniform":
        conversion.put("model.time_distribution", "uniform")
    else:
        conversion.carry({"sigmoid_scale": ("model.time_deviation", number)})
    ends = [conversion.take("min_timestep", number, 0) / 1000, conversion.take("max_timestep", number, 1000) / 1000]
    conversion.put("model.time_range", None if ends == [0, 1] else ends)
    weights = conversion.source.get("base_weights")
    weights = weights[0] if isinstance(weights, list) and len(weights) == 1 else weights
    if isinstance(weights, str) and conversion.source.get("base_weights_multiplier") in (None, 1, [1]):
        conversion.put("model.training_adapter", weights)  # Those scripts merge it into the base.
        conversion.ignore(["base_weights*"])


def _data(conversion: Conversion) -> None:
    if dataset := conversion.take("dataset_config"):
        conversion.put("data.root", dataset)
        conversion.ignore(["train_data_dir", "reg_data_dir", "in_json"])
        _leave_to_dataset_file(conversion, Path(dataset))
    elif folder := conversion.take("train_data_dir"):
        conversion.put("data.root", folder)
    else:
        conversion.put("required", ["data.root"])
        conversion.remarks["train_data_dir"] = "it is absent, so give data.root"
    if conversion.take("caption_extension", name, "txt").lstrip(".") not in ("txt", "caption"):
        conversion.remarks["caption_extension"] = "only .txt and .caption are read, unless a dataset file names another"
    buckets = conversion.take("enable_bucket", flag, None if dataset else False)
    if sides := conversion.take("resolution", _sides):
        if sides[0] != sides[-1] and not buckets:
            conversion.put("data.fixed_size", sides)
        else:
            conversion.put("data.resolution", side_of_area(sides))
    conversion.put("data.buckets", buckets)
    if buckets is False or conversion.source.get("bucket_no_upscale"):  # The limits then have no effect there.
        conversion.ignore(["min_bucket_reso", "max_bucket_reso"])
    if not dataset:
        conversion.source.setdefault("train_batch_size", 1)
    conversion.carry(_OF_THE_DATASET)


def _leave_to_dataset_file(conversion: Conversion, path: Path) -> None:
    """Keeps out of the job what the dataset file states. In those scripts that file wins, and here the job would."""
    subsets = stated_keys(path) if path.is_file() else [{"resolution", "batch_size", "enable_bucket"}]
    for key in set.union(*subsets):
        option = "train_batch_size" if key == "batch_size" else key
        if all(key in subset for subset in subsets):
            conversion.ignore([option])
        elif conversion.source.pop(option, None):
            conversion.remarks[option] = f"some subsets of {path.name} set it, so add it to that file's [general]"


def _sides(value: Any) -> list[int]:
    sides = [whole(side) for side in (value if isinstance(value, list) else re.split(r"[,x ]+", str(value).strip()))]
    if len(sides) > 2 or min(sides) < 1:
        raise ValueError(value)
    return sides


def _arguments(value: Any) -> dict[str, Any]:
    """Reads a list such as `["weight_decay=0.1", "betas=(0.9, 0.99)"]`."""
    arguments = {}
    for entry in value if isinstance(value, list) else re.split(r"\s+(?=\w+=)", text(value).strip()):
        key, _, given = (part.strip() for part in text(entry).strip('" ').partition("="))
        try:
            arguments[key] = ast.literal_eval(given[:200].capitalize() if given in ("true", "false") else given[:200])
        except (ValueError, SyntaxError):
            arguments[key] = given
    return arguments


def _adapter(conversion: Conversion, module: str) -> None:
    is_sd = conversion.job["recipe"] == SD
    if not (module or conversion.source.get("network_dim")):
        conversion.put("model.adapter", "none")
        if is_sd and conversion.take("train_text_encoder", flag):
            conversion.put("model.train_text_encoder", True)
        return
    arguments = conversion.take("network_args", _arguments, {})
    algorithm = str(arguments.pop("algo", module)).lower()
    kind = (
        "lokr" if algorithm == "lokr" else "dora" if arguments.pop("dora_wd", None) or algorithm == "dora" else "lora"
    )
    if algorithm not in ("", "lora", "locon", "locon_kohya", "lokr", "dora", "kohya") and "lora_" not in algorithm:
        conversion.remarks["network_module"] = f"the job trains a LoRA in the place of {algorithm}"
    rank, alpha = conversion.take("network_dim", whole, 4), conversion.take("network_alpha", number, 1.0)
    if weights := conversion.take("network_weights"):
        conversion.put("init_from", weights)  # It decides the adapter.
    else:
        conversion.job.update({"model.adapter": kind, "model.rank": rank, "model.alpha": alpha or rank})
        conversion.put("model.targets", "kohya" if is_sd else None)
        if kind == "lokr":
            conversion.put("model.lokr_factor", arguments.pop("factor", -1))
            if arguments.pop("full_matrix", False) or rank >= WHOLE_LOKR_RANK:  # LyCORIS then ignores alpha.
                conversion.job.update({"model.rank": WHOLE_LOKR_RANK, "model.alpha": WHOLE_LOKR_RANK})
    if kind != "lokr":
        by_rank, by_value = arguments.pop("rank_dropout", None), conversion.take("network_dropout", number)
        conversion.put("model.dropout", by_rank or by_value or None)
        if by_value:
            conversion.remarks["network_dropout"] = "model.dropout drops whole rank components, as rank_dropout does"
    conversion.remarks.update({f"network_args.{key}": "" for key, value in arguments.items() if value})
    if [key for key in ("fp8_base", "fp8_base_unet") if conversion.take(key, flag)]:
        conversion.put("model.quantize", "int8")
    conversion.carry({"blocks_to_swap": ("model.swap_blocks", whole)})
    if conversion.source.get("network_train_text_encoder_only"):
        conversion.remarks["network_train_text_encoder_only"] = "the UNet is trained too"
    is_frozen = conversion.take("network_train_unet_only", flag) or conversion.source.get("cache_text_encoder_outputs")
    if is_sd and not is_frozen and conversion.source.get("text_encoder_lr") not in (0, [0], [0, 0]):
        conversion.put("model.train_text_encoder", True)
        conversion.put("model.text_targets", None if weights else "kohya")


def _optimization(conversion: Conversion) -> None:
    take = conversion.take
    kind = take("optimizer_type", name, "adamw8bit" if take("use_8bit_adam", flag) else "adamw")
    arguments = take("optimizer_args", _arguments, {})
    if kind == "adafactor":
        arguments.setdefault("relative_step", True)
    general = take("learning_rate", number)
    if conversion.source.get("unet_lr") == 0:
        conversion.remarks["unet_lr"] = "the UNet is always trained, so it gets the general learning rate"
    if carry_optimizer(
        conversion, "optimizer_type", kind, take("unet_lr", number) or general, arguments, "optimizer_args"
    ):
        rates = take("text_encoder_lr", anything) or take("learning_rate_te", anything) or general
        if conversion.job.get("model.train_text_encoder") and conversion.job["optimizer"] != "prodigy" and rates:
            conversion.source["text_encoder_lr"] = rates[0] if isinstance(rates, list) else rates
            conversion.put("model.text_encoder_lr", take("text_encoder_lr", number) or None)
    epochs, steps = take("max_train_epochs", whole), take("max_train_steps", whole)
    conversion.put("trainer.max_epochs" if epochs else "trainer.max_steps", epochs or steps or 1600)
    steps = None if epochs else steps
    warmup, schedule = take("lr_warmup_steps", number, 0), take("lr_scheduler", name, "constant")
    if 0 < warmup < 1 and not steps:
        conversion.remarks["lr_warmup_steps"] = "it is a share of a length that is not known; set schedule.warmup_steps"
    warmup_steps = round(warmup * (steps or 0) if warmup < 1 else warmup)
    carry_schedule(conversion, "lr_scheduler", schedule, warmup_steps, take("lr_scheduler_num_cycles", whole) or None)
    if schedule == "cosine_with_min_lr":
        conversion.carry({"lr_scheduler_min_lr_ratio": ("schedule.final_factor", number)})
    conversion.job["trainer.gradient_clip_val"] = take("max_grad_norm", number, 1.0) or None
