"""``fsslab evaluate``."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import fsslab
from fsslab.cli import options as o

if TYPE_CHECKING:
    from fsslab.studies.benchmark import Grid

_SUMMARY_NAME = "summary.csv"


def evaluate(
    sources: o.Sources,
    method: Annotated[
        list[str] | None, Option(help="NAME or NAME:OPTION=VALUE,... Repeat it to compare with the first.")
    ] = None,
    shots: Annotated[int | None, Option(help="By default 1 for segmentation, and varying for classification.")] = None,
    count: Annotated[int | None, Option(min=1, help="Episodes for each data set; by default the benchmark's.")] = None,
    ways: Annotated[int | None, Option(help="Classification: classes in an episode.")] = None,
    protocol: Annotated[str | None, Option(help="Classification: varying, five-shot, one-shot or fixed.")] = None,
    episodes: Annotated[
        Path | None, Option(help="Saved episodes, or a CSV table of them, in place of new ones.")
    ] = None,
    skip: Annotated[int, Option(min=0, help="Leave out this many of the first episodes.")] = 0,
    split: Annotated[str | None, Option(help="By default the benchmark's split, else the held-out split.")] = None,
    seed: o.Seed = None,
    out: Annotated[Path | None, Option(help="A folder to write the results and their summary to.")] = None,
    checkpoint: o.Checkpoint = None,
    backbone: o.Backbone = None,
    image_size: o.ImageSize = None,
    steps: o.Steps = None,
    device: o.Device = None,
    precision: o.Precision = None,
    data_options: o.DataOptions = None,
    force: o.Force = False,
    settings: o.Settings = None,
) -> None:
    """Score methods on the same episodes. Finished episodes are stored, so a stopped run resumes."""
    from fsslab import classification, studies
    from fsslab.data import load_episodes
    from fsslab.storage.outputs import OutputDirectory

    if out:
        OutputDirectory(out).require_replaceable([out / _SUMMARY_NAME])
    specs = [spec.partition(":") for spec in method or ["auto"]]
    named = [name in classification.METHODS for name, _, _ in specs if name != "auto"]
    task = ("classification" if any(named) else "segmentation") if named else None
    datasets = studies.load_domains(sources, task, split=split, **o.gather(data_options))
    passed_over: list[str] = []
    if episodes:
        drawn = [load_episodes(episodes, data, shots=shots)[:count] for data in datasets]
    else:
        sampler = o.gather(shots=shots, count=count, ways=ways, protocol=protocol, seed=seed)
        drawn, passed_over = studies.draw_episodes(datasets, **sampler)
    shared = o.gather(
        settings,
        checkpoint=checkpoint,
        backbone=backbone,
        image_size=image_size,
        steps=steps,
        device=device,
        precision=precision,
    )
    segmenting = datasets[0].task == "segmentation"
    create = fsslab.segmenter if segmenting else fsslab.classifier
    methods = {
        "".join(spec): create(spec[0], **shared | o.gather(spec[2].split(",") if spec[2] else None)) for spec in specs
    }
    baseline = next(iter(methods))
    methods |= studies.trivial_segmenters() if segmenting else {}
    present(
        studies.run_benchmark(methods, [e[skip:] for e in drawn], store=True, force=force), baseline, passed_over, out
    )


def present(grid: "Grid", baseline: str, passed_over: list[str], out: Path | None) -> None:
    from fsslab import ranks, studies
    from fsslab.data.tables import csv_text
    from fsslab.storage.outputs import OutputDirectory
    from fsslab.viz.tables import comparison

    summary = studies.summarise(grid, baseline)
    first = next(iter(grid[baseline].values()))
    measure = "Class-wise mIoU and FB-IoU" if first.task == "segmentation" else "Accuracy"
    print(f"{measure} in percent, ± 95% intervals. Episodes: {first.record['episodes']}")
    for label, results in grid.items():
        record = next(iter(results.values())).record["method"]
        plain = {
            k: v for k, v in record.items() if isinstance(v, str | int | float) and k not in ("name", "domain", "seen")
        }
        if plain:
            print(f"{label}: {', '.join(f'{name}={value}' for name, value in plain.items())}")
    print(f"\n{comparison(summary, baseline).to_string()}\n")
    if seen := studies.seen_domains(grid):
        print(f"Seen in training: {', '.join(seen)}")
    for line in [f"Not scored: {reason}" for reason in passed_over] + studies.notes(grid):
        print(line)
    if out and ranks.rank() == 0:
        outputs = OutputDirectory(out)
        result_paths = _get_result_paths(out, [(label, domain) for label in grid for domain in grid[label]])
        outputs.require_replaceable([out / _SUMMARY_NAME, *result_paths.values()])
        outputs.write_text(out / _SUMMARY_NAME, csv_text(summary))
        for (label, domain), path in result_paths.items():
            with outputs.write(path) as temporary_path:
                grid[label][domain].save(temporary_path)


def _get_result_paths(output_directory: Path, keys: list[tuple[str, str]]) -> dict[tuple[str, str], Path]:
    """Return a distinct path for each (method label, domain) pair."""
    from fsslab.storage.outputs import create_file_name

    stem_counts: Counter[str] = Counter()
    paths = {}
    for label, domain in keys:
        stem = re.sub(r"[^\w.=-]+", "_", f"{label}-{domain}")
        stem_counts[stem.casefold()] += 1
        count = stem_counts[stem.casefold()]
        paths[label, domain] = output_directory / create_file_name(stem, f"~{count}.json" if count > 1 else ".json")
    return paths
