"""Checks that a method keeps the contract that makes its scores mean something."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fsslab.data.episodes import Episodes
from fsslab.data.images import Size, as_size
from fsslab.errors import InputError
from fsslab.evaluation.loop import BENCHMARK_SIZE, prepared
from fsslab.evaluation.scoring import predict_episode
from fsslab.progress import track

_MOST_EPISODES, _TOLERANCE = 6, 1e-3
_FAULTS = {
    "repeatable": "Two new copies disagree on one episode: the method draws unseeded random numbers, or shares state.",
    "independent of order": "Predictions depend on the order of the episodes.",
    "stateless": "Earlier fits change later predictions.",
    "uses the support's labels": "Wrong masks or labels change nothing, so the method ignores them.",
    "uses the support's images": "Noise in place of the support's images changes nothing, so the method ignores them.",
}


@dataclass(frozen=True, repr=False)
class Audit:
    """``table`` has a row for each check: whether it ``passed``, and the largest share of predictions ``changed``."""

    table: pd.DataFrame

    @property
    def passed(self) -> bool:
        return bool(self.table["passed"].all())

    @property
    def faults(self) -> list[str]:
        return [_FAULTS[check] for check in self.table.index[~self.table["passed"]]]

    def __repr__(self) -> str:
        return "\n".join([self.table.round(4).to_string(), *self.faults])


def audit(method: Any, episodes: Episodes, *, size: int | Size | None = BENCHMARK_SIZE, progress: bool = True) -> Audit:
    """Run copies of ``method`` on the first six episodes in several ways, and compare their predictions.

    A change counts once it passes 0.1% of an episode's pixels or labels, which leaves room for a GPU's rounding.
    """
    method, scale = prepared(method, episodes), None if size is None else as_size(size)
    if len(chosen := list(episodes[:_MOST_EPISODES])) < 2:
        raise InputError("An audit compares episodes. Give at least two.")
    data = episodes.data

    def run(label: str, order: Iterable[Any], *, shared: bool = False, spoil: Any = None) -> list[np.ndarray]:
        one, found = _copy(method), []
        for episode in track(list(order), label, show=progress):
            own = one if shared else _copy(method)
            found.append(np.array(predict_episode(_Spoiled(own, spoil) if spoil else own, data, episode, scale)))
        return found

    alone, forward = run("Each alone", chosen), run("In order", chosen, shared=True)
    changes = [
        _changed(alone[:2], run("Again", chosen[:2])),
        _changed(forward, run("In reverse", chosen[::-1], shared=True)[::-1]),
        _changed(alone, forward),
        _changed(alone, run("Wrong labels", chosen, spoil=_wrong_labels)),
        _changed(alone, run("Wrong images", chosen, spoil=_noise)),
    ]
    table = pd.DataFrame({"changed": changes}, pd.Index(list(_FAULTS), name="check"))
    return Audit(table.assign(passed=(table["changed"] > _TOLERANCE) == table.index.str.startswith("uses")))


@dataclass
class _Spoiled:
    method: Any
    spoil: Callable[[list[np.ndarray], list[Any]], tuple[list[np.ndarray], list[Any]]]

    def fit(self, images: list[np.ndarray], targets: list[Any]) -> Any:
        return self.method.fit(*self.spoil(images, targets))


def _wrong_labels(images: list[np.ndarray], targets: list[Any]) -> tuple[list[np.ndarray], list[Any]]:
    if isinstance(targets[0], np.ndarray):
        return images, [mask if mask.all() else ~mask for mask in targets]
    classes = list(dict.fromkeys(targets))
    return images, [classes[classes.index(label) - 1] for label in targets]


def _noise(images: list[np.ndarray], targets: list[Any]) -> tuple[list[np.ndarray], list[Any]]:
    random = np.random.default_rng(0)
    return [random.integers(256, size=image.shape, dtype=np.uint8) for image in images], targets


def _changed(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return max(float(np.mean(a != b)) for a, b in zip(first, second, strict=True))


def _copy(method: Any) -> Any:
    try:
        return copy.deepcopy(method)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"An audit needs copies of the method, which failed ({error}). Add `__deepcopy__`.") from error
