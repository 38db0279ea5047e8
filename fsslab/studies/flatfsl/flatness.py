"""Do flatter backbones generalise better?"""

from functools import partial

import numpy as np

from fsslab.backbones.bank import DEFAULT_BACKBONE
from fsslab.classification import classifier
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import NEGATIVE, Finding
from fsslab.studies.flatfsl import probes
from fsslab.studies.flatfsl.selection import each_backbone, rank_agreement, unseen_or_refuse
from fsslab.studies.flatfsl.study import ClassificationStudy
from fsslab.studies.measurement import Measurement
from fsslab.training.classification import DEFAULT_RHO

OBJECTIVES = {"ERM": "erm", "SAM": "sam", "b-SAM": "bsam"}


def flat_fusions(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does SAM help under every fusion?", "Figure 1", ["F1"])
    fusions = {"no fusion": "none", "distillation": "distill", "fine-tuning": "finetune"}
    scores = {
        f"{name}, {objective}": study.score("tsa", fusion, OBJECTIVES[objective])
        for name, fusion in fusions.items()
        for objective in ("ERM", "SAM")
    }
    stock = study.scores(lambda _: classifier("ncc", backbone=DEFAULT_BACKBONE), trained=False)
    rows = draft.add("accuracy", scores | {"stock ResNet-18, centroids": stock})
    for name in fusions:
        draft.claim(f"With {name}, SAM beats ERM.", rows[f"{name}, SAM"], rows[f"{name}, ERM"])
    draft.notes.append(
        "The published values are the rows of Tables 1, 2 and 4 that the figure plots. For scale, the last row is "
        f"{DEFAULT_BACKBONE}, pretrained on all of ImageNet and not adapted."
    )
    return draft.finish(study.scale())


def objectives(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does flatness help generalisation?", "Table 1", [1])
    for method in ("SUR", "TSA"):
        scores = {name: study.score(method.lower(), "none", objective) for name, objective in OBJECTIVES.items()}
        rows = draft.add(f"accuracy with {method}", scores)
        for name in ("SAM", "b-SAM"):
            for kind in ("seen", "unseen") if method == "TSA" else ("seen",):
                text = f"With {method}, {name} beats ERM on {kind} domains."
                draft.claim(text, rows[name], rows["ERM"], group=f"mean {kind}")
    return draft.finish(study.scale())


def curvature(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does SAM find flatter minima?", "Table 3", [3])
    options = {"images": study.settings["images"], "probes": study.settings["probes"]}
    on = [data.narrow("train") for data in study.sources]
    found = {
        n: study.measure(probes.curvature, partial(study.members, OBJECTIVES[n]), on, **options) for n in ("ERM", "SAM")
    }
    for key, measure in (("trace", "Hessian trace"), ("top", "top eigenvalue")):
        draft.add(measure, {name: own[key] for name, own in found.items()})
        ratios = Measurement(np.log2((found["SAM"][key].values / found["ERM"][key].values).abs()))
        sam, erm = draft.printed_table(measure).loc[["SAM", "ERM"]].to_numpy()
        row = Row(measure, "log₂(SAM / ERM)", ratios)
        draft.claim(f"SAM lowers the {measure}.", row, holds=NEGATIVE, published=np.log2(sam / erm).mean())
    draft.notes.append("These are the training domains. In the paper itself, SAM is the sharper on ImageNet and Birds.")
    return draft.finish(study.scale(scored=False))


def transformers(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does SAM help a pretrained ViT?", "Table 7", [7])
    vit = study.settings["vit"]

    def method(objective: str, seed: int) -> object:
        return classifier("ncc", checkpoint=study.bank("finetune", objective, seed, vit=True))

    scores = {name: study.scores(partial(method, OBJECTIVES[name])) for name in ("ERM", "SAM")}
    if vit.get("pretrained", True):
        untouched = classifier("ncc", backbone=vit["base"], image_size=vit.get("image_size"))
        scores["not fine-tuned"] = study.scores(lambda _: untouched, trained=False)
    rows = draft.add("accuracy", scores)
    for kind in ("seen", "unseen"):
        draft.claim(f"SAM beats ERM on {kind} domains.", rows["SAM"], rows["ERM"], group=f"mean {kind}")
    draft.notes.append("Where ERM falls below the backbone that is not fine-tuned, SAM's gain is only damage avoided.")
    return draft.finish(study.scale(vit=True))


def bound(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "How large are the terms of the bound?", "Theorem 3.2")
    images, unseen = study.settings["images"], unseen_or_refuse(study)
    sources = [data.narrow("train") for data in study.sources]
    erm, sam = (
        study.measure(
            probes.training_error, partial(study.members, name), sources, images=images, rho=DEFAULT_RHO["sam"]
        )
        for name in ("erm", "sam")
    )
    errors = draft.add(
        "training error (%)", {"ERM": erm["plain"], "SAM": sam["plain"], "SAM, worst case": sam["worst"]}
    )
    gaps = {
        source.name: study.measure(
            probes.divergence,
            lambda seed: study.members("sam", seed)[source.name],  # noqa: B023
            unseen,
            source=source,
            images=images,
        )
        for source in sources
    }
    draft.add("divergence from each source", {name: gap["proxy"] for name, gap in gaps.items()})
    agreement = rank_agreement({name: gap["mmd"] for name, gap in gaps.items()}, each_backbone(study))
    draft.claim("The first term is small: within 5 points.", errors["SAM, worst case"], errors["ERM"], (-np.inf, 5))
    row = Row("rank correlation over backbones", "MMD with accuracy", agreement)
    draft.claim("A backbone from a more distant source does worse.", row, holds=NEGATIVE)
    draft.notes.append(
        "Divergence is the proxy A-distance, from 0 to 2; since it saturates, backbones are ranked by MMD. The other "
        "two terms need VC dimensions and cannot be measured. A divergence near 2 already makes the bound vacuous."
    )
    return draft.finish(study.scale(scored=False))
