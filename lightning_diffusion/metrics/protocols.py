"""Whether a score was computed as a published protocol says, and so can stand beside other papers' figures."""

from typing import Any

from lightning_diffusion.metrics.features import INCEPTION_SHA256_PREFIX
from lightning_diffusion.metrics.scorer import RECONSTRUCTIONS, Scorer

_SAMPLES = 50_000
_VIT_LARGE = (1024, 24, 14)  # the width, the layers and the patch


def protocol_of(scorer: Scorer, count: int) -> dict[str, Any]:
    """Returns the protocol of the scorer's features, and how a score of `count` samples departs from it."""
    extractor: Any = scorer.extractor
    departures = [] if count == _SAMPLES else [f"{count:,} samples, not {_SAMPLES:,}"]
    if extractor.identity.startswith("inception"):
        name = "FID as in ADM (Dhariwal and Nichol, 2021)"
        if not extractor.identity.startswith(f"inception {INCEPTION_SHA256_PREFIX}"):
            departures.append("not the standard Inception weights")
    else:
        name, config = "FD-DINOv2 (Stein et al., 2023)", extractor.network.config
        if (
            config.hidden_size,
            config.num_hidden_layers,
            config.patch_size,
        ) != _VIT_LARGE or "registers" in config.model_type:
            departures.append("not DINOv2's ViT-L/14")
        if extractor.size != 224:
            departures.append(f"features at {extractor.size} px, not 224")
    if scorer.reference_kind == RECONSTRUCTIONS:
        departures.append("a reference of the autoencoder's reconstructions, not of real images")
    used, total = scorer.reference.count, scorer.reference_total
    if used and used < total:
        departures.append(f"a reference of {used:,} of the set's {total:,} images")
    elif used and not total and used < _SAMPLES:  # A file of statistics does not say how large its set was.
        departures.append(f"a reference of only {used:,} images")
    return {"name": name, "followed": not departures, "departures": departures}
