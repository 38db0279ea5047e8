"""Triton kernels for the three memory-bound operations of ``fused_ops``, which defines what each computes.

All tensors are contiguous. Arithmetic is in float32, and no kernel uses atomics, so results are deterministic.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["row_count", "tap_count", "position_count", "padded_count"])
def normalise_kernel(
    features_pointer: tl.tensor,
    weights_pointer: tl.tensor,
    gradient_pointer: tl.tensor,
    output_pointer: tl.tensor,
    row_count: tl.tensor,
    tap_count: tl.tensor,
    position_count: tl.tensor,
    padded_count: tl.tensor,
    epsilon: tl.constexpr,
    channel_count: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
    is_backward: tl.constexpr,
) -> None:
    """Write the normalised features or, if ``is_backward``, their input gradient. A row is a padded position."""
    padded_rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    planes = padded_rows // padded_count
    positions = padded_rows % padded_count
    is_position = (padded_rows < row_count) & (positions < position_count)
    channels = tl.arange(0, block_channels)[None, :]
    is_value = is_position[:, None] & (channels < channel_count)
    offsets = (planes * position_count + positions).to(tl.int64)[:, None] * channel_count + channels
    padded_offsets = padded_rows.to(tl.int64)[:, None] * channel_count + channels

    features = tl.load(features_pointer + offsets, is_value, 0.0).to(tl.float32)
    weights = tl.load(weights_pointer + planes // tap_count * position_count + positions, is_position, 0.0)
    norms = tl.sqrt(tl.sum(features * features, 1) + 1e-20)
    scales = weights / (weights * norms + epsilon)
    if is_backward:
        gradient = tl.load(gradient_pointer + padded_offsets, is_value, 0.0).to(tl.float32)
        projections = tl.sum(gradient * features, 1) * scales / norms
        tl.store(output_pointer + offsets, (gradient - features * projections[:, None]) * scales[:, None], is_value)
    else:
        is_output = (padded_rows < row_count)[:, None] & (channels < channel_count)
        tl.store(output_pointer + padded_offsets, features * scales[:, None], is_output)


@triton.jit
def fold_kernel(
    correlation_pointer: tl.tensor,
    volume_pointer: tl.tensor,
    tap_count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    padded_count: tl.constexpr,
    stride: tl.constexpr,
    channel_count: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    """Write every ``stride``-th support position of one query position to a volume. The grid is (queries, batch)."""
    query = tl.program_id(0)
    sample = tl.program_id(1).to(tl.int64)
    row_count: tl.constexpr = (height + stride - 1) // stride
    column_count: tl.constexpr = (width + stride - 1) // stride
    channels = tl.arange(0, block_channels)[None, :]
    taps = channels // column_count
    columns = channels % column_count * stride
    source = correlation_pointer + (sample * tap_count * padded_count + query) * padded_count
    target = volume_pointer + (sample * row_count * height * width + query) * channel_count
    for first_row in range(0, row_count, block_rows):
        rows = first_row + tl.arange(0, block_rows)[:, None]
        offsets = taps * (padded_count * padded_count) + rows * (stride * width) + columns
        values = tl.load(source + offsets, (rows < row_count) & (taps < tap_count), 0.0)
        is_output = (rows < row_count) & (channels < channel_count)
        tl.store(
            target + rows * (height * width * channel_count) + channels, tl.where(values < 0, 0, values), is_output
        )


@triton.jit
def fold_backward_kernel(
    correlation_pointer: tl.tensor,
    volume_gradient_pointer: tl.tensor,
    pivot_gradient_pointer: tl.tensor,
    output_pointer: tl.tensor,
    tap_count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    padded_count: tl.constexpr,
    stride: tl.constexpr,
    volume_channel_count: tl.constexpr,
    pivot_channel_count: tl.constexpr,
    block_taps: tl.constexpr,
    block_positions: tl.constexpr,
) -> None:
    """Write the correlation's gradient for one query position. The grid is (padded queries, batch)."""
    query = tl.program_id(0)
    sample = tl.program_id(1).to(tl.int64)
    position_count: tl.constexpr = height * width
    pivot_height: tl.constexpr = (height + stride - 1) // stride
    pivot_width: tl.constexpr = (width + stride - 1) // stride
    start = (sample * tap_count * padded_count + query) * padded_count
    volume = volume_gradient_pointer + (sample * height * position_count + query) * volume_channel_count
    pivots = pivot_gradient_pointer + (sample * pivot_height * position_count + query) * pivot_channel_count
    taps = tl.arange(0, block_taps)[:, None]
    for first_position in range(0, padded_count, block_positions):
        positions = first_position + tl.arange(0, block_positions)[None, :]
        rows = positions // width
        columns = positions % width
        is_output = (taps < tap_count) & (positions < padded_count)
        is_value = (taps < tap_count) & (tl.maximum(positions, query) < position_count)
        is_pivot = is_value & (rows % stride == 0) & (columns % stride == 0)
        volume_offsets = rows * (position_count * volume_channel_count) + taps * width + columns
        pivot_offsets = rows // stride * (position_count * pivot_channel_count) + taps * pivot_width + columns // stride
        gradient = tl.load(volume + volume_offsets, is_value, 0.0) + tl.load(pivots + pivot_offsets, is_pivot, 0.0)
        offsets = taps * (padded_count * padded_count) + positions
        correlation = tl.load(correlation_pointer + start + offsets, is_output, 0.0)
        tl.store(output_pointer + start + offsets, tl.where(correlation > 0, gradient, 0), is_output)


@triton.jit
def _store_group_sums(pointer: tl.tensor, values: tl.tensor, is_member: tl.tensor, group_count: tl.constexpr) -> None:
    """Sum (channels,) values over each group, into this program's row of a (batch, chunks, groups) tensor."""
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(
        pointer + row * group_count + tl.arange(0, group_count), tl.sum(tl.where(is_member, values[None, :], 0), 1)
    )


@triton.jit
def _load_group_sums(
    pointer: tl.tensor, is_member: tl.tensor, chunk_count: tl.constexpr, group_count: tl.constexpr
) -> tl.tensor:
    """Return, for each channel, the sum over all chunks of what ``_store_group_sums`` wrote for its group."""
    rows = tl.program_id(1) * chunk_count + tl.arange(0, chunk_count)[:, None]
    sums = tl.sum(tl.load(pointer + rows * group_count + tl.arange(0, group_count)[None, :]), 0)
    return tl.sum(tl.where(is_member, sums[:, None], 0), 0)


@triton.jit(do_not_specialize=["row_count"])
def group_norm_kernel(
    first_pointer: tl.tensor,
    second_pointer: tl.tensor,
    bias_pointer: tl.tensor,
    scale_pointer: tl.tensor,
    shift_pointer: tl.tensor,
    moments_pointer: tl.tensor,
    gradient_pointer: tl.tensor,
    gradient_moments_pointer: tl.tensor,
    parameter_gradients_pointer: tl.tensor,
    output_pointer: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.constexpr,
    channel_count: tl.constexpr,
    group_count: tl.constexpr,
    chunk_count: tl.constexpr,
    block_rows: tl.constexpr,
    phase: tl.constexpr,
) -> None:
    """Run one phase of GroupNorm and ReLU on (batch, rows, channels). The grid is (chunks, batch).

    Each direction reduces and then applies, in two launches:

    - Phase 0 writes each chunk's sums of x and x² to ``moments``, of shape (2, batch, chunks, groups).
    - Phase 1 writes the output.
    - Phase 2 writes the sums of the standardised values' gradient g and of g·x̂ to ``gradient_moments``, and the
      gradients of ``shift`` and ``scale`` to ``parameter_gradients``, of shape (3, batch, chunks, channels).
    - Phase 3 writes the input gradient, and the gradient of ``bias``.
    """
    channels = tl.arange(0, channel_count)
    is_member = channels[None, :] // (channel_count // group_count) == tl.arange(0, group_count)[:, None]
    program_count = tl.num_programs(1) * chunk_count
    second_moments = program_count * group_count
    value_count = row_count.to(tl.float32) * (channel_count // group_count)
    bias = tl.load(bias_pointer + channels)[None, :]
    scale = tl.load(scale_pointer + channels)
    shift = tl.load(shift_pointer + channels)
    if phase > 0:
        mean = _load_group_sums(moments_pointer, is_member, chunk_count, group_count) / value_count
        square = _load_group_sums(moments_pointer + second_moments, is_member, chunk_count, group_count) / value_count
        inverse_deviation = 1 / tl.sqrt(tl.maximum(square - mean * mean, 0.0) + epsilon)
    if phase == 3:
        gradient_sum = _load_group_sums(gradient_moments_pointer, is_member, chunk_count, group_count)
        product_sum = _load_group_sums(gradient_moments_pointer + second_moments, is_member, chunk_count, group_count)
        gradient_mean = (gradient_sum / value_count)[None, :]
        product_mean = (product_sum / value_count)[None, :]

    first_sums = tl.zeros((block_rows, channel_count), tl.float32)
    second_sums = tl.zeros((block_rows, channel_count), tl.float32)
    start = tl.program_id(1).to(tl.int64) * row_count * channel_count
    for first_row in range(tl.program_id(0) * block_rows, row_count, chunk_count * block_rows):
        rows = first_row + tl.arange(0, block_rows)[:, None]
        offsets = start + rows * channel_count + channels[None, :]
        is_row = rows < row_count
        x = tl.load(first_pointer + offsets, is_row, 0.0).to(tl.float32)
        x += tl.load(second_pointer + offsets, is_row, 0.0).to(tl.float32) + bias
        if phase == 0:
            x = tl.where(is_row, x, 0.0)
            first_sums += x
            second_sums += x * x
        else:
            standardised = (x - mean[None, :]) * inverse_deviation[None, :]
            output = standardised * scale[None, :] + shift[None, :]
            if phase == 1:
                tl.store(output_pointer + offsets, tl.where(output < 0, 0.0, output), is_row)
            else:
                gradient = tl.where(output > 0, tl.load(gradient_pointer + offsets, is_row, 0.0).to(tl.float32), 0.0)
                if phase == 2:
                    first_sums += gradient
                    second_sums += gradient * standardised
                else:
                    gradient = gradient * scale[None, :] - gradient_mean - standardised * product_mean
                    gradient *= inverse_deviation[None, :]
                    tl.store(output_pointer + offsets, gradient, is_row)
                    first_sums += tl.where(is_row, gradient, 0.0)

    parameter_offsets = (tl.program_id(1) * chunk_count + tl.program_id(0)) * channel_count + channels
    if phase == 0:
        _store_group_sums(moments_pointer, tl.sum(first_sums, 0), is_member, group_count)
        _store_group_sums(moments_pointer + second_moments, tl.sum(second_sums, 0), is_member, group_count)
    if phase == 2:
        shift_gradient = tl.sum(first_sums, 0)
        scale_gradient = tl.sum(second_sums, 0)
        _store_group_sums(gradient_moments_pointer, shift_gradient * scale, is_member, group_count)
        _store_group_sums(gradient_moments_pointer + second_moments, scale_gradient * scale, is_member, group_count)
        tl.store(parameter_gradients_pointer + program_count * channel_count + parameter_offsets, scale_gradient)
        tl.store(parameter_gradients_pointer + 2 * program_count * channel_count + parameter_offsets, shift_gradient)
    if phase == 3:
        tl.store(parameter_gradients_pointer + parameter_offsets, tl.sum(first_sums, 0))
