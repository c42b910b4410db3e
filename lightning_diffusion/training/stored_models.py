"""Getting a trained model back from a checkpoint, a run folder or an export."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from lightning_diffusion.checkpoint.folder import find_checkpoint
from lightning_diffusion.checkpoint.format import read_checkpoint, verify
from lightning_diffusion.checkpoint.posthoc_ema import rebuild
from lightning_diffusion.checkpoint.sharded import read_whole
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.build import build, find_class
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.sections import Section
from lightning_diffusion.config.trust import modules_named_in, require_trust
from lightning_diffusion.config.trust import trust as trust_modules
from lightning_diffusion.config.verbs import Weights
from lightning_diffusion.data.history import SplitRecord, SplitRule
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.export.privacy import require_local_paths
from lightning_diffusion.export.weights_file import is_safetensors, read_safetensors
from lightning_diffusion.models.frozen_base import bases_are_postponed
from lightning_diffusion.training.importing import ForeignWeights, ReadsForeignWeights
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.run import Run
from lightning_diffusion.training.weights import load_weights, stored_state

log = logging.getLogger(__name__)

M = TypeVar("M", bound=DiffusionModule)


@dataclass
class StoredModel:
    """The contents of a checkpoint or export.

    If sharded, `optimizer_states` and `posthoc_ema` hold `Unread` tensors.
    """

    path: Path
    config: TrainConfig
    weights: dict[str, Tensor]
    ema: dict[str, Tensor] | None = None
    step: int = 0
    identity: dict[str, Any] = field(default_factory=dict)
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    posthoc_ema: dict[str, Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)
    split: SplitRecord | SplitRule | None = None
    validation: str | None = None
    has_foreign_names: bool = False  # whether it is an adapter's file for other programs


@runtime_checkable
class ReadsPublished(Protocol):
    """A module class whose authors' weights may be given as `checkpoint=`."""

    def read_published(self, name: Path, settings: Mapping[str, Any]) -> StoredModel | None:
        """Reads the weights of that folder, file or Hub id, or returns None if it is none of theirs."""


def read_stored(path: Path, key: str) -> StoredModel:
    path = find_checkpoint(path, key)
    if is_safetensors(path):
        weights, config, contents, is_foreign, step = read_safetensors(path)
        parsed = TrainConfig.parse(config)
        return StoredModel(path, parsed, weights, step=step, contents=contents, has_foreign_names=is_foreign)
    checkpoint = read_checkpoint(path)
    verify(path)
    return StoredModel(
        path,
        TrainConfig.parse(checkpoint["config"]),
        read_whole(checkpoint["state_dict"]),
        read_whole(checkpoint.get("ema")),
        checkpoint["global_step"],
        checkpoint["identity"],
        checkpoint.get("optimizer_states", []),
        checkpoint.get("posthoc_ema"),
        checkpoint["notes"],
        checkpoint["contents"],
        checkpoint["split"],
        checkpoint["validation"],
    )


def load_model(
    checkpoint: str | Path,
    weights: Weights = "ema",
    *,
    ema_length: float | None = None,
    trust: Iterable[str] = (),
    **settings: Any,
) -> DiffusionModule:
    """Returns the trained model in evaluation mode, on the CPU, with its EMA weights if it has them.

    `ema_length` rebuilds a post-hoc EMA instead. `settings` replace stored `model.*` values, such as the path
    of an autoencoder that has moved. `trust` names modules of other projects that the checkpoint may import.
    """
    stored = read_stored(Path(checkpoint), "checkpoint")
    trust_modules([*trust, *modules_named_in(settings)])
    return module_of(stored, chosen_weights(stored, weights, ema_length), settings)


def module_of(stored: StoredModel, chosen: Mapping[str, Tensor], settings: Mapping[str, Any]) -> DiffusionModule:
    """Builds the stored model with the `chosen` weights, and with `settings` in the place of its own."""
    require_trust(stored.config.sample, stored.path)
    model = replaced(stored, settings)
    if stored.has_foreign_names:
        foreign = _as_foreign(stored, model)
        model, chosen = {**model, **foreign.settings}, dict(foreign.weights)
    config = stored.config.model_copy(update={"model": Section(model)})
    module = build(config.model, DiffusionModule, "model")
    for key in settings.keys() & module.architecture_keys:
        if settings[key] != stored.config.model.get(key):
            raise UserError(f"model.{key} is fixed by the weights, at {stored.config.model.get(key)}.")
    load_weights(module, chosen, stored.path)
    # Whoever names another base means to use that one.
    named = {f"model.{key}" for key in (*settings, *(module.single_file_keys if "pretrained" in settings else ()))}
    contents = {name: content for name, content in stored.contents.items() if name.partition("/")[0] not in named}
    module.run = Run(config, stored.identity, notes=stored.notes, contents=contents, split=stored.split)
    module.progress.step = stored.step
    if not bases_are_postponed():
        check_pretrained_parts(module)
    return module.eval()


def _as_foreign(stored: StoredModel, model: Mapping[str, Any]) -> ForeignWeights:
    kind = find_class(model["_target_"], DiffusionModule, "model")
    if isinstance(kind, ReadsForeignWeights) and (foreign := kind.read_foreign(stored.path, model)):
        return foreign
    raise UserError(f"{stored.path} is marked as an adapter, which its model cannot read.")


def reload_weights(module: DiffusionModule, stored: StoredModel, weights: Weights, ema_length: float | None) -> None:
    """Gives `module` the weights of another checkpoint with the same settings. Its frozen base stays loaded."""
    chosen: Mapping[str, Tensor] = chosen_weights(stored, weights, ema_length)
    if stored.has_foreign_names:
        chosen = _as_foreign(stored, module.run.config.model).weights
    load_weights(module, chosen, stored.path)
    module.progress.step = stored.step


def check_pretrained_parts(module: DiffusionModule) -> None:
    """Refuses pretrained parts that are no longer those of the stored run."""
    for name, find in module.pretrained_parts().items():
        if name in module.run.contents and find() != module.run.contents[name]:
            key, _, part = name.partition("/")
            word = as_argument(key, module.hparams.get(key.removeprefix("model.")))
            raise UserError(
                f"The {part} of {word} has changed since this model was trained. "
                f"Give the {key} that it had, or type that one to use it all the same."
            )


def replaced(stored: StoredModel, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored `model` section with `settings` in the place of its own."""
    model = {**stored.config.model, **settings}
    require_trust(model, stored.path)
    kind = find_class(model["_target_"], DiffusionModule, "model")
    parameters = inspect.signature(kind).parameters
    if "_target_" in settings and not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        model = {key: value for key, value in model.items() if key in parameters or key in settings}
    if "pretrained" in settings:
        has_only_moved = Path(str(settings["pretrained"])).name == Path(str(stored.config.model.get("pretrained"))).name
        stale = [] if has_only_moved else [*kind.derived_keys.get("pretrained", ())]
        stale += [] if Path(str(settings["pretrained"])).is_file() else kind.single_file_keys
        model.update({key: None for key in stale if key in model and key not in settings})
    require_local_paths(model, stored.path)
    return model


def chosen_weights(stored: StoredModel, weights: Weights, ema_length: float | None) -> dict[str, Tensor]:
    if ema_length is not None and weights != "ema":
        raise UserError("ema_length chooses an average, so it cannot go with weights=model.")
    average = stored.ema if ema_length is None else rebuild(stored.path, read_whole(stored.posthoc_ema), ema_length)
    return {**stored.weights, **(average if weights == "ema" and average else {})}


def load_part(path: Path, key: str, kind: type[M], description: str) -> M:
    """Loads a trained model that another one builds on, and names in its setting `key`."""
    if not path.exists():
        raise UserError(f"{key}={path} does not exist. Set it to where that model is now.")
    part = load_model(find_checkpoint(path, key))
    if not isinstance(part, kind):
        raise UserError(f"{key}={path} is not {description}.")
    return part


def _new_part(name: str, known: Iterable[str]) -> str:
    """Returns the outermost module around the weight `name` that has none of the `known` weights."""
    owners = accumulate(name.split("."), "{}.{}".format)
    return next(owner for owner in owners if not any(other.startswith(f"{owner}.") for other in known))


def initialize_from(module: DiffusionModule, path: Path, optimizer: bool = False) -> Mapping[str, Tensor] | None:
    """Loads the weights for a new stage of training, and returns their EMA if there is one.

    The module may have gained parts, but must have a place for every stored weight.
    """
    stored = read_stored(path, "init_from")
    recipe, theirs = stored.config.recipe, stored.config.model
    if recipe and module.run.config.recipe not in (None, recipe):
        raise UserError(f"init_from={path} belongs to the recipe {recipe}, not {module.run.config.recipe}.")
    differing = [key for key in module.architecture_keys if key in theirs and theirs[key] != module.hparams[key]]
    if differing:
        found = " ".join(as_argument(f"model.{key}", theirs[key]) for key in differing)
        ours = " ".join(as_argument(f"model.{key}", module.hparams[key]) for key in differing)
        raise UserError(f"init_from={path} has {found}, but this run has {ours}. Make them agree.")
    own = stored_state(module)
    fresh = {name: tensor for name, tensor in own.items() if name not in stored.weights}
    gained = [name for name in fresh if not name.startswith(module.training_only)]
    spare = {name for name in stored.weights.keys() - own.keys() if name.startswith(module.training_only)}

    def adapted(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**{name: tensor for name, tensor in weights.items() if name not in spare}, **fresh}

    load_weights(module, adapted(stored.weights), stored.path)
    if gained:
        parts = listing(list(dict.fromkeys(_new_part(name, stored.weights) for name in gained)), 6)
        if optimizer:
            raise UserError(f"{path} has no optimizer state for the new {parts}, so leave out init_optimizer.")
        log.info("These parts are new, and keep their initial weights: %s.", parts)
    prefixes = [prefix for prefix in module.training_only if any(name.startswith(prefix) for name in [*fresh, *spare])]
    if helpers := " and ".join(prefix.split(".")[-2] for prefix in prefixes):
        if optimizer:
            raise UserError(f"Only one of this run and {path} has a {helpers}, so leave out init_optimizer.")
        log.info("The %s %s.", helpers, "starts afresh" if fresh else "is left behind")
    if optimizer:
        kind = stored.identity.get("optimizer._target_", "torch.optim.AdamW")
        if not any(state["state"] for state in stored.optimizer_states):
            raise UserError(f"init_from={path} has no optimizer state, so leave out init_optimizer.")
        if kind != module.run.config.optimizer.class_path:
            raise UserError(f"init_optimizer=true needs the optimizer of {path}, which is {kind}.")
        module.run.optimizer_states = deepcopy(read_whole(stored.optimizer_states))  # Otherwise the file stays mapped.
    return stored.ema and adapted(stored.ema)
