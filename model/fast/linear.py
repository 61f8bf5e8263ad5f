"""Linear layers with constant weights, for the CPU.

Decoding one token reads every weight once, and is bound by memory bandwidth. So the fewer bytes a
weight takes, the faster the decoding is.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

LinearFn = Callable[[Tensor], Tensor]  # (B, T, in_features) -> (B, T, out_features)
LinearFactory = Callable[[Tensor], LinearFn]  # from a float32 weight matrix on the CPU
QUANTIZED = torch.ops.quantized
PACKED_BATCH_SIZE = 16  # the batch size for which oneDNN chooses its layout
TILE_ROWS = 96  # a tile's float32 accumulators fill 12 of AVX2's 16 registers
INT8_OUTLIER_COLUMNS = 4
# Above these sizes a matmul is compute-bound, so it is faster with dequantized weights.
MAX_TILED_BATCH_SIZE = 3
MAX_HALF_TILED_TOKENS = 24
MAX_INT8_TILED_TOKENS = 96


def build_plain_linear(weight: Tensor) -> LinearFn:
    return partial(F.linear, weight=weight)


def build_packed_linear(weight: Tensor, dtype: torch.dtype = torch.float32) -> LinearFn:
    """Reorder `weight` into oneDNN's blocked layout once, rather than at every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), PACKED_BATCH_SIZE)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x.to(dtype), packed, None, "none", [], "").float()


def build_half_linear(
    weight: Tensor, dtype: torch.dtype, batched_fallback: LinearFactory
) -> LinearFn:
    """Store `weight` in the 16-bit `dtype`."""
    out_features = len(weight)
    tiles = tile_weight(weight).to(dtype, memory_format=torch.contiguous_format)
    flat_tiles = tiles.flatten(0, 1)
    tile_count, column_count, _ = tiles.shape

    def sum_bags(x: Tensor) -> Tensor:
        indices, offsets = build_bag_indices(tile_count, column_count, x.numel() // column_count)
        scales = x.expand(tile_count, -1, -1, -1).to(dtype).flatten()  # per_sample_weights
        return torch.embedding_bag(flat_tiles, indices, offsets, False, 0, False, scales, True)[0]

    def build_fallback() -> LinearFn:
        return batched_fallback(tiles.mT.flatten(0, 1)[:out_features].float())

    return dispatch_by_token_count(sum_bags, out_features, MAX_HALF_TILED_TOKENS, build_fallback)


def build_int8_linear(weight: Tensor, batched_fallback: LinearFactory) -> LinearFn:
    """Weight-only int8 quantization, with a scale and an offset for each column of a tile.

    The activations are not quantized: a trained model's have a few outliers, beside which the
    others would round to zero. The outliers multiply the columns with the largest weights, so each
    of those columns is stored twice, the second time as its quantization error.
    """
    quantize = QUANTIZED.embedding_bag_byte_prepack
    dequantize = QUANTIZED.embedding_bag_byte_unpack
    embedding_bag = QUANTIZED.embedding_bag_byte_rowwise_offsets.default
    out_features, in_features = weight.shape
    float_tiles = tile_weight(weight)
    column_maxima = torch.maximum(weight.amax(dim=0), -weight.amin(dim=0))
    outlier_columns = column_maxima.topk(min(INT8_OUTLIER_COLUMNS, in_features)).indices
    outliers = float_tiles[:, outlier_columns].contiguous()
    tiles = quantize(torch.cat([float_tiles, outliers - dequantize(quantize(outliers))], dim=1))
    flat_tiles = tiles.flatten(0, 1)
    tile_count, column_count, _ = tiles.shape
    # By token count, the index in the flattened input of what multiplies each stored column.
    columns = torch.cat([torch.arange(in_features), outlier_columns])
    input_indices = [
        columns + in_features * torch.arange(token_count)[:, None]
        for token_count in range(MAX_TILED_BATCH_SIZE + 1)
    ]

    def sum_bags(x: Tensor) -> Tensor:
        token_count = x.numel() // in_features
        indices, offsets = build_bag_indices(tile_count, column_count, token_count)
        scales = x.take(input_indices[token_count]).expand(tile_count, -1, -1).flatten()
        return embedding_bag(flat_tiles, indices, offsets, False, 0, False, scales, None, True)

    def build_fallback() -> LinearFn:
        stored = dequantize(tiles).mT.flatten(0, 1)[:out_features]
        errors = stored[:, in_features:]
        return batched_fallback(stored[:, :in_features].index_add(1, outlier_columns, errors))

    return dispatch_by_token_count(sum_bags, out_features, MAX_INT8_TILED_TOKENS, build_fallback)


def tile_weight(weight: Tensor) -> Tensor:
    """(out_features, in_features) -> (tiles, in_features, TILE_ROWS), padded with zero rows.

    A matrix-vector product is a weighted sum of columns, which is what an embedding bag computes.
    One bag sums one tile for one token.
    """
    if padding := -len(weight) % TILE_ROWS:
        weight = F.pad(weight, (0, 0, 0, padding))
    return weight.unflatten(0, (-1, TILE_ROWS)).mT


@cache
def build_bag_indices(
    tile_count: int, column_count: int, token_count: int
) -> tuple[Tensor, Tensor]:
    """Return every bag's column indices, and each bag's offset. Matrices of one shape share them.

    A tile's bags are adjacent, so it is read from memory once and then from the CPU's cache.
    """
    columns = torch.arange(tile_count * column_count, dtype=torch.int32)
    indices = columns.view(tile_count, 1, -1).expand(-1, token_count, -1).flatten()
    return indices, torch.arange(0, len(indices) + 1, column_count, dtype=torch.int32)


def dispatch_by_token_count(
    sum_bags: Callable[[Tensor], Tensor],
    out_features: int,
    max_tiled_tokens: int,
    build_fallback: Callable[[], LinearFn],
) -> LinearFn:
    """Use the tiled kernel `sum_bags` for few tokens, and dequantized weights for many.

    The dequantized weights are cached for a large batch, but not for a long prompt.
    """
    get_cached_fallback = cache(build_fallback)

    def multiply_tokens(x: Tensor) -> Tensor:
        batch_size, length, _ = x.shape
        sums = sum_bags(x).view(-1, batch_size * length, TILE_ROWS).transpose(0, 1)
        outputs = sums.to(torch.float32, memory_format=torch.contiguous_format)
        outputs = outputs.reshape(batch_size, length, -1)
        if outputs.shape[-1] > out_features:  # remove the last tile's padding
            return outputs[..., :out_features].contiguous()
        return outputs

    def linear(x: Tensor) -> Tensor:
        batch_size, length, in_features = x.shape
        token_count = batch_size * length
        if token_count == 1:  # the sums are already in order
            return sum_bags(x).float().resize_(1, 1, out_features)
        if token_count <= MAX_TILED_BATCH_SIZE:
            return multiply_tokens(x)
        if batch_size > MAX_TILED_BATCH_SIZE:
            return get_cached_fallback()(x)
        if token_count > max_tiled_tokens:
            return build_fallback()(x)
        groups = x.reshape(1, token_count, in_features).split(MAX_TILED_BATCH_SIZE, dim=1)
        outputs = torch.cat([multiply_tokens(group) for group in groups], dim=1)
        return outputs.view(batch_size, length, -1)

    return linear
