"""The data and sizes that a paper's questions are asked at."""

import copy
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from fsslab.data import Episodes, load_dataset
from fsslab.errors import InputError, require_choice, require_count
from fsslab.evaluation import evaluate
from fsslab.progress import track
from fsslab.ranks import alone, sharded, size
from fsslab.runtime import Runtime
from fsslab.storage import Record
from fsslab.storage.run_store import open_run
from fsslab.studies.domains import create_missing_data_error, held_out, require_paper_domains
from fsslab.studies.measurement import Measurement, Scores, measurements

_MODEL_CACHE_ATTRIBUTES = "_checkpoints", "_banks"


class Study(ABC):
    """A preset, and the domains to score. Models are trained when a question first needs them, and stored.

    Episodes are dealt out to at least three replicates, and replicate r has the training seed r mod ``seeds``.

    Args:
        datasets: Names among the study's targets, folders or data sets. By default all of its targets.
        count: Episodes for each domain.
        seeds: Training runs for each variant.
    """

    paper: ClassVar[str]
    task: ClassVar[str]
    presets: ClassVar[Mapping[str, Record]]
    paper_sources: ClassVar[Sequence[str]]
    """The domains that the paper trains on."""
    paper_groups: ClassVar[Mapping[str, Sequence[str]]]
    """The domains in each of the paper's means."""

    def __init__(
        self,
        preset: str = "laptop",
        *,
        datasets: Iterable[Any] | None = None,
        shots: int | None = None,
        count: int | None = None,
        seeds: int | None = None,
        progress: bool = True,
    ) -> None:
        require_choice("preset", preset, self.presets)
        given = {name: n for name, n in {"shots": shots, "count": count, "seeds": seeds}.items() if n is not None}
        for name, value in given.items():
            require_count(name, value)
        self.preset, self.progress = preset, progress
        self.settings: Record = self.presets[preset] | given
        self.sources, targets = self._find_data()
        self.available: dict[str, Any] = {data.name: held_out(data) for data in targets}
        self._default_domains = list(self.available)
        self._has_explicit_count = count is not None
        self.domains = list(self.available) if datasets is None else self._select_datasets(datasets)
        if preset == "paper":
            expected_targets = self.paper_groups["mean"] if datasets is None else ()
            require_paper_domains(
                [*self.sources, *self.targets], dict.fromkeys([*self.paper_sources, *expected_targets])
            )
        if not self.domains:
            raise create_missing_data_error(f"the target domains {', '.join(self.paper_groups['mean'])}")

    @abstractmethod
    def _find_data(self) -> tuple[list[Any], list[Any]]:
        """What trains, and what can be scored."""

    @abstractmethod
    def _draw(self, data: Any, count: int) -> Episodes: ...

    @property
    def shots(self) -> int | None:
        return self.settings["shots"]

    @property
    def seeds(self) -> int:
        return self.settings["seeds"]

    @property
    def replicates(self) -> int:
        return max(self.seeds, self.settings["replicates"])

    @property
    def count(self) -> int:
        """Episodes for each domain, rounded up so that the replicates have equal shares."""
        return -(-self.settings["count"] // self.replicates) * self.replicates

    @property
    def targets(self) -> list[Any]:
        return [self.available[name] for name in self.domains]

    def __cache_key__(self) -> Record:
        """Return what determines this study's findings."""
        attributes = {name: value for name, value in vars(self).items() if name not in _MODEL_CACHE_ATTRIBUTES}
        names = [data.name for data in self.sources]
        return attributes | {"available": self.targets, "progress": None, "names": names} | Runtime.choose().record

    def copy_without_models(self) -> Self:
        """Return a copy of this study that has not cached the paths of any trained models."""
        study = copy.copy(self)
        vars(study).update({name: {} for name in _MODEL_CACHE_ATTRIBUTES if hasattr(self, name)})
        return study

    def choose(self, datasets: Iterable[Any] | None = None, shots: int | None = None) -> Self:
        """This study on other domains or shots."""
        other = copy.copy(self)
        if datasets is not None:
            other.available = dict(self.available)
            other.domains = other._select_datasets(datasets)
            if self.preset == "paper":
                require_paper_domains(other.targets, ())
        if shots is not None:
            require_count("shots", shots)
            other.settings = self.settings | {"shots": shots}
        return other

    def groups(self, domains: Sequence[str]) -> dict[str, list[str]]:
        """The means that tables show."""
        return {"mean": list(domains)}

    def find_paper_group(self, domains: Sequence[str]) -> str | None:
        """Return the name of the paper's mean over exactly ``domains``, or over the domains that they substitute."""
        is_synthetic = all(dataset.synthetic for dataset in self.sources)
        groups = self.groups(self._default_domains) if is_synthetic else self.paper_groups
        return next((name for name, members in groups.items() if set(members) == set(domains)), None)

    def get_episode_count(self, data: Any) -> int:
        """Return ``count``, or the number of queries for a target that the ``paper`` preset scores exhaustively."""
        is_exhaustive = getattr(data, "exhaustive", False) and data.benchmark_split is not None
        if self.preset == "paper" and is_exhaustive and not self._has_explicit_count:
            return max(len(data.items()), self.replicates)
        return self.count

    def episodes(self, data: Any, replicate: int) -> Episodes:
        count = self.get_episode_count(data)
        start, stop = (index * count // self.replicates for index in (replicate, replicate + 1))
        return self._draw(data, count)[start:stop]

    def scores(
        self, method: Callable[[int], Any], *, on: Sequence[Any] | None = None, trained: bool = True, **options: Any
    ) -> Scores:
        """Evaluate ``method(seed)`` on the targets, or ``on`` other data. ``options`` go to ``evaluate``."""
        datasets, seeds = self.targets if on is None else on, self.seeds if trained else 1
        methods = create_for_each_seed(method, seeds)
        if self.preset == "paper":
            trial = evaluate(methods[0], self.episodes(datasets[0], 0)[:2], store=True, progress=False, **options)
            episode_count = sum(map(self.get_episode_count, datasets))
            self.announce(f"Scoring {methods[0]!r}", trial.record["seconds"] / 2 * episode_count)
        parts: dict[str, list] = {data.name: [] for data in datasets}
        jobs = [(r, data) for r in range(self.replicates) for data in datasets]
        for r, data in track(jobs, f"Scoring {methods[0].record['name']}", show=self.progress):
            shown = self.progress and self.preset == "paper"
            results = evaluate(methods[r % seeds], self.episodes(data, r), store=True, progress=shown, **options)
            parts[data.name].append(results)
        return Scores.of(parts, across_seeds=seeds > 1)

    def measure(
        self, probe: Callable[..., Record], subject: Callable[[int], Any], on: Sequence[Any], **options: Any
    ) -> dict[str, Measurement]:
        """Each number that ``probe(subject(seed), data, replicate, **options)`` names, for every data set.

        Answers are stored under the probe's code and the content of its arguments. A subject is a checkpoint's path.
        """
        subjects = create_for_each_seed(subject, self.seeds)
        runtime = Runtime.choose().record

        def row(job: tuple[int, Any]) -> Record:
            replicate, data = job
            compute = partial(probe, subjects[replicate % self.seeds], data, replicate, **options)
            run = open_run("measurement", f"{probe.__name__} on {data.name}", [compute, runtime])
            return {"replicate": replicate, "domain": data.name} | run.load_or_compute_json("values", compute)

        shown = partial(track, label=f"Measuring {probe.__name__.replace('_', ' ')}", show=self.progress)
        return measurements(sharded(row, [(r, data) for r in range(self.replicates) for data in on], shown))

    def announce(self, work: str, seconds: float) -> None:
        if self.progress:
            print(f"{work} will take about {seconds / 3600:.1f} hours, less what is stored.", file=sys.stderr)

    def __repr__(self) -> str:
        kinds = {"synthetic" if data.synthetic else "real" for data in (*self.sources, *self.targets)}
        return f"preset {self.preset}, {' and '.join(sorted(kinds))} data"

    def _select_datasets(self, datasets: Iterable[Any]) -> list[str]:
        """Add ``datasets`` to ``available`` and return their names. Different datasets with one name are numbered."""
        entries = [datasets] if isinstance(datasets, str | os.PathLike) else list(datasets)
        if not entries:
            raise InputError(f"No data set is chosen. Choose from: {', '.join(self.available)}.")
        known_names = {entry for entry in entries if isinstance(entry, str) and entry in self.available}
        selected = {name: self.available[name] for name in known_names}
        names = []
        for entry in entries:
            if isinstance(entry, str) and entry in known_names:
                names.append(entry)
                continue
            dataset = held_out(entry if hasattr(entry, "episodes") else self._load(entry))
            if dataset.task != self.task:
                raise InputError(f"{dataset.name} is for {dataset.task}. Pass `datasets` for {self.task}.")
            names.append(_add_with_unique_name(selected, dataset))
        self.available |= selected
        return list(dict.fromkeys(names))

    def _load(self, source: Any) -> Any:
        try:
            return load_dataset(source)
        except InputError as error:
            raise InputError(f"{error} This study's own data sets are: {', '.join(self.available)}.") from error


def _add_with_unique_name(datasets: dict[str, Any], dataset: Any) -> str:
    """Add ``dataset`` to ``datasets`` unless it is already there, and return its key."""
    name = dataset.name
    number = 1
    while name in datasets:
        if (datasets[name].split, datasets[name].stamp) == (dataset.split, dataset.stamp):
            return name
        number += 1
        name = f"{dataset.name} ({number})"
    if name != dataset.name:
        dataset = copy.copy(dataset)
        dataset.name = name
    datasets[name] = dataset
    return name


def create_for_each_seed(create: Callable[[int], Any], seeds: int) -> list[Any]:
    """Ranks train different seeds, each alone, so that the models are those of one process."""
    if size() > 1:
        sharded(lambda seed: bool(create(seed)), range(seeds))
    with alone():
        return [create(seed) for seed in range(seeds)]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
