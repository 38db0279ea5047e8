"""Do adapters take up what is particular to the source domain, and leave the encoder the rest?"""

from collections.abc import Sequence
from functools import partial

from fsslab.studies.dfn import probes
from fsslab.studies.dfn.study import DFN, HSNET, SVN, SegmentationStudy
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import NEGATIVE, Finding
from fsslab.studies.measurement import Measurement

_PAIRING = (
    "The paper does not say how it pairs two domains' samples. Ours pairs channels, so compare the signs of "
    "differences and not the levels. The floor is what shuffled channels score, and the ceiling source against source."
)


def decoupling(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does an adapter decouple domain information?", "Table 1", [1])
    backbone, encoder = _similarities(draft, study, [HSNET, DFN])
    draft.claim("Adapted features are less alike across domains.", backbone[DFN], backbone[HSNET], NEGATIVE)
    draft.claim("With an adapter, the encoder's output is more alike across domains.", encoder[DFN], encoder[HSNET])
    return draft.finish(study.trained_scale(scored=False))


def adapter_position(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Do only deep adapters decouple?", "Table 2", [2])
    backbone, encoder = _similarities(draft, study, [HSNET, "shallow", DFN, "before decoder"])
    draft.claim("A shallow adapter makes features less alike, too.", backbone["shallow"], backbone[HSNET], NEGATIVE)
    for variant, place in (("shallow", "a shallow one"), ("before decoder", "one before the decoder")):
        draft.claim(f"A deep adapter leaves the encoder more general than {place}.", encoder[DFN], encoder[variant])
    return draft.finish(study.trained_scale(scored=False))


def adapter_structure(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Is it the residual connection that decouples?", "Table 4", [4])
    backbone, encoder = _similarities(draft, study, [HSNET, DFN, "LoRA", "serial"])
    draft.claim("A residual LoRA makes features less alike.", backbone["LoRA"], backbone[HSNET], NEGATIVE)
    draft.claim("A residual LoRA makes the encoder more general.", encoder["LoRA"], encoder[HSNET])
    draft.claim("A serial adapter makes the encoder less general.", encoder["serial"], encoder[HSNET], NEGATIVE)
    return draft.finish(study.trained_scale(scored=False))


def feature_depth(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Are deeper and adapted features more complex?", "Table 3", [3])
    found = study.measure(
        probes.stem_similarity, partial(study.checkpoint, DFN), [study.validation], images=study.settings["images"]
    )
    rows = draft.add("CKA with the stem", found)
    draft.claim(
        "Deeper features are less like the stem's.", rows["stage 4, backbone"], rows["stage 2, backbone"], NEGATIVE
    )
    for stage in (2, 3, 4):
        adapted, plain = rows[f"stage {stage}, adapter"], rows[f"stage {stage}, backbone"]
        draft.claim(f"The adapter of stage {stage} moves them further away.", adapted, plain, NEGATIVE)
    return draft.finish(study.trained_scale(scored=False))


def domain_distance(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Do the DFN and SAM-SVN bring domains closer?", "Figures 8 and 15")
    gaps = _gaps(study, [HSNET, DFN, SVN])
    distance = draft.add("encoder MMD²", {variant: gap["mmd"] for variant, gap in gaps.items()})
    relative = draft.add("relative encoder CKA", {variant: gap["encoder relative"] for variant, gap in gaps.items()})
    draft.claim("The DFN lowers the distance to the source.", distance[DFN], distance[HSNET], NEGATIVE)
    draft.claim("SAM-SVN lowers it further.", distance[SVN], distance[DFN], NEGATIVE)
    draft.claim("The DFN raises the similarity to the source.", relative[DFN], relative[HSNET])
    draft.claim("SAM-SVN raises it further.", relative[SVN], relative[DFN])
    draft.notes.append("Relative CKA is over the ceiling, so 1 is as alike as the source is to itself.")
    return draft.finish(study.trained_scale(scored=False))


def cancellation(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does the adapter cancel domain-specific directions?", "section 6")
    options = {"source": study.validation, "images": study.settings["images"]}
    gains = study.measure(probes.direction_gains, partial(study.checkpoint, DFN), study.targets, **options)
    rows = draft.add("gain of I + W", {f"{kind} directions": gain for kind, gain in gains.items()})
    specific, shared = rows.values()
    draft.claim("It shrinks domain-specific directions more than shared ones.", specific, shared, NEGATIVE)
    draft.claim("It removes most of a domain-specific direction.", specific, holds=(float("-inf"), 0.5))
    draft.notes.append(
        "The derivation assumes W ≈ −P, a projection onto what is domain-specific: a gain of 0 there and 1 elsewhere. "
        "We take the direction between the two domains' mean features as specific, and the eight principal "
        "directions within the domains as shared."
    )
    return draft.finish(study.trained_scale(scored=False))


def _gaps(study: SegmentationStudy, variants: Sequence[str]) -> dict[str, dict[str, Measurement]]:
    options = {"source": study.validation, "images": study.settings["images"]}
    study.prepare_checkpoints(variants)
    return {
        v: study.measure(probes.domain_gap, partial(study.checkpoint, v), study.targets, **options) for v in variants
    }


def _similarities(draft: Draft, study: SegmentationStudy, variants: Sequence[str]) -> list[dict[str, Row]]:
    gaps = _gaps(study, variants)
    draft.notes.append(_PAIRING)
    draft.same_units = False
    return [
        draft.add(
            f"{part} CKA",
            {variant: gap[f"{part} value"] for variant, gap in gaps.items()}
            | {f"{bound} ({HSNET})": gaps[HSNET][f"{part} {bound}"] for bound in ("floor", "ceiling")},
        )
        for part in ("backbone", "encoder")
    ]
