"""An autoencoder as one file, under the latent diffusion code's names or diffusers'."""

from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import read_weights


def read_autoencoder(network: Any, path: Path, key: str) -> Any:
    """Loads the file's weights into `network` and returns it. Other tensors, such as a discriminator's, are ignored."""
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    weights, wanted = read_weights(path), network.state_dict()
    unlike = f"{key}={path} is not an autoencoder like the pipeline's own, which is an {type(network).__name__}"
    try:
        if not wanted.keys() <= weights.keys():
            weights = convert_ldm_vae_checkpoint(weights, network.config)
        network.load_state_dict({name: weights[name] for name in wanted})
    except (KeyError, RuntimeError, AttributeError, TypeError) as error:
        raise UserError(f"{unlike}. Give a file of that kind, or a diffusers folder.") from error
    return network
