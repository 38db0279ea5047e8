"""What each part of the DFN adds."""

from fsslab.segmentation.dfn import PAPER_RATES
from fsslab.studies.dfn.study import DFN, HSNET, SAM, SAM_EVERYWHERE, SVN, VARIANTS, SegmentationStudy
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import Finding

RATES = 1e-3, 5e-3, 5e-2, 5e-1


def source_check(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Has every trained variant learned something?", "variants, on the source domain")
    on = [study.validation]
    study.prepare_checkpoints(VARIANTS)
    rows = draft.add(
        study.miou, {variant: study.score(variant, on, steps=0) for variant in VARIANTS} | study.trivial(on)
    )
    weakest = min((rows[variant] for variant in VARIANTS), key=lambda row: row.measurement.cell([on[0].name]).value)
    draft.claim("Even the weakest beats copying the support's mask.", weakest, rows["copy-mask"])
    draft.notes.append("This is our own check, on validation episodes, that the other comparisons mean something.")
    return draft.finish(study.trained_scale(tuned=False))


def components(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Do the DFN, SAM and SAM-SVN each add accuracy?", "Tables 7 and 14", [14, 7])
    variants = HSNET, DFN, SAM_EVERYWHERE, SAM, SVN
    study.prepare_checkpoints(variants)
    scores = {variant: study.score(variant) for variant in variants}
    rows = draft.add(study.miou, scores | study.trivial())
    draft.claim("The DFN beats HSNet.", rows[DFN], rows[HSNET])
    draft.claim("SAM on the adapters improves the DFN.", rows[SAM], rows[DFN])
    draft.claim("SAM-SVN improves the DFN.", rows[SVN], rows[DFN])
    draft.claim("SAM-SVN beats SAM on the adapters.", rows[SVN], rows[SAM])
    draft.claim("SAM-SVN beats SAM on everything.", rows[SVN], rows[SAM_EVERYWHERE])
    if rho := study.recipe(SAM_EVERYWHERE, 0).get("rho"):
        draft.notes.append(f"SAM on everything has ρ = {rho}: at the paper's 0.5, a small head predicts no foreground.")
    return draft.finish(study.trained_scale())


def adapter_use(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Are source-trained adapters the best start?", "Table 9", [9])
    fresh = "kaiming", "xavier", "gaussian"
    scores = {use: study.score(SVN, adapters=use) for use in ("removed", *fresh, "source")}
    rows = draft.add(study.miou, {HSNET: study.score(HSNET)} | scores | study.trivial())
    draft.claim("Training with adapters helps even once they are removed.", rows["removed"], rows[HSNET])
    draft.claim("Keeping and fine-tuning them is better still.", rows["source"], rows["removed"])
    for use in fresh:
        draft.claim(f"The source's weights beat a new {use.title()} start.", rows["source"], rows[use])
    return draft.finish(study.trained_scale())


def radius(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does SAM-SVN's radius matter?", "appendix E")
    rows = {}
    variants = {0.0: DFN, 0.1: "ρ = 0.1", 0.5: SVN, 2.0: "ρ = 2"}
    study.prepare_checkpoints(variants.values())
    for rho, variant in variants.items():
        scores = study.score(variant)
        draft.add(study.miou, {SVN: scores}, x=rho)
        rows[rho] = Row(study.miou, f"ρ = {rho:g}", scores)
    for rho in (0.1, 2.0):
        draft.claim(f"The paper's ρ = 0.5 beats {rho:g}.", rows[0.5], rows[rho])
    draft.notes.append("ρ = 0 is the DFN without SAM.")
    return draft.finish(study.trained_scale(), ["ρ"])


def rate(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does each target want its own fine-tuning rate?", "Figure 14")
    rows = {}
    for lr in (0, *RATES):
        scores = study.score(SVN, lr=lr) if lr else study.score(SVN, steps=0)
        draft.add(study.miou, {SVN: scores}, x=lr)
        rows[lr] = Row(study.miou, f"rate {lr:g}", scores)
    draft.claim("Fine-tuning at FSS-1000's rate beats none.", rows[RATES[0]], rows[0])
    for domain, lr in PAPER_RATES.items():
        if lr != RATES[0]:
            draft.claim(f"On {domain}, the paper's {lr:g} is better than that.", rows[lr], rows[RATES[0]], group=domain)
    draft.notes.append("The paper chose its rates on the targets' test episodes. Rate 0 is no fine-tuning.")
    return draft.finish(study.trained_scale(), ["fine-tuning rate"])
