"""Does PARC pick the right backbone for an unseen domain?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fsslab.classification.parc import parc
from fsslab.errors import InputError
from fsslab.progress import track
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import Finding
from fsslab.studies.flatfsl.study import ClassificationStudy
from fsslab.studies.measurement import Measurement, Scores, measurements


def selection(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does PARC pick the best backbone?", "Tables 5 and 6", [5, 6])
    if study.shots == 1:
        raise InputError("PARC compares images of one class, so it needs at least two shots. Choose more.")
    selector, own = study.settings["selector"], each_backbone(study)
    chosen = study.score(selector, "none", "sam", on=study.unseen)
    rows = draft.add("accuracy", own | {"chosen by PARC": chosen})
    compatibility = _parc_scores(study)
    draft.add("PARC", compatibility)
    printed = draft.printed_table("accuracy").corrwith(draft.printed_table("PARC"), method="spearman").mean()
    agreement = Row("rank correlation over backbones", "PARC with accuracy", rank_agreement(compatibility, own))
    draft.claim("PARC ranks backbones as their accuracy does.", agreement, published=printed)
    typical = Row("accuracy", "mean backbone", Measurement(sum(s.values for s in own.values()) / len(own)))
    draft.claim("Its choice beats a backbone taken at random.", rows["chosen by PARC"], typical)
    general = rows[study.sources[0].name]
    draft.claim(
        "Its choice is within a point of the most general one, or better.",
        rows["chosen by PARC"],
        general,
        (-1, np.inf),
    )
    draft.notes.append(
        f"The backbones were each trained with SAM on one domain. Accuracy is that of {selector.upper()}."
    )
    return draft.finish(study.scale(adapted=selector != "ncc"))


def unseen_or_refuse(study: ClassificationStudy) -> list[Any]:
    if not study.unseen:
        raise InputError("This question is about unseen domains, and none is chosen. Add one.")
    return study.unseen


def each_backbone(study: ClassificationStudy) -> dict[str, Scores]:
    """Accuracy on the unseen domains, by the backbone's training domain."""
    on, selector = unseen_or_refuse(study), study.settings["selector"]
    return {
        data.name: study.scores(lambda seed: study.method(selector, study.members("sam", seed)[data.name]), on=on)  # noqa: B023
        for data in study.sources
    }


def rank_agreement(first: Mapping[str, Measurement], second: Mapping[str, Measurement]) -> Measurement:
    """Spearman's correlation over the backbones, in each domain and replicate. Where all tie, it is 0."""
    a, b = (pd.DataFrame({name: m.values.stack() for name, m in side.items()}).rank(axis=1) for side in (first, second))
    a, b = (ranks.sub(ranks.mean(axis=1), axis=0) for ranks in (a, b))
    correlation = (a * b).sum(axis=1) / ((a**2).sum(axis=1) * (b**2).sum(axis=1)) ** 0.5
    return Measurement(correlation.fillna(0).unstack())


def _parc_scores(study: ClassificationStudy) -> dict[str, Measurement]:
    banks = [study.method("ncc", study.bank("none", "sam", seed)).bank for seed in range(study.seeds)]
    records = []
    jobs = [(r, data) for r in range(study.replicates) for data in study.unseen]
    for replicate, data in track(jobs, "Measuring PARC", show=study.progress):
        for episode in study.episodes(data, replicate):
            images, labels = [data.image(item) for item in episode.support], [item.label for item in episode.support]
            scores = {
                name: parc(member.embed(images), labels) for name, member in banks[replicate % study.seeds].items()
            }
            records.append({"replicate": replicate, "domain": data.name} | scores)
    return measurements(records)
