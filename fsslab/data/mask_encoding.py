"""Inferring which values of a dataset's or a support set's masks are background, classes, or ignored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import ImageColor

from fsslab.data.mask_plane import (
    MAX_CLASS_COUNT,
    MAX_CLASS_INDEX,
    MaskPlane,
    MaskValue,
    ValueRuns,
    as_mask_value,
    format_mask_value,
)
from fsslab.data.mask_summary import MIN_INSTANCE_COUNT, MaskSummary, Region
from fsslab.data.soft_masks import TOLERANCE, compute_brightness, compute_distance, quantise_plane
from fsslab.errors import InputError

Foreground = str | float | Sequence[float] | None
"""A mask value, an RGB colour, or one of ``FOREGROUND_RULES``."""

FOREGROUND_RULES = ("white", "black", "interior", "nonzero", "classes")
VOID = 255
"""The label of pixels that are not scored."""

_BLACK = (0,)
_WHITES = {(255,), (65535,)}
_VOC_VOID_COLOUR = (224, 224, 192)
_MIN_BORDER_FRACTION = 0.9
_MIN_BORDER_CONCENTRATION = 4
_MIN_CONNECTED_FRACTION = 0.9


@dataclass(frozen=True)
class MaskDecoder:
    """Converts one mask to labels.

    Attributes:
        labels: The label of each value: 0 for the background, from 1 for the classes, or ``VOID``.
        uses_indices: Whether the values are palette indices.
        is_soft: Whether each pixel takes the label of the nearest value.
    """

    labels: dict[MaskValue, int]
    uses_indices: bool
    is_soft: bool

    def decode(self, plane: MaskPlane) -> np.ndarray:
        """Return the (height, width) uint8 labels of the mask that this decoder was made for."""
        if self.is_soft:
            return np.array(list(self.labels.values()), np.uint8)[quantise_plane(plane, list(self.labels))]
        if self.uses_indices and plane.indices is not None:
            runs = ValueRuns(plane.indices)
            values = [(index,) for index in runs.keys.tolist()]
        else:
            runs = plane.runs
            values = plane.get_values(runs.first_indices)
        if unknown := [value for value in values if value not in self.labels]:
            raise InputError(
                f"{plane.raster.name} now holds {format_mask_value(unknown[0])}, which no mask had when the dataset "
                "was loaded. Load it again."
            )
        return runs.map_keys(np.array([self.labels[value] for value in values], np.uint8))


@dataclass(frozen=True)
class MaskEncoding:
    """The meaning of the values in a set of masks.

    Attributes:
        classes: The value of each class. It is empty if there is one class, of several values or by ``foreground``.
        decoders: One for each mask.
        present_labels: For each mask, the labels from 1 that it holds.
        has_void: Whether any mask has ignored pixels.
    """

    classes: list[MaskValue]
    decoders: list[MaskDecoder]
    present_labels: list[list[int]]
    has_void: bool


@dataclass(frozen=True)
class _MaskValues:
    """A mask's regions by value, once palettes and soft levels are resolved for the whole set."""

    summary: MaskSummary
    uses_indices: bool = False
    regions: dict[MaskValue, Region] = field(default_factory=dict)


def infer_encoding(
    summaries: Sequence[MaskSummary], foreground: Foreground = None, *, is_binary: bool = False
) -> MaskEncoding:
    """Infer one encoding for masks that belong together.

    Args:
        summaries: The statistics of each mask.
        foreground: The value of the object, or a rule for masks that are ambiguous without one.
        is_binary: Whether the caller accepts only one class.
    """
    foreground = _parse_foreground(foreground)
    masks = _resolve_values(summaries, uses_colours=foreground in ("white", "black") or _is_colour(foreground))
    values = {value for mask in masks for value in mask.regions}
    background = {_BLACK} if _BLACK in values else {value for value in values if value[0] < 0}
    void = _find_void_values(masks, values - background) if foreground not in ("white", "black") else set()
    classes: list[MaskValue] = []
    if foreground in ("white", "black", "interior"):
        tables = [_label_by_polarity(mask, foreground, void) for mask in masks]
    else:
        objects = values - background - void
        if isinstance(foreground, tuple):
            objects = _match_foreground(masks, values, foreground)
        elif foreground != "nonzero":
            classes = _infer_classes(masks, objects, is_binary, is_explicit=foreground == "classes")
        table = dict.fromkeys(values, 0) | dict.fromkeys(void, VOID) | dict.fromkeys(objects, 1)
        table |= {value: label for label, value in enumerate(classes, 1)}
        tables = [table] * len(masks)
    decoders = []
    present_labels = []
    for mask, table in zip(masks, tables, strict=True):
        labels = {value: table[value] for value in mask.regions}
        present_labels.append(sorted(set(labels.values()) - {0, VOID}))
        decoders.append(MaskDecoder(labels if mask.summary.is_soft else table, mask.uses_indices, mask.summary.is_soft))
    return MaskEncoding(classes, decoders, present_labels, bool(void))


def _parse_foreground(foreground: Any) -> Any:
    """Return ``None``, a rule's name, or a tuple of one number or of three. A command line passes strings."""
    if foreground is None or (isinstance(foreground, str) and foreground in FOREGROUND_RULES):
        return foreground
    with suppress(ValueError, TypeError):
        channels = foreground
        if isinstance(foreground, str):
            is_numeric = foreground[:1].isdigit()
            channels = foreground.split(",") if is_numeric else ImageColor.getcolor(foreground, "RGB")
        numbers = np.asarray(channels, float).ravel()
        if len(numbers) in (1, 3) and np.isfinite(numbers).all():
            return as_mask_value(numbers.tolist()) * (3 if len(numbers) == 3 and np.ptp(numbers) == 0 else 1)
    raise InputError(
        f"`foreground` must be a mask value, an RGB colour or one of {', '.join(FOREGROUND_RULES)}; got {foreground!r}."
    )


def _is_colour(foreground: Any) -> bool:
    return isinstance(foreground, tuple) and len(foreground) == 3


def _resolve_values(summaries: Sequence[MaskSummary], uses_colours: bool) -> list[_MaskValues]:
    uses_indices = not uses_colours and _are_indices_meaningful(summaries)
    masks = []
    for summary in summaries:
        mask = _MaskValues(summary, uses_indices and summary.regions[0].palette_index is not None)
        for region in summary.regions:
            mask.regions[(region.palette_index,) if mask.uses_indices else region.value] = region
        masks.append(mask)
    return _merge_soft_levels(masks) if any(summary.is_soft for summary in summaries) else masks


def _are_indices_meaningful(summaries: Sequence[MaskSummary]) -> bool:
    """Return whether palette indices are class indices, and not an encoder's own order of the colours."""
    regions = [region for summary in summaries for region in summary.regions]
    indexed = [region for region in regions if region.palette_index is not None]
    if any(region.palette_index is None and len(region.value) == 3 for region in regions):
        return False
    pairs = {(region.palette_index, region.value) for region in indexed}
    is_consistent = len(pairs) == len({index for index, _ in pairs})
    has_equal_colours = any(len({region.value for region in s.regions}) < len(s.regions) for s in summaries)
    index_border = sum(region.border_fraction for region in indexed if region.palette_index == 0)
    black_border = sum(region.border_fraction for region in indexed if region.value == _BLACK)
    has_black = any(region.value == _BLACK for region in indexed)
    is_zero_background = index_border >= black_border if has_black else index_border >= len(summaries) / 2
    return has_equal_colours or (is_consistent and (is_zero_background or (not has_black and len(pairs) != 2)))


def _merge_soft_levels(masks: list[_MaskValues]) -> list[_MaskValues]:
    """Replace each soft mask's levels with those of the set, so that all masks have the same thresholds."""
    levels = list(
        {value: None for mask in masks if not mask.summary.is_soft for value in mask.regions} | {_BLACK: None}
    )
    regions = [region for mask in masks if mask.summary.is_soft for region in mask.regions.values()]
    max_value = max(max(value) for mask in masks for value in mask.regions)
    lossy_masks = [mask for mask in masks if mask.summary.is_lossy and set(mask.regions) != {_BLACK}]
    if lossy_masks and max_value < MAX_CLASS_COUNT:
        raise InputError(
            f"{lossy_masks[0].summary.name} holds small numbers, which JPEG has blurred. Save it as a PNG."
        )
    tolerance = TOLERANCE * max_value
    merged: dict[MaskValue, MaskValue] = {}
    for region in sorted(regions, key=lambda region: (-region.area_fraction, -max(region.value))):
        value = region.value
        candidates = [level for level in levels if compute_distance(value, level) <= tolerance]
        if not candidates and not region.area_fraction:  # a thin object does not reach the value of its class
            candidates = [level for level in levels if max(level) >= max(value)]
        merged.setdefault(value, min(candidates, key=lambda level: compute_distance(value, level), default=value))
        if not candidates:
            levels.append(value)
    return [
        replace(mask, regions={merged[value]: region for value, region in reversed(mask.regions.items())})
        if mask.summary.is_soft
        else mask
        for mask in masks
    ]


def _find_void_values(masks: Sequence[_MaskValues], values: set[MaskValue]) -> set[MaskValue]:
    """Return negative values, the colour of VOC's outlines, and 255 or 65535 beside class indices."""
    void = {value for value in values if value[0] < 0}
    if _VOC_VOID_COLOUR in values and len(values) > 1:
        void.add(_VOC_VOID_COLOUR)
    others = values - void - _WHITES
    if not others or any(len(value) > 1 or value[0] > MAX_CLASS_INDEX for value in others):
        return void
    is_mixed_scale = others == {(1,)} and all(
        _BLACK in mask.regions and (1,) not in mask.regions for mask in masks if _WHITES & mask.regions.keys()
    )
    return void if is_mixed_scale else void | (values & _WHITES)


def _label_by_polarity(mask: _MaskValues, rule: str, void: set[MaskValue]) -> dict[MaskValue, int]:
    values = [value for value in mask.regions if value not in void]
    if rule == "interior":
        background = max(values, key=lambda value: mask.regions[value].border_fraction, default=None)
        return dict.fromkeys(void, VOID) | {value: int(value != background) for value in values}
    brightness = {value: float(compute_brightness(np.array(value))) for value in values}
    threshold = max(brightness.values()) / 2
    return {value: int((level > 0 and level >= threshold) == (rule == "white")) for value, level in brightness.items()}


def _match_foreground(masks: Sequence[_MaskValues], values: set[MaskValue], foreground: MaskValue) -> set[MaskValue]:
    expected = as_mask_value(foreground)
    soft_values = {value for mask in masks if mask.summary.is_soft for value in mask.regions}
    matches = {value for value in soft_values if compute_distance(value, expected) <= TOLERANCE * max(expected)}
    matches |= values & {expected}
    if not matches and len(values) > 1:
        raise InputError(
            f"`foreground` is {format_mask_value(expected)}, which neither {masks[0].summary.name} nor another mask "
            f"holds. They hold {_format_values(values)}."
        )
    return matches


def _infer_classes(
    masks: Sequence[_MaskValues], objects: set[MaskValue], is_binary: bool, is_explicit: bool
) -> list[MaskValue]:
    """Return the value of each class, or an empty list if several ``objects`` are one class."""
    if not is_explicit:
        _require_background(masks, objects)
    crowded = [mask for mask in masks if len(objects & mask.regions.keys()) > 1]
    is_one_class = len(objects) > 1 and not crowded and (is_binary or objects <= _WHITES | {(1,)})
    if is_one_class or (not is_explicit and _are_instance_ids(masks, objects)):
        return []
    if is_binary and crowded:
        raise InputError(
            f"{crowded[0].summary.name} holds several values besides black "
            f"({_format_values(objects & crowded[0].regions.keys())}), so its foreground is ambiguous. Pass one as "
            "`foreground`, or foreground='nonzero' for all of them, or use the method 'auto', which takes several."
        )
    if len(objects) > MAX_CLASS_COUNT:
        raise InputError(
            f"{(crowded or masks)[0].summary.name} and the other masks hold {len(objects)} classes, and the limit is "
            f"{MAX_CLASS_COUNT}. Pass one value as `foreground`, or foreground='nonzero' if they are instance ids."
        )
    return sorted(objects, key=lambda value: value * (3 // len(value)))


def _require_background(masks: Sequence[_MaskValues], objects: set[MaskValue]) -> None:
    """Raise an ``InputError`` if either of two values could be the object."""
    if len(objects) == 2 and all(mask.regions.keys() <= objects for mask in masks):
        raise InputError(
            f"{masks[0].summary.name} holds {_format_values(objects)} but no black, so its background is ambiguous. "
            "Pass the object's value as `foreground`."
        )
    for mask in masks:
        if objects <= _WHITES | {(1,)} and _may_be_inverted(mask):
            raise InputError(
                f"{mask.summary.name} has a white border around black areas, so its background is ambiguous: it may be "
                "inverted. Pass foreground='black' or 'white', or foreground='interior' if the masks have both "
                "polarities."
            )


def _may_be_inverted(mask: _MaskValues) -> bool:
    """Return whether a black and white mask has a white border, unless its black is concentrated on that border.

    A close-up of a white object leaves black only at the corners and edges, unlike a black object on white.
    """
    if len(mask.regions) != 2 or _BLACK not in mask.regions:
        return False
    black = mask.regions[_BLACK]
    (other,) = (region for value, region in mask.regions.items() if value != _BLACK)
    has_white_border = other.value in _WHITES and other.border_fraction >= _MIN_BORDER_FRACTION
    is_close_up = 0 < _MIN_BORDER_CONCENTRATION * black.area_fraction < black.border_fraction
    return has_white_border and not is_close_up


def _are_instance_ids(masks: Sequence[_MaskValues], objects: set[MaskValue]) -> bool:
    """Return whether the values number objects: each is one component, and they are counted anew or never reused."""
    id_sets = [ids for mask in masks if (ids := frozenset(objects & mask.regions.keys()))]
    crowded = [mask for mask in masks if len(objects & mask.regions.keys()) >= MIN_INSTANCE_COUNT]
    regions = [region for mask in crowded for value, region in mask.regions.items() if value in objects]
    if not regions or np.mean([region.is_connected for region in regions]) < _MIN_CONNECTED_FRACTION:
        return False
    if len(objects) > MAX_CLASS_COUNT:
        return True
    if all(mask.summary.is_array and mask.summary.dtype == "uint8" for mask in masks):  # the type of label maps
        return False
    is_counted = all(ids == {(number,) for number in range(1, len(ids) + 1)} for ids in id_sets)
    if len(id_sets) > 1 and (sum(map(len, id_sets)) == len(objects) or (is_counted and len(set(id_sets)) > 1)):
        return True
    mask = crowded[0]
    is_sparse = _BLACK in mask.regions and mask.regions[_BLACK].area_fraction > 0.5
    is_wide = mask.summary.dtype in ("uint16", "int32", "uint32")
    if is_counted and is_sparse and len(objects) > MIN_INSTANCE_COUNT * (1 if is_wide else 2):
        raise InputError(
            f"{mask.summary.name} has one component for each value from 1 to {len(objects)}, which may be instance ids "
            "or classes. Pass foreground='nonzero' for instance ids, or foreground='classes'."
        )
    return False


def _format_values(values: set[MaskValue]) -> str:
    return ", ".join(map(format_mask_value, sorted(values)[:6])) + (", …" if len(values) > 6 else "")
