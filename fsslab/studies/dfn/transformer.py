"""Does the DFN carry over from HSNet to a transformer?"""

from functools import partial
from typing import Any

from fsslab.segmentation import segmenter
from fsslab.segmentation.dfn import PAPER_RATES
from fsslab.studies.dfn.study import DFN, HSNET, SAM, SVN, VARIANTS, PublishedRateMethod, SegmentationStudy
from fsslab.studies.draft import Draft
from fsslab.studies.finding import Finding
from fsslab.studies.study import counted
from fsslab.training import train

PLAIN = "FPTrans"
_VARIANTS = {PLAIN: VARIANTS[HSNET]} | {name: VARIANTS[name] for name in (DFN, SAM, SVN)}


def transformer(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does the DFN also help a transformer?", "Table 15", [15])
    vit, tuning = study.settings["vit"], study.settings["tuning"]
    size = vit["recipe"]["image_size"]
    scores = {variant: study.scores(partial(_method, study, variant), size=size) for variant in _VARIANTS}
    rows = draft.add(study.miou, scores | study.trivial(size=size))
    on = [study.validation]
    plain = {PLAIN: study.scores(partial(_method, study, PLAIN), on=on, size=size)}
    source = draft.add(f"{study.miou}, source", plain | study.trivial(on, size))
    draft.claim("Our own check: FPTrans beats copying the mask on the source.", source[PLAIN], source["copy-mask"])
    draft.claim("The DFN beats FPTrans.", rows[DFN], rows[PLAIN])
    draft.claim("SAM on the adapter improves the DFN.", rows[SAM], rows[DFN])
    draft.claim("SAM-SVN beats SAM on the adapter.", rows[SVN], rows[SAM])
    draft.notes.append("The paper does not say where the adapter sits in a transformer. Ours follows the encoder.")
    steps = counted(vit["branch"] + vit["start"], "training step")
    model = f"{vit['recipe']['backbone']} at {size} px, {steps}, {counted(study.seeds, 'seed')}"
    return draft.finish(f"{model}; {study.episode_summary}, {counted(tuning['steps'], 'fine-tuning step')}")


def _method(study: SegmentationStudy, variant: str, seed: int) -> Any:
    vit = study.settings["vit"]
    trained = partial(train, study.source, method="fptrans", seed=seed, progress=study.progress, **vit["recipe"])
    start = trained(steps=vit["start"], adapter="none") if vit["start"] else None
    checkpoint = trained(steps=vit["branch"], init=start, **_VARIANTS[variant])
    tuning = {name: value for name, value in study.settings["tuning"].items() if name in ("steps", "lr")}
    create_method = partial(segmenter, "fptrans", checkpoint=checkpoint, **tuning)
    return create_method() if "lr" in tuning else PublishedRateMethod(create_method, PAPER_RATES)
