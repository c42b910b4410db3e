"""What runs in the place of CUDA's kernels."""

import torch
from torch._decomp import decomposition_table
from torch.nn import functional

aten = torch.ops.aten
_CUDA_ONLY = {aten._fused_rms_norm, aten._fused_rms_norm_backward}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_stock_attention = functional.scaled_dot_product_attention


def with_values(func, args, kwargs):
    operator = func.overloadpacket
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return with_values(func, args, kwargs)
    if operator is aten._int_mm:
        _check_integer_product(*args)
    if operator in _CUDA_ONLY:
        return decomposition_table[func](*args, **kwargs)
    if operator in (aten._softmax, aten._log_softmax) and args[2]:  # Only CUDA widens as it goes.
        return func(args[0].float(), args[1], False)
    if operator is aten._softmax_backward_data:
        return func(*args[:3], args[0].dtype).to(args[3])
    if operator in _PRODUCTS and args[0].itemsize == 2:
        return _accumulated_in_float32(func, args, kwargs)
    return func(*args, **kwargs)


def _check_integer_product(left, right):
    """CUDA's own rules on shapes, and the one layout that cuBLASLt's integer kernels take on every GPU."""
    if len(left) <= 16 or left.shape[1] % 8 or right.shape[1] % 8:
        raise RuntimeError(f"CUDA's _int_mm cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    if not (left.is_contiguous() and right.t().is_contiguous()):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def _accumulated_in_float32(func, args, kwargs):
    """As tensor cores do, and many times faster than a CPU that emulates 16 bits."""
    if len(types := {x.dtype for x in args if isinstance(x, torch.Tensor)}) > 1:
        raise RuntimeError(f"{func} expected its tensors to have one type, but got {types}")
    result = func(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(args[0].dtype)
    return tuple(x if x is None else x.to(args[0].dtype) for x in result)


def without_values(func, args, kwargs, to_device):
    """Whatever reaches the host is all ones."""
    from lightning_diffusion.planning.shapes import TensorLayout, outcome, rebuilt

    if func is aten._local_scalar_dense.default:
        return True if args[0].dtype == torch.bool else 1
    if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
        return func(*args, **kwargs)
    if func._schema.is_mutable:
        return None
    if not to_device:
        shape, dtype = args[0].shape, kwargs.get("dtype") or args[0].dtype
        ones = torch.ones((), dtype=dtype).expand(shape)
        # Offloaded activations would fill this machine, as would the model that Lightning brings back at the end.
        return ones if shape.numel() >= 2**18 else ones.clone()
    if func.overloadpacket in _CUDA_ONLY:
        return decomposition_table[func](*args, **kwargs)
    return rebuilt(outcome(func, args, kwargs).result, TensorLayout.on_meta)


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """torch would ask the card which kernel to use. This one, like CUDA's fused ones, keeps no matrix of scores."""
    if not query.is_cuda:
        return _stock_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    if attn_mask is not None:
        attn_mask = (torch.where(attn_mask, 0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask).to(query)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def flex_with_values(query, key, value, block_mask, kernel_options):
    """Visits the listed tiles, and asks the mask's function only in the partial ones."""

    def listed(counts, columns):
        places = torch.arange(columns.shape[-1], device=query.device)
        tiles = ((columns[..., None] == places) & (places < counts[..., None])[..., None]).any(-2)
        return tiles.repeat_interleave(block_mask.BLOCK_SIZE[0], -2).repeat_interleave(block_mask.BLOCK_SIZE[1], -1)

    head, row, column = (torch.arange(size, device=query.device) for size in (*query.shape[1:3], key.shape[2]))
    asked = block_mask.mask_mod(0, head[:, None, None], row[:, None], column)
    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    whole = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return fused_attention(query, key, value, whole | (partial & asked))


def flex_without_values(query, key, value, block_mask, kernel_options):
    output = fused_attention(query, key, value)
    return _Keeping.apply(output, *(part for part in block_mask.as_tuple() if isinstance(part, torch.Tensor)))


class _Keeping(torch.autograd.Function):
    """The real kernel keeps its lists of tiles for the backward pass."""

    @staticmethod
    def forward(context, output, *lists):
        context.save_for_backward(*lists)
        return output.view_as(output)

    @staticmethod
    def backward(context, incoming):
        return incoming, *[None] * len(context.saved_tensors)
