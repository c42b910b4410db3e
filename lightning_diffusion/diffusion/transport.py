"""A distance between two sets of samples, by entropic optimal transport (Cuturi, 2013)."""

import torch
from torch import Tensor

# The entropy's weight, where a typical cost is 1.
_ENTROPY, _ROUNDS = 0.02, 10


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Returns ‖a_i − b_j‖² as (..., n, m), for rows of shape (..., n, width) and (..., m, width)."""
    return a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT


@torch.no_grad()
def transport_plan(costs: Tensor, entropy: float = _ENTROPY, rounds: int = _ROUNDS) -> Tensor:
    """Returns Sinkhorn's plan for (..., n, m) costs. Its rows sum to 1/n, and its columns tend to sums of 1/m.

    The count of rounds is fixed, so that a GPU never waits for a test of convergence.
    """
    logits = -costs / entropy
    columns = torch.zeros_like(logits[..., :1, :])
    for _ in range(rounds):
        rows = -(logits + columns).logsumexp(-1, keepdim=True)
        columns = -(logits + rows).logsumexp(-2, keepdim=True)
    return (logits + columns).softmax(-1) / costs.shape[-2]


def transport_divergence(generated: Tensor, real: Tensor) -> Tensor:
    """Returns T(X, Y) − ½·T(X, X) − ½·T(Y, Y) for sets X and Y of shape (..., n, width).

    T is the cost of the transport plan, in units of the median squared distance from X to Y. The first term pulls
    samples towards real examples, and the second pushes them apart, which keeps their variety. Within one set no row is
    paired with itself, so the result is near 0 for two draws from one distribution.
    """
    # Distances ignore a common offset, which would only cost precision.
    centre = real.mean(-2, keepdim=True)
    generated, real = generated - centre, real - centre
    across = squared_distances(generated, real)
    values = across.detach().flatten(-2).sort().values
    unit = values[..., values.shape[-1] // 2, None, None].clamp_min(1e-8)
    pairs = torch.stack([across, squared_distances(generated, generated), squared_distances(real, real)]) / unit
    itself = torch.eye(generated.shape[-2], dtype=torch.bool, device=generated.device)
    allowed = torch.cat([pairs[:1], pairs[1:].masked_fill(itself, torch.inf)])
    to_real, among_generated, among_real = (transport_plan(allowed) * pairs).sum((-2, -1))
    return to_real - (among_generated + among_real) / 2
