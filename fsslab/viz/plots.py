"""Figures. They belong to no pyplot window, so a notebook shows one only where it is a cell's value."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsslab.studies.dfn.features import STAGES, FeatureMaps
from fsslab.studies.start import Segmented

PALETTE = sns.color_palette("colorblind")
_SUPPORT, _PREDICTION, _TRUTH = PALETTE[9], PALETTE[1], PALETTE[2]


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def plot_episode(episode: Segmented) -> Plot:
    """The supports with their masks, above the query, each method's prediction and the truth."""
    top = [(f"support {i + 1}", image, mask, _SUPPORT) for i, (image, mask) in enumerate(episode.supports)]
    bottom = [
        ("query", episode.query, None, None),
        *(
            (f"{name}: IoU {iou:.0f}", episode.query, mask, _PREDICTION)
            for name, (mask, iou) in episode.predictions.items()
        ),
        ("truth", episode.query, episode.truth, _TRUTH),
    ]
    rows: Sequence[Sequence] = [top + bottom] if len(top) == 1 else [top, bottom]
    columns = max(5, *map(len, rows))
    figure = Plot(figsize=(2.1 * columns, 2.3 * len(rows) + 0.3), layout="constrained")
    figure.suptitle(episode.title, parse_math=False)
    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            _overlay(figure.add_subplot(len(rows), columns, row * columns + column + 1), *panel)
    return figure


def plot_feature_maps(maps: FeatureMaps, stage: int, point: tuple[float, float]) -> Plot:
    """A row before the adapters and one after: each stage's strength, then ``stage``'s correlation with a point."""
    figure = Plot(figsize=(10.5, 4.7), layout="constrained")
    figure.suptitle(maps.title, parse_math=False)
    grid, (height, width, _) = figure.subplots(2, 2 + len(STAGES)), maps.query.shape
    _overlay(grid[0, 0], "query", maps.query, None, _TRUTH)
    _overlay(grid[1, 0], "support, and the point", maps.support, None, _TRUTH)
    grid[1, 0].plot(point[1] * (width - 1), point[0] * (height - 1), "o", color=_PREDICTION, mec="white", ms=9)
    for row, side in zip(grid, ("backbone", "adapter"), strict=True):
        heats: list[tuple[str, np.ndarray, dict]] = [(f"{side}, stage {s}", maps.strength(side, s), {}) for s in STAGES]
        heats.append((f"correlation, stage {stage}", maps.correlation(side, stage, point), {"vmin": 0, "vmax": 1}))
        for axes, (title, heat, limits) in zip(row[1:], heats, strict=True):
            _overlay(axes, title, maps.query, None, _TRUTH)
            extent = -0.5, width - 0.5, height - 0.5, -0.5
            shown = axes.imshow(heat, "viridis", alpha=0.75, extent=extent, interpolation="bilinear", **limits)
    figure.colorbar(shown, ax=grid[:, -1], shrink=0.7, label="cosine; each strength map spans its own range")
    return figure


def plot_scores(summary: pd.DataFrame, title: str) -> Plot:
    """``studies.summarise``'s scores with their 95% intervals."""
    figure = Plot(figsize=(10.5, 3.6), layout="constrained")
    axes, domains = figure.add_subplot(), summary["domain"].unique()
    methods = summary.groupby("method", sort=False)
    width = 0.8 / len(methods)
    for i, (method, rows) in enumerate(methods):
        positions = np.arange(len(domains)) + (i + 0.5) * width - 0.4
        style = {"color": PALETTE[i % len(PALETTE)], "error_kw": {"linewidth": 1, "ecolor": "0.25"}}
        axes.bar(positions, rows["score"], 0.92 * width, yerr=rows["margin"], label=method, **style)
    axes.set_xticks(range(len(domains)), domains, parse_math=False)
    axes.set(ylabel="mIoU (%)" if "fb_iou" in summary else "accuracy (%)", ylim=(0, 100))
    axes.set_title(title, parse_math=False)
    for label in axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)).get_texts():
        label.set_parse_math(False)
    sns.despine(ax=axes)
    return figure


def _overlay(axes: Axes, title: str, image: np.ndarray, mask: np.ndarray | None, colour: tuple) -> None:
    axes.imshow(image)
    if mask is not None:
        axes.imshow(np.where(mask[..., None], (*colour, 0.35), 0.0))
        if mask.any() and not mask.all():
            axes.contour(mask, [0.5], colors=[colour], linewidths=1.2)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()
