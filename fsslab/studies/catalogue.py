"""Every question by name, and its stored answer."""

from collections.abc import Callable
from typing import Any

from fsslab.errors import InputError, call_with_options, require_choice
from fsslab.storage.package_syntax import PACKAGE_DIRECTORY
from fsslab.storage.run_store import open_run, recompute_runs, report_status
from fsslab.studies.dfn import ablations, benchmark, cost, decoupling, features, landscapes, transformer
from fsslab.studies.dfn.study import SegmentationStudy
from fsslab.studies.finding import Finding
from fsslab.studies.flatfsl import flatness, fusion, selection
from fsslab.studies.flatfsl.study import ClassificationStudy
from fsslab.studies.study import Study

_FINDING_NAME = "finding.json"
_PACKAGE_DATA_PATTERNS = "studies/*/*.csv", "segmentation/weights/*"

_BY_STUDY: dict[type[Study], list[Callable[[Any], Finding]]] = {
    SegmentationStudy: [
        benchmark.benchmark,
        benchmark.speed,
        benchmark.conventions,
        decoupling.decoupling,
        decoupling.adapter_position,
        decoupling.feature_depth,
        decoupling.adapter_structure,
        decoupling.domain_distance,
        decoupling.cancellation,
        features.focus,
        landscapes.sharpness,
        landscapes.surfaces,
        landscapes.style_shift,
        landscapes.stability,
        ablations.source_check,
        ablations.components,
        transformer.transformer,
        ablations.adapter_use,
        ablations.radius,
        ablations.rate,
        cost.cost,
    ],
    ClassificationStudy: [
        flatness.flat_fusions,
        flatness.objectives,
        flatness.curvature,
        flatness.transformers,
        flatness.bound,
        fusion.fusions,
        fusion.new_baseline,
        selection.selection,
    ],
}
QUESTIONS = {question.__name__: (kind, question) for kind, own in _BY_STUDY.items() for question in own}


def run(name: str, study: Study | None = None, *, force: bool = False, **options: Any) -> Finding:
    """Answer one of ``QUESTIONS``, or return its stored answer.

    Args:
        name: The question.
        study: The study to ask it on. By default one is created from ``options``.
        force: Compute the answer again, with the training runs, scores and measurements that it needs.
        options: The arguments of the question's ``Study``.
    """
    require_choice("question", name, QUESTIONS)
    kind, question = QUESTIONS[name]
    if study is None:
        study = call_with_options(kind, options)
    elif options or not isinstance(study, kind):
        raise InputError(f"{name!r} takes either a {kind.__name__} or the options of one.")
    package_files = [path for pattern in _PACKAGE_DATA_PATTERNS for path in sorted(PACKAGE_DIRECTORY.glob(pattern))]
    description = f"{name}, {study!r}"
    with recompute_runs(force):
        stored_run = open_run("finding", description, [question, study, package_files])
        if path := stored_run.find_file(_FINDING_NAME):
            report_status(f"Reused the stored finding of {description}.", show=study.progress)
            return Finding.load(path)
        finding = question(study.copy_without_models() if force else study)
        stored_run.save_file(_FINDING_NAME, finding.save)
    return finding
