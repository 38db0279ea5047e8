"""Finding which mask belongs to which image, from their names."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from fsslab.data.images import read_image
from fsslab.data.listing import MASK_WORD
from fsslab.data.mask_plane import read_mask_plane
from fsslab.data.segmentation.pairing import by_stem
from fsslab.data.tables import caseless
from fsslab.errors import InputError

Sides = tuple[list[Path], list[Path]]
"""Images, and masks."""

_BOUNDARY = re.compile(r"(?=[\W_])|(?<=[\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]")
_INFIX = re.compile(r"[\W_][^\W\d_]+(?=[\W_])")
_SAMPLED, _MOST_MARKERS = 3, 12


def pair(images: Sequence[Path], masks: Sequence[Path]) -> dict[Path, Path]:
    """Each image's mask. Either side's names may carry a prefix and a suffix that most of them share.

    The reading that pairs most files wins, and of equals the one that strips least. Prefixes are stripped only if
    nothing pairs otherwise, since ``cat_1`` and ``dog_1`` are more often two samples than one. A word inside most
    masks' names, as in KITTI's ``um_road_000000``, is removed if that pairs more files.
    """
    pairs: dict[Path, Path] = {}
    best = False, 0, 0
    for (own, front, back), (other, other_front, other_back) in product(_readings(images), list(_readings(masks))):
        shared, prefixes = own.keys() & other.keys(), front + other_front
        if shared and (merit := (not prefixes, len(shared), -prefixes - back - other_back)) > best:
            best, pairs = merit, {own[key]: other[key] for key in shared}
    if len(pairs) < min(len(images), len(masks)):
        pairs = max([pairs, *_pair_without_infix(images, masks)], key=len)
    owners = {image.stem.casefold(): image for image in pairs}
    for spare in sorted(set(masks) - set(pairs.values())):
        for head in (m.string[: m.start()] for m in re.finditer(r"[\W_]", spare.stem.casefold())):
            if image := owners.get(head):
                raise _two_masks(image, pairs[image], spare)
    return dict(sorted(pairs.items()))


def side_by_side(files: Sequence[Path]) -> Sides | None:
    """One folder's files, told apart by a word in the masks' names or by their extension."""
    found = [(pairs, sides) for sides in _partitions(files) if plausible(pairs := pair(*sides))]
    if not found:
        return None
    best, sides = max(found, key=lambda entry: len(entry[0]))
    for other, _ in found:
        if disputed := [image for image in best.keys() & other.keys() if best[image] != other[image]]:
            raise _two_masks(image := min(disputed), best[image], other[image])
    return sides


def _readings(files: Sequence[Path]) -> Iterator[tuple[dict[str, Path], int, int]]:
    """The files under each way of stripping their names, and the lengths of its prefix and suffix."""
    stems = {caseless(stem): file for stem, file in by_stem(files).items()}
    for ends in product(*_affixes(files, more_than=len(files) / 2)):
        prefix, suffix = map(caseless, ends)
        keyed = {stem.removeprefix(prefix).removesuffix(suffix): file for stem, file in stems.items()}
        if len(keyed) == len(files) and all(keyed):
            yield keyed, len(prefix), len(suffix)


def _pair_without_infix(images: Sequence[Path], masks: Sequence[Path]) -> Iterator[dict[Path, Path]]:
    """Yield the pairs that result from removing each word that is inside more than half of the masks' names."""
    images_by_stem = {caseless(image.stem): image for image in images}
    masks_by_stem = {caseless(mask.stem): mask for mask in masks}
    infix_counts = Counter(infix for stem in masks_by_stem for infix in _INFIX.findall(stem))
    for infix in (infix for infix, count in infix_counts.items() if count > len(masks) / 2):
        stems = {stem.replace(infix, "", 1): mask for stem, mask in masks_by_stem.items() if infix in stem}
        yield {images_by_stem[stem]: mask for stem, mask in stems.items() if stem in images_by_stem}


def _affixes(files: Sequence[Path], more_than: float) -> list[list[str]]:
    """The commonest prefixes, and the commonest suffixes. Each list starts with the empty one."""
    cuts = [(f.stem, m.start()) for f in files for m in _BOUNDARY.finditer(f.stem) if 0 < m.start() < len(f.stem)]
    counts = Counter(stem[:at] for stem, at in cuts), Counter(stem[at:] for stem, at in cuts)
    return [["", *(text for text, n in own.most_common(_MOST_MARKERS) if n > more_than)] for own in counts]


def _partitions(files: Sequence[Path]) -> Iterator[Sides]:
    """Splits that could be images and masks: those where the rest of a marked name is also in an unmarked one."""
    stems = Counter(file.stem for file in files)
    prefixes, suffixes = (
        {text for file in files for text in _markers(file.stem, stems, at_end)} for at_end in (False, True)
    )
    groups = [[file for file in files if file.stem.startswith(text)] for text in sorted(prefixes)[:_MOST_MARKERS]]
    groups += [[file for file in files if file.stem.endswith(text)] for text in sorted(suffixes)[:_MOST_MARKERS]]
    groups.append([file for file in files if MASK_WORD.search(file.stem)])
    if len(stems) < len(files):
        kinds = sorted({file.suffix.lower() for file in files})
        groups += [[file for file in files if file.suffix.lower() == kind] for kind in kinds]
    for masks in dict.fromkeys(map(frozenset, groups)):
        images = [file for file in files if file not in masks]
        if masks and images and all(len({file.stem for file in side}) == len(side) for side in (images, masks)):
            yield images, sorted(masks)


def _markers(stem: str, stems: Counter[str], at_end: bool) -> Iterator[str]:
    """The words that this name adds to another file's."""
    for at in (match.start() for match in _BOUNDARY.finditer(stem)):
        rest, marker = (stem[:at], stem[at:]) if at_end else (stem[at:], stem[:at])
        if rest in stems and _WORD.search(marker):
            yield marker


def plausible(pairs: dict[Path, Path]) -> bool:
    """Masks are flat. Images are not, unless they are drawings, and then the masks' names must say what they are."""
    some = list(pairs.items())[:_SAMPLED]
    named = all(len(MASK_WORD.findall(mask.stem)) > len(MASK_WORD.findall(image.stem)) for image, mask in some)
    return bool(some) and (named or all(_flatness(mask) > max(0.5, _flatness(image) + 0.1) for image, mask in some))


def is_photograph(path: Path) -> bool:
    """Return whether most pixels of the image differ from a neighbour, unlike those of a mask or a drawing."""
    return _flatness(path) < 0.5


def has_equal_sizes(pairs: dict[Path, Path]) -> bool:
    """Return whether the first few masks of ``pairs`` have the height and width of their images."""
    sample = list(pairs.items())[:_SAMPLED]
    return all(read_image(image).shape[:2] == read_image(mask).shape[:2] for image, mask in sample)


def _flatness(file: Path) -> float:
    return float(read_mask_plane(file).is_flat.mean())


def _two_masks(image: Path, first: Path, second: Path) -> InputError:
    return InputError(
        f"Both {first.name} and {second.name} could be the mask of {image}. Keep one kind of mask in the folder, or "
        "put each kind in a folder of its own under `masks`."
    )
