"""Matrix products in int8 (W8A8), after the Hadamard rotation of ConvRot (arXiv 2512.03673).

A few channels of a trained network's activations are far larger than the rest, and would leave the others few of the
255 levels. An orthogonal rotation R spreads them over their neighbours, and changes no product: (x·R)·(W·R)ᵀ = x·Wᵀ.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Below this width, rounding the inputs and scaling the outputs take longer than the integer product saves.
LEAST_WIDTH = 512
_LEAST_CUDA_ROWS = 17
_CPU_VALUES_AT_ONCE, _GPU_VALUES_AT_ONCE = 2**21, 2**26


def suits_int8(inputs: int, outputs: int) -> bool:
    """Returns whether a linear layer is wide enough to gain, and has the multiples that rotating and CUDA need."""
    mean_width = 2 * inputs * outputs / (inputs + outputs)
    return mean_width >= LEAST_WIDTH and inputs % 16 == 0 and outputs % 8 == 0


@torch.compiler.assume_constant_result
def is_fast_in_int8(device: torch.device) -> bool:
    """Returns whether the device gains from int8 products.

    NVIDIA's A100, H100 and B200 multiply bf16 so quickly that the extra passes over memory would cost more.
    """
    if device.type == "cuda" and not torch.version.hip:
        major, minor = torch.cuda.get_device_capability(device)
        return (major == 8 and minor > 0) or major == 12
    return device.type == "cpu" and torch.cpu._is_vnni_supported()


def hadamard(features: int, largest: int = 256) -> Tensor:
    """Returns the rotation for groups of features: the largest power of 4, up to `largest`, that divides their count.

    The matrix is symmetric and its own inverse, and its entries are exact in every floating-point type.
    """
    base = (torch.ones(4, 4, device="cpu") - 2 * torch.eye(4, device="cpu").flip(0)) / 2
    matrix = torch.ones(1, 1, device="cpu")
    while math.gcd(features, largest) % (4 * len(matrix)) == 0:
        matrix = torch.kron(matrix, base)
    return matrix


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Multiplies each group of `x`'s last axis by `rotation`."""
    return (x.reshape(-1, len(rotation)) @ rotation.to(x.dtype)).view(x.shape)


def quantize_rows(x: Tensor, column_scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the matrix x·diag(`column_scales`) as int8 values, and a float32 scale for each row.

    A row that is not finite has a scale that is not finite, so an overflow stays visible.
    """
    values, scales = [], []
    for rows in _pieces(x, 0, x.shape[1], multiple=16):
        rows = rows if column_scales is None else rows * column_scales
        largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).float()
        scales.append((largest / 127).clamp_min(torch.finfo(torch.float32).tiny))
        values.append((rows / scales[-1]).round_().to(torch.int8))
    return (values[0], scales[0]) if len(values) == 1 else (torch.cat(values), torch.cat(scales))


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns left·right in int32. CUDA needs more than 16 rows, and is fast only if `right` is column-major."""
    if not left.is_cuda:
        return torch._int_mm(left, right)
    rows = left.shape[0]
    if rows < _LEAST_CUDA_ROWS:
        left = functional.pad(left, (0, 0, 0, _LEAST_CUDA_ROWS - rows))
    return torch._int_mm(left.contiguous(), right.t().contiguous().t())[:rows]


def linear(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Returns x·Wᵀ for a matrix `x`, where W is the int8 `weight` with each row multiplied by its scale."""
    return _scaled_product(*quantize_rows(x), weight.t(), weight_scales, x.dtype)


def input_gradient(gradient: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Returns gradient·W, the gradient of `linear`'s input if its rounding is ignored."""
    return _scaled_product(*quantize_rows(gradient, weight_scales), weight, None, gradient.dtype)


def _scaled_product(
    left: Tensor, row_scales: Tensor, right: Tensor, column_scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if torch.compiler.is_compiling():
        exact = integer_product(left, right) * row_scales
        return (exact if column_scales is None else exact * column_scales).to(dtype)
    # A GPU's time goes into passes over memory, so each multiplication also converts the type.
    result, start = left.new_empty(left.shape[0], right.shape[1], dtype=dtype), 0
    for columns in _pieces(right, 1, left.shape[0], multiple=1024):
        place = slice(start, start + columns.shape[1])
        start = place.stop
        if column_scales is None:
            torch.mul(integer_product(left, columns), row_scales, out=result[:, place])
        else:
            torch.mul(integer_product(left, columns) * row_scales, column_scales[place], out=result[:, place])
    return result


def _pieces(matrix: Tensor, axis: int, values_each: int, multiple: int) -> Sequence[Tensor]:
    """Splits a matrix along `axis`, each entry of which leads to `values_each` temporary 32-bit values.

    On a CPU those then stay in the cache, and on a GPU they take little memory. The compiler needs no such help.
    """
    if torch.compiler.is_compiling():
        return [matrix]
    at_once = _CPU_VALUES_AT_ONCE if matrix.device == torch.device("cpu") else _GPU_VALUES_AT_ONCE
    return matrix.split(max(1, at_once // (multiple * max(1, values_each))) * multiple, axis)
