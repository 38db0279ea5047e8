"""The project's figures, and the page that lists their claims."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fsslab.data import load_dataset
from fsslab.errors import call_with_options, require_choice
from fsslab.segmentation import segmenter
from fsslab.storage.outputs import OutputDirectory
from fsslab.studies import QUESTIONS, Finding, run
from fsslab.studies.dfn.features import FeatureMaps
from fsslab.studies.start import segment_one
from fsslab.viz.findings import plot_finding
from fsslab.viz.plots import Plot, plot_episode, plot_feature_maps
from fsslab.viz.tables import verdicts

SIZES = {"preset": "laptop", "seeds": 3, "count": 48}

_INTRODUCTION = """# Findings

Each claim of the two papers, with the published effect, ours and the verdict. Ours come from small models and small
samples of the benchmarks, so they test a claim *at that scale* and cannot refute it at the paper's. In particular, the
FlatFSL backbones stop far from convergence, where sharpness-aware training can do little but slow them down.
[Studies](studies.md) explains the intervals and verdicts. `make figures` writes this page.

A note that applies to several findings stands under the first.
Of {total} claims, {supported} are supported, {contradicted} contradicted and {inconclusive} inconclusive.
"""


def _episode() -> Plot:
    methods = {name: segmenter(name) for name in ("hsnet", "dfn")}
    return plot_episode(segment_one(methods, load_dataset("synthetic-scans").episodes(1, 1), 0))


def _feature_maps() -> Plot:
    maps = FeatureMaps.of(segmenter("dfn"), load_dataset("synthetic-lesions").episodes(1, 1), 0)
    return plot_feature_maps(maps, 3, (0.5, 0.5))


PICTURES: dict[str, Callable[[], Plot]] = {"episode": _episode, "feature_maps": _feature_maps}
"""These show images, so they use the built-in domains, which are free to publish."""


def write_figures(names: Sequence[str] | None, out: Path, options: dict[str, Any]) -> None:
    """A finding gives a PNG, a PDF and, under ``data``, its JSON. ``options`` replace those of ``SIZES``."""
    names = names or [*PICTURES, *QUESTIONS]
    for name in names:
        require_choice("figure", name, [*PICTURES, *QUESTIONS])
    outputs = OutputDirectory(out)
    outputs.require_replaceable(path for name in names for path in _list_figure_paths(out, name))
    study = cache(lambda kind: call_with_options(kind, SIZES | options))
    for name in names:
        paths = _list_figure_paths(out, name)
        if name in PICTURES:
            plot = PICTURES[name]()
        else:
            finding = run(name, study(QUESTIONS[name][0]))
            with outputs.write(paths.pop()) as temporary_path:
                finding.save(temporary_path)
            plot = plot_finding(finding)
        for path in paths:
            with outputs.write(path) as temporary_path:
                plot.savefig(temporary_path, dpi=110, metadata={"CreationDate": None} if path.suffix == ".pdf" else {})


def _list_figure_paths(output_directory: Path, name: str) -> list[Path]:
    """Return the files of the figure ``name``. For a finding, the last one is its JSON."""
    file_names = [f"{name}.png"] if name in PICTURES else [f"{name}.png", f"{name}.pdf", f"data/{name}.json"]
    return [output_directory / file_name for file_name in file_names]


def write_claims(out: Path, page: Path) -> None:
    findings = {name: Finding.load(file) for name in QUESTIONS if (file := out / "data" / f"{name}.json").exists()}
    counts = Counter(claim.verdict for finding in findings.values() for claim in finding.claims)
    kinds = {kind: counts[kind] for kind in ("supported", "contradicted", "inconclusive")}
    parts = [_INTRODUCTION.format(total=counts.total(), **kinds)]
    for name, finding in findings.items():
        link = Path(os.path.relpath(out / f"{name}.png", page.parent)).as_posix()
        table = verdicts([finding]).drop(columns="source")
        lines = [table.columns.str.capitalize(), ["---"] * table.shape[1], *table.to_numpy()]
        parts.append(f"## {finding.title}\n\n{finding.source}; [figure]({link}). Scale: {finding.scale}.\n")
        parts.append("".join(f"| {' | '.join(line)} |\n" for line in lines))
        parts += [note for note in map("{}\n".format, finding.notes) if note not in parts]
    OutputDirectory(page.parent).write_text(page, "\n".join(parts))
