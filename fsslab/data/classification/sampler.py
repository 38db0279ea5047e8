"""Episode samplers: those of Meta-Dataset (Triantafillou et al., 2020) and URL, and fixed N-way K-shot."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from fsslab.data.classification.separation import has_shared_image, partition_candidates
from fsslab.data.dataset import Dataset, Item
from fsslab.data.duplicates import DuplicateDetector
from fsslab.data.episodes import Episode
from fsslab.errors import InputError, require_choice, require_count

PROTOCOLS = ("varying", "five-shot", "one-shot", "fixed")
MIN_WAYS, MAX_WAYS = 5, 50
MAX_QUERIES = 10
MAX_SUPPORT, MAX_CONTRIBUTION = 500, 100
MAX_SPAN = 392
GROUP_POOL = 4096
"""Groups are formed in a uniform sample of about this size, so a huge class is never walked."""

GroupKey = Callable[[str], Hashable]


class Hierarchy(NamedTuple):
    """Families of classes. An episode stays in one: all of a ``wordnet`` node, or some of an ``alphabet``."""

    kind: str
    families: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Sizes:
    """How large episodes are. What is None is decided for each episode."""

    protocol: str
    ways: int | None
    shots: int | None
    queries: int | None

    @classmethod
    def of(cls, protocol: str | None, ways: int | None, shots: int | None, queries: int | None) -> Self:
        for what, value, least in ("ways", ways, 2), ("shots", shots, 1), ("queries", queries, 1):
            if value is not None:
                require_count(what, value, least)
        if protocol is None:
            protocol = "fixed" if ways or shots else "varying"
        require_choice("protocol", protocol, PROTOCOLS)
        queries = int(queries) if queries else None
        if protocol == "fixed":
            return cls(protocol, int(ways or 5), int(shots or 5), queries)
        own_ways, own_shots = {"varying": (None, None), "five-shot": (None, 5), "one-shot": (5, 1)}[protocol]
        if ways not in (None, own_ways) or shots not in (None, own_shots):
            raise InputError(f"The {protocol} protocol sets its own ways and shots. Use protocol='fixed'.")
        return cls(protocol, own_ways, own_shots, queries)

    def draw(self, images: np.ndarray, rng: Generator) -> tuple[list[int], int]:
        """The shots of classes with these numbers of images, and the queries that each class gets."""
        smallest = int(images.min())
        spare = smallest // 2 if self.protocol in ("varying", "one-shot") else smallest - (self.shots or 0)
        queries = self.queries or min(MAX_QUERIES, spare)
        if self.shots:
            return [self.shots] * len(images), queries
        rest = images - queries
        total = min(MAX_SUPPORT, np.floor(rng.random() * np.minimum(MAX_CONTRIBUTION, rest) + 1).sum())
        weights = images * np.exp(rng.uniform(np.log(0.5), np.log(2), len(images)))
        shots = np.floor(weights / weights.sum() * (total - len(images))).astype(int) + 1
        return np.minimum(shots, rest).tolist(), queries


def prefix(name: str) -> str:
    return name.rpartition("/")[2].partition("_")[0]


class Sampler:
    """Checks at once that every class can serve, so that no episode fails for want of images."""

    def __init__(
        self,
        data: Dataset,
        sizes: Sizes,
        hierarchy: Hierarchy | None,
        group: GroupKey | str | None,
        min_images: int,
        seed: int,
    ) -> None:
        require_count("seed", seed, 0)
        require_count("min_images", min_images)
        if group is not None and not callable(group):
            require_choice("group", group, ["prefix"])
        self.group = prefix if isinstance(group, str) else group
        self.data, self.sizes, self.seed = data, sizes, int(seed)
        self.detector = DuplicateDetector(data)
        self.title = f"{data.name} ({data.split} split)" if data.split else data.name
        self.counts = {label: count for label, count in sorted(data.counts.items()) if count >= min_images}
        self.kind = hierarchy.kind if hierarchy else None
        self._check_counts()
        self.families = self._eligible(hierarchy) if hierarchy else [list(self.counts)]
        self.settings = asdict(sizes) | {
            "seed": self.seed,
            "hierarchy": self.kind,
            "group": getattr(self.group, "__name__", repr(self.group)) if self.group else None,
            "min_images": int(min_images),
        }
        is_placeholder = self.detector.is_placeholder(data.iterate_classes())
        self.settings |= {"placeholder": True} if is_placeholder else {}
        self._excludes_duplicates = not (data.synthetic or is_placeholder)

    def episode(self, index: int) -> Episode:
        rng = np.random.default_rng([self.seed, index])
        labels = self._labels(rng)
        shots, queries = self.sizes.draw(np.array([self.counts[label] for label in labels]), rng)
        support: list[Item] = []
        query: list[Item] = []
        for label, own_shots in zip(labels, shots, strict=True):
            asked, shown = self._names(label, own_shots, queries, rng)
            query += [Item(label, name) for name in asked]
            support += [Item(label, name) for name in shown]
        if self._excludes_duplicates and has_shared_image(self.detector, support, query):
            support, query = self._separate_duplicates(support, query, rng)
        return Episode(index, tuple(support), tuple(_pick(query, len(query), rng)))

    def _separate_duplicates(
        self, drawn_support: list[Item], drawn_query: list[Item], rng: Generator
    ) -> tuple[list[Item], list[Item]]:
        """Redraw each class that shares an image between supports and queries, keeping query counts equal."""
        support: list[Item] = []
        query: list[Item] = []
        class_queries = []
        for label in dict.fromkeys(item.label for item in drawn_support):
            class_support = [item for item in drawn_support if item.label == label]
            class_query = [item for item in drawn_query if item.label == label]
            if has_shared_image(self.detector, support + class_support, query + class_query):
                counts = len(class_support), len(class_query)
                class_support, class_query = self._redraw_class(label, *counts, support, query, rng)
            support += class_support
            query += class_query
            class_queries.append(class_query)
        query_count = min(map(len, class_queries))
        return support, [item for class_query in class_queries for item in class_query[:query_count]]

    def _redraw_class(
        self, label: str, shot_count: int, query_count: int, support: list[Item], query: list[Item], rng: Generator
    ) -> tuple[list[Item], list[Item]]:
        """Return a class's supports and queries, given the ``support`` and ``query`` of the other classes."""
        names = self.data.classes[label]
        min_shot_count = self.sizes.shots or 1
        for pool_size in (2 * (shot_count + query_count), GROUP_POOL):  # the small pool usually suffices
            class_support, class_query = partition_candidates(
                self.detector,
                [Item(label, name) for name in _pick(names, min(len(names), pool_size), rng)],
                support=support,
                query=query,
                min_shot_count=min_shot_count,
                query_count=query_count,
                get_group=self.group,
            )
            if len(class_support) >= shot_count and len(class_query) >= query_count:
                break
        if len(class_support) < min_shot_count or len(class_query) < (self.sizes.queries or 1):
            raise InputError(
                f"Class {label!r} of {self.title} has too few images for {min_shot_count} shots and "
                f"{self.sizes.queries or 1} queries, because exact duplicates cannot be both support and query. "
                "Remove the duplicates, or pass a smaller `shots` or `queries`."
            )
        return class_support[:shot_count], class_query[:query_count]

    def _labels(self, rng: Generator) -> list[str]:
        family = self.families[rng.integers(len(self.families))]
        most = min(MAX_WAYS, len(family))
        ways = self.sizes.ways or (most if self.kind == "wordnet" else int(rng.integers(MIN_WAYS, most + 1)))
        return _pick(family, ways, rng)

    def _names(self, label: str, shots: int, queries: int, rng: Generator) -> tuple[list[str], list[str]]:
        """Queries and supports, uniform over the whole class."""
        names = self.data.classes[label]
        if self.group is None:
            chosen = _pick(names, queries + shots, rng)
            return chosen[:queries], chosen[queries:]
        pool = _pick(names, min(len(names), GROUP_POOL + queries + shots), rng)
        keys = [self.group(name) for name in pool]
        sizes = Counter(keys)
        side = _query_groups(sizes, queries, shots, self.sizes.shots or 1)
        if not side:
            raise InputError(
                f"Class {label!r} of {self.title} has {len(names)} images in {len(sizes)} groups, which do "
                f"not part into {self.sizes.shots or 1} shots and {queries} queries. "
                "Ask for fewer, or give a finer group key."
            )
        asked = [name for name, key in zip(pool, keys, strict=True) if key in side]
        shown = [name for name, key in zip(pool, keys, strict=True) if key not in side]
        return _pick(asked, queries, rng), _pick(shown, min(shots, len(shown)), rng)

    def _check_counts(self) -> None:
        ways, counts = self.sizes.ways or MIN_WAYS, self.counts
        if len(counts) < ways:
            found = ", ".join(f"{label} with {count} images" for label, count in list(counts.items())[:10])
            found += ", …" if len(counts) > 10 else ""
            if small := len(self.data.classes) - len(counts):
                found += f"; {small} more under min_images"
            found += "".join(f"; {why}: {', '.join(names[:3])}" for why, names in self.data.left_out.items())
            raise InputError(
                f"{self.title} has {len(counts)} classes ({found.lstrip('; ')}), and an episode needs "
                f"{ways}. Add classes, or ask for fewer with ways=."
            )
        shots, queries = self.sizes.shots or 1, self.sizes.queries or 1
        if short := [label for label, count in counts.items() if count < shots + queries]:
            others = f" {len(short) - 1} more classes are too small." if len(short) > 1 else ""
            raise InputError(
                f"Class {short[0]!r} of {self.title} has {counts[short[0]]} images, and an episode needs "
                f"{shots + queries}: {shots} as support and {queries} as query.{others} Add images, ask "
                f"for fewer, or pass over small classes with min_images={shots + queries}."
            )

    def _eligible(self, hierarchy: Hierarchy) -> list[list[str]]:
        present = [[label for label in family if label in self.counts] for family in hierarchy.families]
        if eligible := [family for family in present if MIN_WAYS <= len(family) <= MAX_SPAN]:
            return eligible
        raise InputError(
            f"No {self.kind} family of {self.title} has from {MIN_WAYS} to {MAX_SPAN} classes; the largest "
            f"has {max(map(len, present), default=0)}. Add classes, or pass hierarchy=False."
        )


def _pick(values: Sequence, count: int, rng: Generator) -> list:
    return [values[at] for at in rng.choice(len(values), count, replace=False).tolist()]


def _query_groups(sizes: Counter[Hashable], queries: int, shots: int, least_shots: int) -> set[Hashable]:
    """The groups to take queries from: the first few, or none if no cut leaves both sides enough.

    The cut costs as few shots as it can, and then shares the images in the ratio of queries to shots.
    """
    total = sizes.total()
    for order in list(sizes), sorted(sizes, key=sizes.__getitem__):
        taken = np.cumsum([sizes[key] for key in order]).tolist()
        cuts = [
            (max(0, shots - (total - size)), abs(size / total - queries / (queries + shots)), cut)
            for cut, size in enumerate(taken, 1)
            if queries <= size <= total - least_shots
        ]
        if cuts:
            return set(order[: min(cuts)[2]])
    return set()
