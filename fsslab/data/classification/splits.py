"""Class splits: the files that list them, and the rule that Meta-Dataset drew them by."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fsslab.data.classification.domains import DOMAINS
from fsslab.data.dataset import SPLITS, split_name
from fsslab.data.tables import folded, reading
from fsslab.errors import InputError
from fsslab.storage import PathLike

Splits = Mapping[str, Sequence[str]]
"""The labels of each split."""


class Lookup:
    """Finds the lists that go with a data set: where the user says, then in and beside its folder."""

    def __init__(self, folders: Iterable[Path], splits: PathLike | None) -> None:
        given = Path(splits).expanduser() if splits is not None else None
        if given and not given.exists():
            raise InputError(f"There is nothing at {given}. Give splits= a JSON file or its folder.")
        self.file = given if given and given.is_file() else None
        self.given = [given.parent if self.file else given] if given else []
        self.places = list(self.given)
        for folder in folders:
            self.places += [folder, folder / "splits", folder.parent / "splits", folder.parent]

    def find(self, *names: str) -> Path | None:
        return next((place / name for place in self.places for name in names if (place / name).is_file()), None)

    def split_file(self, name: str) -> Path | None:
        if self.file or (name in DOMAINS and DOMAINS[name].test_only):
            return self.file
        if name in DOMAINS:
            return self.find(f"{name}.json", f"{name}_splits.json")
        # Beside a user's own images, a plain <name>.json is more likely something else.
        trusted = [place for place in self.places if place in self.given or place.name == "splits"]
        listed = (place / f"{name}.json" for place in trusted)
        return next(filter(Path.is_file, listed), None) or self.find(f"{name}_splits.json")


def class_number(label: str) -> int | None:
    found = re.match(r"(\d+)(\.|$)", label)
    return int(found[1]) if found else None


def read_splits(file: Path, labels: Sequence[str], *, numbered: bool) -> Splits:
    """Those of ``labels`` that the file lists, under their splits.

    A listed name also matches a folder's spelling of it, in any case, with ``/`` and ``?`` dropped or ``_``.
    """

    def key(label: str) -> object:
        number = class_number(label) if numbered else None
        return re.sub("[/?_]", "", folded(label)) if number is None else number

    form = 'Give JSON such as {"train": ["cat"], "valid": ["dog"], "test": ["fox"]}.'
    with reading(file, form):
        listed = {split_name(split): names for split, names in json.loads(file.read_bytes()).items()}
    if not set(listed) <= set(SPLITS) or not all(isinstance(names, list) for names in listed.values()):
        raise InputError(f"{file} is not a split file. {form}")
    spellings = {key(label): label for label in labels} | {label: label for label in labels}
    owners: dict[str, str] = {}
    for split, names in listed.items():
        for name in map(str, names):
            label = spellings.get(name) or spellings.get(key(name))
            if label and owners.setdefault(label, split) != split:
                raise InputError(f"{file} puts {name!r} in both {owners[label]} and {split}. Keep one.")
    if not owners:
        raise InputError(f"{file} lists none of the classes here, such as {labels[0]!r}. Give their own file.")
    return {split: [label for label in labels if owners.get(label) == split] for split in SPLITS}


def rule_order(name: str, labels: Sequence[str]) -> Sequence[str] | None:
    """The order in which the published rule sees the classes, if their names tell it."""
    if DOMAINS[name].numbered:
        numbers = {class_number(label): label for label in labels}
        known = sorted(number for number in numbers if number is not None)
        return [numbers[number] for number in known] if len(known) == len(labels) else None
    if name == "aircraft":
        return sorted(labels, key=lambda label: label.replace("_", "/"))
    return sorted(labels) if name in ("dtd", "quickdraw") else None


def generate_splits(name: str, order: Sequence[str] | None) -> Splits | None:
    """The published splits, given every class in ``order``. On a subset the rule would give wrong ones."""
    train, val, test = DOMAINS[name].classes
    if order is None or len(order) != train + val + test:
        return None
    legacy = np.random.RandomState(22)
    seen = legacy.choice(len(order), train + val, replace=False)
    owners = np.full(len(order), 2)
    owners[seen] = 1
    owners[legacy.choice(seen, train, replace=False)] = 0
    return {split: [order[int(at)] for at in np.flatnonzero(owners == code)] for code, split in enumerate(SPLITS)}
