"""Episodes: lists of names that compared methods share, and that can be saved."""

import re
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import overload

from fsslab.data.dataset import Dataset, Item
from fsslab.data.duplicates import DuplicateDetector
from fsslab.data.tables import folded, read_table
from fsslab.errors import InputError, require_count
from fsslab.storage import PathLike, Record, load_json, save_json

MOST_EPISODES = 1_000_000


@dataclass(frozen=True)
class Episode:
    """A support set and its queries. A segmentation episode has one class and one query."""

    index: int
    support: tuple[Item, ...]
    query: tuple[Item, ...]


@dataclass(frozen=True, repr=False)
class Episodes(Sequence[Episode]):
    """Episodes of one data set, with the sampler's settings. A slice is again ``Episodes``."""

    data: Dataset
    items: tuple[Episode, ...]
    settings: Record

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Episodes": ...
    def __getitem__(self, index: int | slice) -> "Episode | Episodes":
        return replace(self, items=self.items[index]) if isinstance(index, slice) else self.items[index]

    def __repr__(self) -> str:
        return f"{len(self)} episodes of {self.data.name}: {self.settings}"

    def save(self, path: PathLike) -> None:
        episodes = [vars(episode) for episode in self]
        save_json(path, "episodes", {"data": self.data.record, "settings": self.settings, "episodes": episodes})


def load_episodes(path: PathLike, data: Dataset, *, shots: int | None = None) -> Episodes:
    """Read what ``Episodes.save`` wrote, or a CSV table of segmentation episodes.

    The table has the columns ``class``, ``query`` and ``supports`` (names between spaces). With a
    ``domain`` column, only the rows of this data set are read. ``shots`` keeps each class's first supports.
    """
    path = Path(path)
    is_table = path.suffix.lower() == ".csv"
    episodes = _from_table(path, data) if is_table else _from_json(path, data)
    if shots is not None:
        require_count("shots", shots)
        items = tuple(_first_shots(episode, shots, path) for episode in episodes)
        episodes = Episodes(data, items, episodes.settings | {"shots": shots})
    _check(episodes, path)
    if is_table:
        _require_no_duplicates(episodes, path)
    return episodes


def _from_json(path: Path, data: Dataset) -> Episodes:
    stored = load_json(path, "episodes")
    if stored["data"]["fingerprint"] != data.fingerprint:
        warnings.warn(f"{path} was drawn from other files than this copy of {data.name}.", stacklevel=3)
    items = tuple(
        Episode(row["index"], tuple(map(Item._make, row["support"])), tuple(map(Item._make, row["query"])))
        for row in stored["episodes"]
    )
    return Episodes(data, items, stored["settings"])


def _from_table(path: Path, data: Dataset) -> Episodes:
    rows = read_table(path, "class", "query", "supports")
    if rows and "domain" in rows[0]:
        rows = read_table(path, "domain", "class", "query", "supports")
        rows = [row for row in rows if folded(row["domain"]) == folded(data.name)]
    items = tuple(
        Episode(
            index,
            tuple(
                Item(row["class"], name)
                for name in _parse_supports(row["supports"], data.classes.get(row["class"], ()), path)
            ),
            (Item(row["class"], row["query"]),),
        )
        for index, row in enumerate(rows)
    )
    return Episodes(data, items, {"file": path.name})


def _parse_supports(text: str, known_names: Container[str], path: Path) -> Sequence[str]:
    """Split ``text`` at whitespace into ``known_names``, which may themselves contain spaces."""
    words = list(re.finditer(r"\S+", text))

    @cache
    def parse_from(start: int) -> list[tuple[str, ...]]:
        if start == len(words):
            return [()]
        prefixes = ((text[words[start].start() : words[end].end()], end + 1) for end in range(start, len(words)))
        return [(name, *rest) for name, end in prefixes if name in known_names for rest in parse_from(end)][:2]

    if all(word[0] in known_names for word in words) or not parse_from(0):
        return text.split()
    first, *alternatives = parse_from(0)
    if alternatives:
        raise InputError(
            f"In {path}, the supports {text!r} could be {first} or {alternatives[0]}, because the names contain "
            "spaces. Rename the files, or use the JSON format of `Episodes.save`."
        )
    return first


def _require_no_duplicates(episodes: Episodes, path: Path) -> None:
    detector = DuplicateDetector(episodes.data)
    for episode in episodes:
        (query,) = episode.query
        for item in episode.support:
            if detector.is_duplicate(item, query):
                raise InputError(
                    f"In episode {episode.index} of {path}, the support {item.name} is an exact duplicate of the "
                    f"query {query.name}. Replace the support."
                )


def _first_shots(episode: Episode, shots: int, path: Path) -> Episode:
    support: list[Item] = []
    for label in dict.fromkeys(item.label for item in episode.support):
        own = [item for item in episode.support if item.label == label]
        if len(own) < shots:
            raise InputError(f"Episode {episode.index} of {path} has only {len(own)} shots. Ask for fewer.")
        support += own[:shots]
    return replace(episode, support=tuple(support))


def _check(episodes: Episodes, path: Path) -> None:
    data = episodes.data
    if not episodes:
        raise InputError(f"{path} holds no episode of {data.name}. Check its domain column.")
    for episode in episodes:
        items = episode.support + episode.query
        if not episode.support or len(set(items)) < len(items):
            raise InputError(f"Episode {episode.index} of {path} needs distinct supports, apart from its queries.")
        for label, name in items:
            if name not in data.classes.get(label, ()):
                raise InputError(
                    f"{path} uses {name!r} of class {label!r}, which this copy of {data.name} lacks. "
                    "Load the data set and split that the episodes were drawn from."
                )
