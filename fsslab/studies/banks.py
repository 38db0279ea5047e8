"""FlatFSL's main question: do flatter backbones adapt better?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsslab.classification import classifier
from fsslab.data import Episodes
from fsslab.studies.benchmark import Grid, run_benchmark
from fsslab.studies.domains import training_domains
from fsslab.training import build_bank

TASKS: dict[str, dict[str, Any]] = {
    "smoke": {"count": 2, "shots": 2, "queries": 2},
    "laptop": {"count": 50, "shots": 5},
    "paper": {"count": 600, "protocol": "varying"},
}
"""Each preset's episodes: 5-way for the small ones, and varying-way varying-shot for the paper's."""


def compare_banks(
    datasets: Sequence[Any],
    episodes: Sequence[Episodes],
    objectives: Sequence[str] = ("erm", "sam"),
    *,
    method: str = "tsa",
    out: Path | None = None,
    **options: Any,
) -> Grid:
    """Build a bank with each objective over the data sets that have training classes, and score it.

    Args:
        out: A folder to keep the banks in, each under its objective's name.
        options: Those of ``build_bank``.
    """
    seen = training_domains(datasets)
    runtime = {name: options[name] for name in ("device", "precision") if name in options}
    banks = {name: build_bank(seen, out and out / name, objective=name, **options) for name in objectives}
    methods = {name: classifier(method, checkpoint=bank, **runtime) for name, bank in banks.items()}
    return run_benchmark(
        methods, episodes, store=True, force=options.get("force", False), progress=options.get("progress", True)
    )
