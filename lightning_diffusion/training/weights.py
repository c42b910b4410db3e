"""Which of a module's weights are trained and stored, and loading them strictly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.models.frozen import Frozen


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def frozen_networks(module: nn.Module) -> list[Frozen]:
    """Returns the `Frozen` networks that are attributes of `module` or of its children."""
    values = (value for part in (module, *module.children()) for value in vars(part).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Frozen)))


def stored_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns the state without the frozen parameters, which come from their own pretrained source."""
    frozen = {name for name, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return {name: tensor for name, tensor in module.state_dict().items() if name not in frozen}


def check_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Refuses `weights` unless they have exactly the names and shapes of the stored state."""
    expected = stored_state(module)
    problems = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            problems.append(f"{name} is not in the model")
        elif tensor.shape != expected[name].shape:
            problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")
    if problems:
        raise UserError(f"The weights in {origin} do not fit this model: {listing(problems, 4, '; ')}.")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    check_weights(module, weights, origin)
    module.load_state_dict(weights, strict=False)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Puts `module` into evaluation mode without gradients. Afterwards each part is back in the mode it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        # Evaluation has shapes of its own, for which compiling would cost more than it saves.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for part, training in modes.items():
            part.training = training
