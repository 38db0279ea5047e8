"""The cross-domain benchmark, and how its scorer moves the numbers."""

from typing import Any

from fsslab.evaluation import evaluate
from fsslab.progress import track
from fsslab.runtime import Runtime
from fsslab.segmentation import segmenter
from fsslab.segmentation.checkpoint import PAPER_BACKBONE
from fsslab.storage.feature_cache import without_disk
from fsslab.studies.benchmark import trivial_segmenters
from fsslab.studies.dfn.study import DFN, HSNET, SVN, SegmentationStudy
from fsslab.studies.draft import Draft
from fsslab.studies.finding import NEGATIVE, Finding
from fsslab.studies.measurement import Scores, measurements
from fsslab.studies.study import counted

CONVENTIONS = {
    "miou": "class-wise mIoU",
    "episode_iou": "mean IoU of episodes",
    "pooled_iou": "pooled IoU",
    "fb_iou": "FB-IoU",
}


_FROZEN = {"prototypes": "panet", "ridge": "ridge", "auto": "auto"}


def contenders(study: SegmentationStudy) -> dict[str, Any]:
    """At the small presets, all read images of one size, and those that adapt take the same number of steps."""
    bundled = study.settings["bundled"]
    size = {"image_size": study.benchmark_size} if bundled else {}
    alike = size | {"steps": bundled["steps"], "backbone": PAPER_BACKBONE} if bundled else {}
    trained = {HSNET: study.reference(HSNET), "PATNet": study.patnet(), DFN: study.reference(SVN)}
    frozen = {label: segmenter(name, **size) for label, name in _FROZEN.items()}
    return trained | {"ABCDFSS": segmenter("abcdfss", **alike)} | frozen


def contender_scores(study: SegmentationStudy, method: Any) -> Scores:
    return study.scores(lambda _: method, trained=False, size=study.benchmark_size)


def benchmark(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does the DFN lead the benchmark?", "Table 6", [6])
    methods = contenders(study) | trivial_segmenters()
    rows = draft.add(study.miou, {name: contender_scores(study, method) for name, method in methods.items()})
    for other in (HSNET, "PATNet", "ABCDFSS"):
        draft.claim(f"The DFN beats {other}.", rows[DFN], rows[other])
    draft.claim("The DFN beats copying the support's mask.", rows[DFN], rows["copy-mask"])
    draft.notes.append(
        "ABCDFSS, prototypes (PANet's rule), ridge and auto are not trained on the source. The last two use DINOv2."
    )
    draft.notes += _handicap(study)
    if study.shots == 5:
        draft.notes.append(
            "Two published cells disagree with their rows' means: ABCDFSS on Deepglobe would be 49.0, and APM on "
            "ISIC 51.16."
        )
    return draft.finish(_scale(study))


def speed(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "What does accuracy cost in time?", "Table 6, against time")
    methods, data = contenders(study), study.targets[0]
    rows = draft.add(study.miou, {name: contender_scores(study, method) for name, method in methods.items()})
    episodes, timed = data.episodes(study.shots, study.replicates + 1), []
    for replicate in track(range(-1, study.replicates), "Timing", show=study.progress):  # the first warms up
        own = episodes[replicate + 1 : replicate + 2]
        with without_disk():
            runs = {n: evaluate(m, own, size=study.benchmark_size) for n, m in contenders(study).items()}
        timed.append({"replicate": replicate, "domain": data.name} | {n: r.record["seconds"] for n, r in runs.items()})
    seconds = draft.add("seconds an episode", measurements(timed[1:]))
    draft.claim("Our own claim: auto is more accurate than the DFN.", rows["auto"], rows[DFN])
    draft.claim("Our own claim: it also takes less time.", seconds["auto"], seconds[DFN], NEGATIVE)
    draft.notes.append(f"Times are of whole episodes with no feature cached, on the {Runtime.choose().device.type}.")
    draft.notes += _handicap(study)
    return draft.finish(_scale(study), ["seconds an episode", study.miou])


def conventions(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does the scorer explain IFA's setting?", "Table 16", [6, 16])
    methods = {DFN: study.reference(SVN)} | trivial_segmenters()
    scores = {name: contender_scores(study, method) for name, method in methods.items()}
    rows = {
        metric: draft.add(f"{study.shots}-shot {name}", {method: own.under(metric) for method, own in scores.items()})
        for metric, name in CONVENTIONS.items()
    }
    usual = rows["miou"][DFN]._replace(measure=study.miou)
    theirs = rows["fb_iou"][DFN]._replace(measure=f"{study.shots}-shot score, IFA's scorer")
    for domain in sorted({"deepglobe", "isic"}.intersection(study.domains)) or ["mean"]:
        where = "" if domain == "mean" else f" on {domain}"
        draft.claim(f"The same masks score higher{where} once background counts.", theirs, usual, group=domain)
    draft.notes.append(
        "The paper puts Table 16's higher scores down to sharing within a batch of 96. But IFA's network never mixes "
        "samples: its scorer counts background, and at that batch size it gives FB-IoU on Deepglobe and ISIC."
    )
    return draft.finish(_scale(study), also=[theirs.measure])


def _handicap(study: SegmentationStudy) -> list[str]:
    note = (
        "This scale costs the papers' methods accuracy. The bundled heads were trained at 400 px; the DFN and PATNet "
        "usually adapt for 50 steps, and ABCDFSS for 25, on ResNet-50's V2 weights. PATNet is the bundled HSNet head, "
        f"trained on with anchors for {counted(study.settings['patnet']['steps'], 'step')}."
    )
    return [note] if study.settings["bundled"] else []


def _scale(study: SegmentationStudy) -> str:
    if not (bundled := study.settings["bundled"]):
        return study.trained_scale(seeds=1)
    tuning = counted(bundled["steps"], "fine-tuning step")
    return f"the bundled heads at {bundled['image_size']} px; {counted(study.count, 'episode')} a domain, {tuning}"
