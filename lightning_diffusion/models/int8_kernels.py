"""Triton kernels for int8 products on NVIDIA's GPUs.

torch's own product returns int32, and scaling that takes several passes over memory, which cost more than the product
saves. Here the scales are applied while the sums are still in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
# Tiles that are computed one after another share their rows, which then stay in the L2 cache.
_TILE_ROWS_TOGETHER = tl.constexpr(8)


@triton.jit
def _scaled_columns(row: tl.tensor, column_scales: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    exact = tl.load(row + columns, columns < width, other=0).to(tl.float32)
    if column_scales is not None:
        exact *= tl.load(column_scales + columns, columns < width, other=0)
    return exact


@triton.jit
def _quantize_rows(
    x: tl.tensor, column_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, width: tl.tensor, STEP: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros([STEP], tl.float32)
    for start in range(0, width, STEP):
        exact = _scaled_columns(x + row * width, column_scales, start + tl.arange(0, STEP), width)
        # A maximum would pass over NaN.
        largest = tl.maximum(largest, tl.where(exact == exact, tl.abs(exact), float("inf")))
    scale = tl.maximum(tl.max(largest) / 127, _TINY)
    tl.store(scales + row, scale)
    for start in range(0, width, STEP):
        columns = start + tl.arange(0, STEP)
        exact = _scaled_columns(x + row * width, column_scales, columns, width)
        tl.store(values + row * width + columns, tl.floor(exact / scale + 0.5).to(tl.int8), columns < width)


@triton.jit
def _transpose(matrix: tl.tensor, result: tl.tensor, height: tl.tensor, width: tl.tensor, SIDE: tl.constexpr) -> None:
    rows = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[None, :]
    inside = (rows < height) & (columns < width)
    tl.store(result + columns * height + rows, tl.load(matrix + rows * width + columns, inside), inside)


@triton.jit(do_not_specialize=["height"])
def _scaled_product(
    left: tl.tensor,
    right: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tiles_together = _TILE_ROWS_TOGETHER * tl.cdiv(width, COLUMNS)
    first = tl.program_id(0) // tiles_together * _TILE_ROWS_TOGETHER
    place, count = tl.program_id(0) % tiles_together, tl.minimum(tl.cdiv(height, ROWS) - first, _TILE_ROWS_TOGETHER)
    rows = ((first + place % count) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns, inner = place // count * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)

    # Past the edge, a tile reads the first rows again, which is faster than a mask. Those sums are not stored.
    left += (rows % height)[:, None] * depth + inner[None, :]
    right += (columns % width)[None, :] * depth + inner[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, depth, STEP):
        if depth % STEP == 0:
            a, b = tl.load(left + start), tl.load(right + start)
        else:
            a = tl.load(left + start, inner[None, :] < depth - start, other=0)
            b = tl.load(right + start, inner[:, None] < depth - start, other=0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)

    exact = sums.to(tl.float32) * tl.load(row_scales + rows, rows < height)[:, None]
    if column_scales is not None:
        exact *= tl.load(column_scales + columns, columns < width)[None, :]
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(result + rows[:, None] * width + columns[None, :], exact.to(result.dtype.element_ty), inside)


def quantize_rows(x: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns what `int8.quantize_rows` does, in one kernel."""
    values, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _quantize_rows[(len(x),)](x.contiguous(), column_scales, values, scales, x.shape[1], STEP=1024)
    return values, scales


def _transposed(matrix: Tensor) -> Tensor:
    """Returns a contiguous transpose. torch's copy moves a byte at a time."""
    if not matrix.is_contiguous():
        return matrix.t().contiguous()
    result, side = matrix.new_empty(matrix.shape[::-1]), 128
    _transpose[tuple(triton.cdiv(size, side) for size in matrix.shape)](matrix, result, *matrix.shape, SIDE=side)
    return result


TILE = {"ROWS": 128, "COLUMNS": 128, "STEP": 128, "num_warps": 4, "num_stages": 3}


@torch.library.custom_op("lightning_diffusion::int8_product", mutates_args=())
def scaled_product(
    left: Tensor, row_scales: Tensor, right: Tensor, column_scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Returns diag(`row_scales`)·left·right·diag(`column_scales`) for int8 matrices."""
    (height, depth), width = left.shape, right.shape[1]
    result = left.new_empty(height, width, dtype=dtype)
    tiles = triton.cdiv(height, TILE["ROWS"]) * triton.cdiv(width, TILE["COLUMNS"])
    with torch.cuda.device_of(left):
        # Tensor cores read both int8 operands along the axis that is summed.
        operands = left.contiguous(), _transposed(right), row_scales.contiguous(), column_scales
        _scaled_product[(tiles,)](*operands, result, height, width, depth, **TILE)
    return result


@scaled_product.register_fake
def _(left: Tensor, row_scales: Tensor, right: Tensor, column_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=dtype)
