"""The first look at segmentation: HSNet against the DFN, on one episode and on a few."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsslab.data import Episodes
from fsslab.data.episodes import Episode
from fsslab.data.images import Size
from fsslab.errors import require_choice
from fsslab.evaluation import evaluate
from fsslab.evaluation.loop import BENCHMARK_SIZE
from fsslab.evaluation.scoring import overlap, predict_episode
from fsslab.progress import track
from fsslab.segmentation import segmenter
from fsslab.storage.hashing import digest
from fsslab.storage.run_store import open_run
from fsslab.studies.benchmark import Grid, run_benchmark, trivial_segmenters
from fsslab.studies.domains import (
    BENCHMARK_TARGETS,
    create_missing_data_error,
    draw_episodes,
    held_out,
    load_segmentation_domains,
    require_paper_domains,
)
from fsslab.studies.study import counted

_PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"count": 2, "steps": 1, "image_size": 96},
    "laptop": {"count": 6, "steps": 10, "image_size": 400},
    "paper": {"count": None, "steps": 50, "image_size": 400},
}


class FirstLook:
    """The bundled HSNet and DFN on the target domains.

    ``count`` (episodes a domain) and ``steps`` (of fine-tuning) replace the preset's.
    """

    def __init__(self, preset: str = "laptop", count: int | None = None, steps: int | None = None) -> None:
        require_choice("preset", preset, _PRESETS)
        settings = _PRESETS[preset]
        self.preset, self.count = preset, settings["count"] if count is None else count
        self.steps = settings["steps"] if steps is None else steps
        self.datasets: Sequence[Any] = [held_out(dataset) for dataset in load_segmentation_domains(preset)[1]]
        if preset == "paper":
            require_paper_domains(self.datasets, BENCHMARK_TARGETS)
        if not self.datasets:
            raise create_missing_data_error(f"the target domains {', '.join(BENCHMARK_TARGETS)}")
        self.methods = {
            "hsnet": segmenter("hsnet", image_size=settings["image_size"]),
            "dfn": segmenter("dfn", image_size=settings["image_size"], steps=self.steps),
        }

    def __repr__(self) -> str:
        origin = "synthetic" if self.datasets[0].synthetic else "real"
        return f"preset {self.preset}, {origin} data, {counted(self.steps, 'fine-tuning step')}"

    def run(self, shots: int = 1) -> Grid:
        domains, passed_over = draw_episodes(self.datasets, shots=shots, count=self.count)
        for reason in passed_over:
            print(f"Not scored: {reason}")
        if self.preset == "paper":
            seconds = sum(evaluate(m, domains[0][:1], store=True).record["seconds"] for m in self.methods.values())
            print(f"This will take about {seconds * sum(map(len, domains)) / 3600:.1f} hours, less what is stored.")
        return run_benchmark(self.methods | trivial_segmenters(), domains, store=True)


@dataclass
class Segmented:
    """One episode's pictures, with each method's mask and its IoU in percent."""

    title: str
    supports: list[tuple[np.ndarray, np.ndarray]]
    query: np.ndarray
    truth: np.ndarray
    predictions: dict[str, tuple[np.ndarray, float]]


def segment_one(methods: Mapping[str, Any], episodes: Episodes, index: int, side: int = BENCHMARK_SIZE) -> Segmented:
    data: Any = episodes.data
    episode, size = episodes[index], (side, side)
    query, truth = data.load(episode.query[0], size)
    masks = {name: _mask(method, data, episode, size) for name, method in track(methods.items(), "Segmenting")}
    return Segmented(
        f"{data.name}, episode {episode.index}: {episode.query[0].label}",
        [(image, mask == 1) for image, mask in (data.load(item, size) for item in episode.support)],
        query,
        truth == 1,
        {name: (mask, 100 * overlap(mask, truth)["iou"]) for name, mask in masks.items()},
    )


def _mask(method: Any, data: Any, episode: Episode, size: Size) -> np.ndarray:
    """From the run store, if the method has a ``record`` to be known by."""
    if hasattr(method, "for_domain"):
        method = method.for_domain(data.name, data.classes)
    if not hasattr(method, "record"):
        return predict_episode(method, data, episode, size)
    run = open_run("masks", f"{type(method).__name__} on {data.name}", [_mask, method, data, size])
    name = digest([episode.support, episode.query])
    bits = run.load_or_compute_json(
        name, lambda: np.packbits(predict_episode(method, data, episode, size)).tobytes().hex()
    )
    return np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8), count=size[0] * size[1]).reshape(size) == 1
