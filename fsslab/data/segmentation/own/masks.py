"""Annotations that are mask files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fsslab.data.mask_encoding import VOID, Foreground, MaskDecoder, infer_encoding
from fsslab.data.mask_plane import format_mask_value, read_mask_plane
from fsslab.data.mask_summary import MaskSummary, summarise_mask
from fsslab.data.segmentation.own.annotation import Annotated, Found
from fsslab.data.segmentation.own.names import Sides, pair
from fsslab.data.segmentation.pairing import survey
from fsslab.data.split_names import parse_split_paths
from fsslab.errors import InputError


@dataclass
class MaskFile:
    """The pixels of a mask file that ``decoder`` gives the label ``label``."""

    file: Path
    decoder: MaskDecoder
    label: int

    def draw(self) -> np.ndarray:
        labels = self.decoder.decode(read_mask_plane(self.file))
        return np.where(labels == VOID, labels, labels == self.label)


def read_masks(parts: dict[str, Sides], root: Path, foreground: Foreground = None) -> dict[str, Found]:
    paired = {part: pair(*sides) for part, sides in parts.items()}
    files = [mask for pairs in paired.values() for mask in pairs.values()]
    if not files:
        images, masks = next(iter(parts.values()))
        raise InputError(
            f"No mask under {root} has an image's name: compare {masks[0].name} with {images[0].name}. "
            "Name each mask after its image, with the same prefix or suffix throughout."
        )
    summaries = [
        MaskSummary.from_json(fields)._replace(name=str(file))
        for file, fields in zip(files, survey("own", files, summarise_mask), strict=True)
    ]
    encoding = infer_encoding(summaries, foreground)
    decoders = dict(zip(files, encoding.decoders, strict=True))
    present_labels = dict(zip(files, encoding.present_labels, strict=True))
    has_class_directories = any(class_name for _, class_name in parse_split_paths(parts).values())
    is_named = len(encoding.classes) > 1 or (encoding.has_void and not has_class_directories)
    class_names = dict(enumerate(map(format_mask_value, encoding.classes), 1)) if is_named else {}
    found = {}
    for part, pairs in paired.items():
        own = found[part] = Found()
        for image, mask in pairs.items():
            own.samples += [
                Annotated(class_names.get(label), image, mask, MaskFile(mask, decoders[mask], label))
                for label in present_labels[mask]
            ]
        images, masks = parts[part]
        own.left_out = {
            "image without a mask": [file.name for file in images if file not in pairs],
            "mask without an image": [file.name for file in sorted(set(masks) - set(pairs.values()))],
            "empty mask": [mask.name for mask in pairs.values() if not present_labels[mask]],
        }
    return found
