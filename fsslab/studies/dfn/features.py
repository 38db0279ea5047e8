"""Where a network's features are strong, before and after its adapters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.data import Episodes
from fsslab.progress import track
from fsslab.studies.dfn.study import SVN, SegmentationStudy
from fsslab.studies.draft import Draft
from fsslab.studies.finding import Finding
from fsslab.studies.measurement import measurements
from fsslab.studies.study import counted

STAGES = 2, 3, 4


@dataclass
class FeatureMaps:
    """One episode's pictures, and each stage's last (h, w, channels) tap under ``backbone`` and ``adapter``."""

    title: str
    query: np.ndarray
    support: np.ndarray
    query_taps: dict[str, dict[int, Tensor]]
    support_taps: dict[str, dict[int, Tensor]]

    @classmethod
    def of(cls, method: Any, episodes: Episodes, index: int) -> "FeatureMaps":
        data: Any = episodes.data
        episode = episodes[index]
        query, support = (data.load(items[0], method.size)[0] for items in (episode.query, episode.support))
        title = f"{data.name}, episode {episode.index}: {episode.query[0].label}"
        return cls(title, query, support, _taps(method.network, query), _taps(method.network, support))

    def strength(self, side: str, stage: int) -> np.ndarray:
        """The length of each of the query's feature vectors."""
        return self.query_taps[side][stage].norm(dim=-1).numpy()

    def correlation(self, side: str, stage: int, point: tuple[float, float]) -> np.ndarray:
        """Equation 4 between each query cell and the support at ``point``: (down, across), from 0 to 1."""
        support = self.support_taps[side][stage]
        row, column = (min(int(share * n), n - 1) for share, n in zip(point, support.shape, strict=False))
        return F.cosine_similarity(self.query_taps[side][stage], support[row, column], dim=-1).relu().numpy()


def focus(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Do depth and adapters turn features towards the object?", "Figures 4, 9, 11 and 12")
    method, datasets, records = study.reference(SVN), [study.validation, *study.targets], []
    jobs = [(r, data) for r in range(study.replicates) for data in datasets]
    for replicate, data in track(jobs, "Measuring focus", show=study.progress):
        for episode in study.episodes(data, replicate):
            image, mask = data.load(episode.query[0], method.size)
            taps = _taps(method.network, image)
            ratios = {f"stage {s}, {side}": _focus(taps[side][s], mask == 1) for s in STAGES for side in taps}
            records.append({"replicate": replicate, "domain": data.name} | ratios)
    rows = draft.add("focus", measurements(records))
    draft.claim("Deeper features single out the object more.", rows["stage 4, backbone"], rows["stage 2, backbone"])
    for stage in STAGES:
        adapted, plain = rows[f"stage {stage}, adapter"], rows[f"stage {stage}, backbone"]
        draft.claim(f"The adapter of stage {stage} singles it out more.", adapted, plain)
    draft.notes.append(
        "The paper shows chosen pictures. Focus puts a number on them: the features' mean length on the object "
        "over their mean length off it, before any fine-tuning."
    )
    head = "the bundled head" if study.settings["bundled"] else "one trained head"
    return draft.finish(f"{head} at {method.size[0]} px; {counted(study.count, 'image')} a domain")


@torch.no_grad()
def _taps(network: Any, pixels: np.ndarray) -> dict[str, dict[int, Tensor]]:
    plain = network.features(pixels)
    sides = {"backbone": plain, "adapter": network.apply_adapters(plain)}
    return {side: {s: level[-1].float().cpu() for s, level in zip(STAGES, p, strict=True)} for side, p in sides.items()}


def _focus(tap: Tensor, mask: np.ndarray) -> float:
    inside = F.adaptive_avg_pool2d(torch.tensor(mask, dtype=torch.float32)[None], (tap.shape[0], tap.shape[1]))[0]
    on, off = ((tap.norm(dim=-1) * weights).sum() / weights.sum() for weights in (inside, 1 - inside))
    return float(on / off)
