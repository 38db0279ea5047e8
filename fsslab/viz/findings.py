"""The one style in which a finding is drawn: its table above, and its claims below."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fsslab.studies import Claim, Finding
from fsslab.viz.plots import PALETTE, Plot
from fsslab.viz.tables import effect_text

WIDTH, _MOST_COLUMNS = 10.5, 7
_OURS, _PUBLISHED = PALETTE[0], "0.35"
_VERDICTS = {"supported": PALETTE[2], "contradicted": PALETTE[3], "inconclusive": "0.45"}
_PUBLISHED_MARK: dict[str, Any] = {"marker": "D", "ls": "", "ms": 4.5, "mfc": "white", "color": _PUBLISHED}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.4",
    "axes.formatter.useoffset": False,
    "xtick.labelsize": 8,
    "legend.frameon": False,
    "text.parse_math": False,
}


@mpl.rc_context(STYLE)
def plot_finding(finding: Finding) -> Plot:
    if not finding.same_units:
        claims = [replace(claim, published=None) for claim in finding.claims]
        scale = f"{finding.scale}. The published values are on another scale, and are not drawn."
        finding = replace(finding, published=finding.published[:0], matched=[], claims=claims, scale=scale)
    table = finding.table
    kind = _surfaces if "y" in table else _curves if "x" in table else _trade if finding.axes else _dots
    bands = [table] if kind is _trade else list(_bands(table))
    heights = [0.55 + 0.2 * band["variant"].nunique() if kind is _dots else 2.6 for band in bands]
    heading = textwrap.fill(finding.scale, 150)
    heights = [0.42 + 0.16 * heading.count("\n"), *heights, 0.3 + 0.42 * len(finding.claims)]
    figure = Plot(figsize=(WIDTH, sum(heights) + 0.2), layout="constrained")
    top, *parts, bottom = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    top.text(0.005, 0.92, f"{finding.title} ({finding.source})", va="top", size=12, weight="bold")
    top.text(0.005, 0.02, heading, va="bottom", size=8, color="0.3")
    for part, band in zip(parts, bands, strict=True):
        kind(part, band, finding)
    _claims(bottom, finding.claims)
    marks = {"ours, 95% interval": Line2D([], [], marker="o", ms=4.5, color=_OURS)}
    if any(claim.published is not None for claim in finding.claims) or not finding.get_matched_published().empty:
        marks["published"] = Line2D([], [], **_PUBLISHED_MARK)
    bottom.legend(marks.values(), marks, loc="outside upper right", ncols=2, fontsize=8, borderaxespad=0)
    return figure


def _bands(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The table in rows of panels: one measure, and as many of its domains as fit."""
    for _, own in table.groupby("measure", sort=False):
        domains = own["domain"].unique()
        for row in np.array_split(domains, math.ceil(len(domains) / _MOST_COLUMNS)):
            yield own[own["domain"].isin(row)]


def _panels(part: Any, band: pd.DataFrame, **shared: Any) -> Iterator[tuple[Axes, str, pd.DataFrame]]:
    groups = band.groupby("domain", sort=False)
    for axes, (domain, rows) in zip(part.subplots(1, len(groups), squeeze=False, **shared)[0], groups, strict=True):
        axes.set_title(domain, weight="bold" if str(domain).startswith("mean") else "normal")
        yield axes, str(domain), rows


def _dots(part: Any, band: pd.DataFrame, finding: Finding) -> None:
    measure, variants = band["measure"].iloc[0], list(band["variant"].unique())
    published = finding.get_matched_published()
    alone = band["domain"].nunique() == 1
    for axes, domain, rows in _panels(part, band, sharey=True):
        places = rows["variant"].map(variants.index)
        axes.errorbar(rows["value"], places, xerr=rows["margin"], fmt="o", ms=4.5, color=_OURS, zorder=3)
        printed = published[(published["measure"] == measure) & (published["domain"] == domain)]
        printed = printed[printed["variant"].isin(variants)]
        axes.plot(printed["value"], printed["variant"].map(variants.index), **_PUBLISHED_MARK)
        axes.set_yticks(range(len(variants)), variants)
        axes.set_ylim(len(variants) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(8 if alone else 3))
        axes.grid(axis="y", color="0.92")
        axes.tick_params(axis="y", length=0)
        if alone and domain == "mean":
            axes.set_title("")
    part.supylabel(textwrap.fill(measure, 6 + 3 * len(variants), break_long_words=False), size=9, ha="left")


def _curves(part: Any, band: pd.DataFrame, finding: Finding) -> None:
    """Settings are evenly spaced, whatever their values."""
    settings = sorted(band["x"].unique())
    for axes, _, rows in _panels(part, band):
        for i, (variant, own) in enumerate(rows.groupby("variant", sort=False)):
            places = own["x"].map(settings.index) + 0.08 * i
            style = {"fmt": f"{'os^v'[i % 4]}-", "ms": 4.5, "color": PALETTE[i], "lw": 1.2}
            axes.errorbar(places, own["value"], yerr=own["margin"], label=variant, **style)
        axes.set_xticks(range(len(settings)), [f"{x:g}" for x in settings], size=7 if len(settings) > 4 else 8)
    part.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, borderaxespad=0)
    part.supxlabel(finding.axes[0], size=9)
    part.supylabel(band["measure"].iloc[0], size=9)


def _trade(part: Any, table: pd.DataFrame, finding: Finding) -> None:
    """Each variant's last row of each measure, which is the mean where there are several domains."""
    axes, last = part.subplots(), table.groupby(["measure", "variant"], sort=False).last()
    x, y = (last.loc[measure] for measure in finding.axes)
    axes.errorbar(x["value"], y["value"], y["margin"], x["margin"], fmt="o", ms=4.5, color=_OURS)
    for variant, place in zip(x.index, zip(x["value"], y["value"], strict=True), strict=True):
        axes.annotate(variant, place, (5, 4), textcoords="offset points")
    axes.set(xlabel=finding.axes[0], ylabel=finding.axes[1], xlim=(0, None))


def _surfaces(part: Any, band: pd.DataFrame, finding: Finding) -> None:
    levels = MaxNLocator(12).tick_values(band["value"].min(), band["value"].max())
    groups = band.groupby("variant", sort=False)
    panels = part.subplots(1, len(groups) + 1, width_ratios=[1] * len(groups) + [1.3])
    for i, (axes, (variant, rows)) in enumerate(zip(panels, groups, strict=False)):
        grid = rows.pivot(index="y", columns="x", values="value")
        filled = axes.contourf(grid.columns, grid.index, grid, levels, cmap="viridis")
        axes.set(title=variant, xlabel=finding.axes[0], ylabel="" if i else finding.axes[1], aspect="equal")
        cut = rows[rows["y"] == grid.index[len(grid) // 2]]
        style = {"fmt": f"{'os'[i % 2]}-", "ms": 3.5, "color": PALETTE[i], "lw": 1.2}
        panels[-1].errorbar(cut["x"] + 0.02 * i, cut["value"], yerr=cut["margin"], label=variant, **style)
    part.colorbar(filled, ax=list(panels[:-1]), label=band["measure"].iloc[0])
    panels[-1].set(title="through the middle", xlabel=finding.axes[0])
    panels[-1].legend()


def _claims(part: Any, claims: list[Claim]) -> None:
    """Each effect on its own scale. The shade is where the claim puts it."""
    part.suptitle("Claims, each with the region where it holds", x=0.005, ha="left", size=9, weight="bold")
    grid = part.subplots(len(claims), 3, squeeze=False, width_ratios=[5.4, 2.6, 2.0])
    for (words, axes, verdict), claim in zip(grid, claims, strict=True):
        effect, colour = claim.effect, _VERDICTS[claim.verdict]
        edges = [edge for edge in claim.holds if math.isfinite(edge)]
        marks = np.array([*effect.interval, effect.value, *edges, claim.published], float)
        low, high = np.nanmin(marks), np.nanmax(marks)
        low, high = np.array([low, high]) + 0.12 * ((high - low) or 1) * np.array([-1, 1])
        axes.axvspan(
            max(claim.holds[0], low), min(claim.holds[1], high), color=_VERDICTS["supported"], alpha=0.13, lw=0
        )
        axes.vlines(edges, -1, 1, color="0.4", lw=0.8)
        axes.errorbar(effect.value, 0, xerr=effect.margin, fmt="o", ms=4.5, color=_OURS, zorder=3)
        axes.plot([claim.published], [0], **_PUBLISHED_MARK)
        axes.set(xlim=(low, high), ylim=(-1, 1), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(labelsize=7, length=2, pad=1)
        for side, upper, lower, style in (
            (words, claim.text, claim.what, {}),
            (
                verdict,
                claim.verdict,
                effect_text(claim.effect.value, claim.effect.margin),
                {"color": colour, "weight": "bold"},
            ),
        ):
            side.set_axis_off()
            side.text(0, 1, upper, va="top", in_layout=False, **style)
            side.annotate(
                lower, (0, 1), (0, -12), textcoords="offset points", va="top", size=7.5, color="0.3", in_layout=False
            )
