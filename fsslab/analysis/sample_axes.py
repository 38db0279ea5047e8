"""Activations as one row per sample, whichever axis of a layer's output indexes the samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fsslab.analysis.taps import create_activation_reader
from fsslab.errors import InputError

_PROBE_START = 1
_PROBE_COUNT = 2
_MIN_TOLERANCE = 2e-3  # above the rounding error of TF32


class SampleLayout(NamedTuple):
    """The position of the samples in a layer's output.

    Attributes:
        axis: The axis whose length is proportional to the sample count, or None if the output ignores the batch.
        is_interleaved: Whether that axis is a flattened (token, sample) pair, as opposed to (sample, token).
    """

    axis: int | None
    is_interleaved: bool = False

    def to_rows(self, output: Tensor, sample_count: int) -> Tensor:
        """Return ``output`` with shape (sample_count, feature_count), in float32."""
        if self.axis is None:
            return output.new_zeros(sample_count, 1, dtype=torch.float32)
        output = output.movedim(self.axis, 0)
        if self.is_interleaved:
            output = output.unflatten(0, (-1, sample_count)).transpose(0, 1)
        return output.reshape(sample_count, -1).float()


def iterate_sample_rows(
    model: nn.Module, batches: Iterable[Any], layers: Sequence[str], batch_axis: int | None
) -> Iterator[list[Tensor]]:
    """Yield, for each batch, a (sample_count, feature_count) tensor for each of ``layers``.

    The layouts are measured by running two samples of the first batch alone. If ``batch_axis`` is None, it is axis 0
    of the input, unless only axis 1 has entries that do not affect each other's activations.
    """
    read_activations = create_activation_reader(model, layers)
    layouts: dict[str, SampleLayout] = {}
    for batch in batches:
        outputs = read_activations(batch)
        if not layouts:
            batch_axis, layouts = _detect_layouts(read_activations, batch, outputs, batch_axis)
        sample_count = len(outputs[layers[0]]) if batch_axis is None else _count_samples(batch, batch_axis)
        yield [layouts[name].to_rows(outputs[name], sample_count) for name in layers]


def _detect_layouts(
    read_activations: Callable[[Any], dict[str, Tensor]], batch: Any, outputs: dict[str, Tensor], batch_axis: int | None
) -> tuple[int | None, dict[str, SampleLayout]]:
    """Return the input's sample axis, or None if ``batch`` cannot be sliced, and the layout of each output."""
    tolerance = max(_MIN_TOLERANCE, *(4 * torch.finfo(torch.result_type(x, 1.0)).eps for x in outputs.values()))
    axes = (0, 1) if batch_axis is None else (batch_axis,)
    fallback = None
    for axis in axes:
        sample_count = _count_samples(batch, axis)
        try:
            probe_outputs = read_activations(_slice_batch(batch, axis, sample_count))
        except (RuntimeError, AssertionError, ValueError, IndexError):  # the model requires this axis's length
            continue
        matches = {name: _match_layout(outputs[name], probe_outputs[name], sample_count) for name in outputs}
        error = max(error for error, _ in matches.values())
        layouts = {name: layout for name, (_, layout) in matches.items()}
        if error <= tolerance:
            return axis, layouts
        if axis == axes[0] and error < math.inf:  # a stochastic layer, or one that uses batch statistics
            fallback = axis, layouts
    if fallback:
        return fallback
    sample_counts = {_count_samples(batch, axes[0]), len(batch) if isinstance(batch, list | tuple) else 0}
    for name, output in outputs.items():
        if not output.ndim or len(output) not in sample_counts:
            raise InputError(
                f"Cannot find the sample axis of the layer {name!r}, whose output has shape {tuple(output.shape)}. "
                "Pass batches of at least four samples, and the input's sample axis as `batch_axis`."
            )
    return None, dict.fromkeys(outputs, SampleLayout(0))


def _count_samples(batch: Any, axis: int) -> int:
    return next((leaf.shape[axis] for leaf in tree_leaves(batch) if torch.is_tensor(leaf) and leaf.ndim > axis), 0)


def _slice_batch(batch: Any, axis: int, sample_count: int) -> Any:
    if sample_count < _PROBE_START + _PROBE_COUNT:
        raise IndexError(f"Axis {axis} has only {sample_count} entries.")

    def slice_tensor(tensor: Tensor) -> Tensor:
        has_samples = tensor.ndim > axis and tensor.shape[axis] == sample_count
        return tensor.narrow(axis, _PROBE_START, _PROBE_COUNT).contiguous() if has_samples else tensor

    return tree_map_only(Tensor, slice_tensor, batch)


def _match_layout(output: Tensor, probe_output: Tensor, sample_count: int) -> tuple[float, SampleLayout]:
    """Return the smallest relative error between the probe samples' rows in both outputs, and its layout."""
    if output.shape == probe_output.shape:
        return 0.0 if torch.equal(output, probe_output) else math.inf, SampleLayout(None)
    axes = [axis for axis, (a, b) in enumerate(zip(output.shape, probe_output.shape, strict=False)) if a != b]
    if len(axes) != 1 or output.numel() * _PROBE_COUNT != probe_output.numel() * sample_count:
        return math.inf, SampleLayout(None)
    if output.shape[axes[0]] % sample_count:
        return math.inf, SampleLayout(None)

    def compute_error(layout: SampleLayout) -> float:
        expected = layout.to_rows(output, sample_count).narrow(0, _PROBE_START, _PROBE_COUNT)
        difference = layout.to_rows(probe_output, _PROBE_COUNT) - expected
        return float((difference.norm() / expected.norm()).nan_to_num(0))

    layouts = [SampleLayout(axes[0], is_interleaved) for is_interleaved in (False, True)]
    return min((compute_error(layout), layout) for layout in layouts)
