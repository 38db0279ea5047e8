"""Detection of dataset splits from the names of sibling directories or files."""

import re
from collections.abc import Collection

from fsslab.data.dataset import SPLITS, split_name

_HOLDOUT_NAMES = {"holdout", "heldout", "eval", "evaluation", "dev"}
_FILLER_WORDS = {"instances", "annotations", "coco", "set", "data", "split"}


def detect_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split for each of the sibling ``names``, or an empty dictionary if they are class names.

    One name such as ``val`` or ``test2017`` makes every sibling a split, under its own name if it has no standard
    one. ``train`` does not, because it is also a class name. Compound names such as ``test_tube`` count only if at
    least half of ``names`` contain a split's name, and they contain different ones.
    """
    words = {name: _split_words(name) for name in names}
    exact_names = {"".join(name_words) for name_words in words.values()}
    matches = {name: set(name_words).intersection(SPLITS) for name, name_words in words.items()}
    splits = {name: min(match) for name, match in matches.items() if len(match) == 1}
    is_divided = (
        exact_names & {"val", "test"}
        or exact_names == {"train"}
        or ("train" in exact_names and exact_names & _HOLDOUT_NAMES)
        or (len(set(splits.values())) > 1 and 2 * len(splits) >= len(words))
    )
    return {name: splits.get(name, split_name(name)) for name in names} if is_divided else {}


def parse_split_paths(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the split and class name of each directory path in ``keys``, such as ``/train/cat``."""
    components = {key: [name for name in key.split("/") if name] for key in keys}
    for depth in range(max(map(len, components.values()), default=0)):
        if splits := detect_splits({names[depth] for names in components.values() if len(names) > depth}):
            return {
                key: (splits[names.pop(depth)] if len(names) > depth else "", "/".join(names))
                for key, names in components.items()
            }
    return {key: ("", "/".join(names)) for key, names in components.items()}


def _split_words(name: str) -> list[str]:
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name))
    return [split_name(word) for word in words if word not in _FILLER_WORDS]
