"""Methods × domains, on shared episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fsslab.data.episodes import Episodes
from fsslab.evaluation import Estimate, Results, average, compare, evaluate
from fsslab.segmentation import segmenter
from fsslab.storage import Record
from fsslab.studies.domains import SOURCE_DOMAINS

Grid = dict[str, dict[str, Results]]
"""Results by method, then by domain."""


def trivial_segmenters() -> dict[str, Any]:
    """The baselines that stand in every comparison of segmentation methods."""
    return {name: segmenter(name) for name in ("copy-mask", "all-foreground")}


def run_benchmark(methods: Mapping[str, Any], domains: Sequence[Episodes], **options: Any) -> Grid:
    """Evaluate every method on every domain's episodes. ``options`` go to ``evaluate``."""
    names = [episodes.data.name for episodes in domains]
    names = [name if names.count(name) == 1 else f"{name} ({i + 1})" for i, name in enumerate(names)]
    return {
        label: {name: evaluate(method, episodes, **options) for name, episodes in zip(names, domains, strict=True)}
        for label, method in methods.items()
    }


def summarise(grid: Grid, baseline: str | None = None) -> pd.DataFrame:
    """One row for each method and domain, then for the mean of all, of the seen and of the unseen domains.

    A segmentation source domain has its own row, and is excluded from the mean.
    ``margin`` is half the 95% interval. ``gain`` is the paired difference from ``baseline``, with its own margin
    and p-value.
    """
    domains, seen = list(next(iter(grid.values()))), seen_domains(grid)
    unseen = [domain for domain in domains if domain not in seen]
    groups = {domain: [domain] for domain in seen + unseen}
    groups |= {"mean seen": seen, "mean unseen": unseen} if seen and unseen else {}
    targets = [domain for domain in domains if not _is_source_domain(grid, domain)]
    groups |= {"mean": targets} if len(domains) > 1 and targets else {}
    rows = []
    for method, results in grid.items():
        measures = {"score": {d: results[d].estimate() for d in domains}}
        if results[domains[0]].task == "segmentation":
            measures["fb_iou"] = {d: results[d].estimate("fb_iou") for d in domains}
        if baseline is not None and method != baseline:
            measures["gain"] = {d: compare(results[d], grid[baseline][d]) for d in domains}
        for group, members in groups.items():
            row: Record = {
                "method": method,
                "domain": group,
                "episodes": sum(len(results[d].table) for d in members),
            }
            for measure, estimates in measures.items():
                row |= _columns(measure, average(estimates[d] for d in members))
            rows.append(row | (_choices(results[group].table) if group in results else {}))
    return pd.DataFrame(rows)


def seen_domains(grid: Grid) -> list[str]:
    """Those that trained a backbone of any of the methods."""
    flags = ((domain, r.record["method"].get("seen")) for results in grid.values() for domain, r in results.items())
    return list(dict.fromkeys(domain for domain, seen in flags if seen))


def notes(grid: Grid) -> list[str]:
    """Each caveat once, with the domains that it concerns."""
    concerns: dict[str, dict[str, None]] = {}
    for results in grid.values():
        for domain, result in results.items():
            for note in result.notes:
                concerns.setdefault(note, {})[domain] = None
    return [f"{', '.join(domains)}: {note}" for note, domains in concerns.items()]


def _is_source_domain(grid: Grid, domain: str) -> bool:
    """Return whether ``domain`` is the segmentation benchmark's source, or trained one of the segmenters."""
    return any(
        record["data"]["task"] == "segmentation"
        and record["data"]["name"] in (*SOURCE_DOMAINS, record["method"].get("trained_on"))
        for record in (results[domain].record for results in grid.values())
    )


def _choices(table: pd.DataFrame) -> Record:
    """The backbone that a classifier used most, its share of the tasks in percent, and the adaptation rate."""
    if "backbone" not in table:
        return {}
    shares = 100 * table["backbone"].value_counts(normalize=True)
    rate = {"lr": table["lr"].iloc[0]} if "lr" in table else {}
    return {"backbone": shares.index[0], "backbone_share": shares.iloc[0]} | rate


def _columns(measure: str, estimate: Estimate) -> Record:
    margin = "margin" if measure == "score" else f"{measure}_margin"
    return {measure: estimate.value, margin: estimate.margin} | ({"p": estimate.p_value} if measure == "gain" else {})
