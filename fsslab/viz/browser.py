"""Widgets that show one segmentation episode: its predictions, or its feature maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from fsslab.evaluation import evaluate
from fsslab.evaluation.loop import BENCHMARK_SIZE
from fsslab.studies.dfn.features import STAGES, FeatureMaps
from fsslab.studies.start import segment_one
from fsslab.viz.panel import Panel, dataset_menu, picture, shots_menu
from fsslab.viz.plots import plot_episode, plot_feature_maps


class EpisodeBrowser(Panel):
    """Steps through ``count`` episodes of a data set, as they were drawn or from one method's worst."""

    def __init__(
        self,
        methods: Mapping[str, Any],
        datasets: Sequence[Any],
        shots: int = 1,
        count: int = 12,
        size: int = BENCHMARK_SIZE,
    ) -> None:
        self._methods, self._datasets, self._count, self._size = methods, datasets, count, size
        self.dataset, self.shots = dataset_menu(datasets), shots_menu(shots)
        orders = [("as drawn", ""), *((f"worst for {name} first", name) for name in methods)]
        self.order = widgets.Dropdown(options=orders, description="Order")
        self.episode = _episode_box(count)
        super().__init__([self.dataset, self.shots, self.order, self.episode])

    def _render(self) -> str:
        episodes, index = self._datasets[self.dataset.value].episodes(self.shots.value, self._count), self.episode.value
        if self.order.value:
            scored = evaluate(self._methods[self.order.value], episodes, size=self._size, store=True)
            index = int(scored.table["iou"].sort_values(kind="stable").index[index])
        return picture(plot_episode(segment_one(self._methods, episodes, index, self._size)))


class FeatureBrowser(Panel):
    """A DFN's features at every stage, and one stage's correlations with a chosen point of the support."""

    def __init__(self, method: Any, datasets: Sequence[Any], count: int = 100) -> None:
        self._method, self._datasets = method, datasets
        self.dataset, self.episode = dataset_menu(datasets), _episode_box(count)
        stages = [(f"stage {stage}", stage) for stage in STAGES]
        self.stage = widgets.Dropdown(options=stages, value=STAGES[1], description="Layer", layout={"width": "200px"})
        self.across, self.down = (
            widgets.FloatSlider(0.5, min=0, max=1, step=0.02, description=name, continuous_update=False)
            for name in ("Across", "Down")
        )
        super().__init__([self.dataset, self.episode, self.stage, self.across, self.down])

    def _render(self) -> str:
        index = self.episode.value
        maps = FeatureMaps.of(self._method, self._datasets[self.dataset.value].episodes(1, index + 1), index)
        return picture(plot_feature_maps(maps, self.stage.value, (self.down.value, self.across.value)))


def _episode_box(count: int) -> widgets.BoundedIntText:
    return widgets.BoundedIntText(0, min=0, max=count - 1, description="Episode", layout={"width": "180px"})
