"""Do adapters sharpen the loss, and does SAM-SVN flatten it again?"""

import math
from functools import partial
from typing import Any

import pandas as pd

from fsslab.studies.dfn import probes
from fsslab.studies.dfn.restyled import Restyled
from fsslab.studies.dfn.study import DFN, HSNET, SAM, SVN, SegmentationStudy
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import NEGATIVE, Finding
from fsslab.studies.measurement import Measurement, Spread

STRENGTHS = 0.25, 0.5, 1.0


def sharpness(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Do deep residual adapters sharpen the loss?", "Tables 5, 10 and 11", [5, 10, 11])

    def rise(variant: str, only: list[str] | None = None) -> Measurement:
        return _on_source(study, probes.fluctuation, variant, draws=study.settings["draws"], only=only)["rise"]

    variants = HSNET, DFN, "shallow", "before decoder", "LoRA", "serial", SVN
    study.prepare_checkpoints(variants)
    rows = draft.add("loss fluctuation", {variant: rise(variant) for variant in variants})
    own = draft.add("loss fluctuation, adapters alone", {v: rise(v, ["adapters"]) for v in (DFN, SAM, SVN)})
    draft.claim("The DFN is sharper than HSNet.", rows[DFN], rows[HSNET])
    draft.claim("So is a residual LoRA.", rows["LoRA"], rows[HSNET])
    for variant, kind in (("shallow", "a shallow"), ("before decoder", "a decoder's"), ("serial", "a serial")):
        draft.claim(f"The DFN is sharper than {kind} adapter.", rows[DFN], rows[variant])
    draft.claim("SAM-SVN flattens the loss around the adapters.", own[SVN], own[DFN], NEGATIVE)
    draft.same_units = False
    draft.notes.append(
        "Ours is the mean rise of the training loss under Gaussian noise of deviation 0.01. The paper gives neither "
        "its noise nor its definition, so compare the signs of differences and not the levels."
    )
    return draft.finish(study.trained_scale(scored=False))


def stability(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does SAM-SVN steady scores across seeds?", "Tables 5 and 8", [5, 8])
    seeds = range(study.replicates)

    def spread(variant: str) -> Spread:
        runs = (
            study.scores(lambda _: study.method(variant, seed), trained=False, size=study.size)  # noqa: B023
            for seed in seeds
        )
        return Spread(pd.DataFrame([{domain: run.cell([domain]).value for domain in study.domains} for run in runs]))

    measure = "best − worst mIoU" + ("" if study.shots == 1 else f", {study.shots} shots")
    rows = draft.add(measure, {variant: spread(variant) for variant in (HSNET, DFN, SAM, SVN)})
    draft.claim("An adapter widens the gap between seeds.", rows[DFN], rows[HSNET])
    draft.claim("SAM-SVN narrows it.", rows[SVN], rows[DFN], NEGATIVE)
    draft.claim("SAM-SVN narrows it more than SAM does.", rows[SVN], rows[SAM], NEGATIVE)
    draft.notes.append(
        f"The range is over {len(seeds)} seeds on the same episodes; the paper's is over five. "
        "A claim's interval is over the domains."
    )
    return draft.finish(study.trained_scale(seeds=len(seeds)))


def style_shift(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Does SAM-SVN lose less to a shift of style?", "Figure 10")
    source = study.validation

    def score(variant: str, styles: Any = None, strength: float = 0) -> pd.Series:
        def method(seed: int) -> Any:
            plain = study.method(variant, seed, steps=0)
            return Restyled(plain, styles, strength) if styles else plain

        return study.scores(method, on=[source], size=study.size).values[source.name]

    def drop(variant: str, strength: float) -> Measurement:
        return Measurement(pd.DataFrame({d.name: plain[variant] - score(variant, d, strength) for d in study.targets}))

    plain = {variant: score(variant) for variant in (DFN, SVN)}
    measure = f"{study.miou} lost"
    curves = [draft.add(measure, {variant: drop(variant, x) for variant in plain}, x=x) for x in STRENGTHS]
    svn, dfn = (
        Row(
            f"{measure}, mean over strengths",
            v,
            Measurement(sum(c[v].measurement.values for c in curves) / len(curves)),
        )
        for v in (SVN, DFN)
    )
    draft.claim("With SAM-SVN, target styles cost less accuracy.", svn, dfn, NEGATIVE)
    draft.notes.append(
        f"The episodes are {source.name}'s validation ones, with their Fourier amplitudes moved towards those of each "
        "target's images. The paper does not name its style transfer."
    )
    return draft.finish(study.trained_scale(tuned=False), ["strength of the style"])


def surfaces(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "Is the loss around SAM-SVN's adapters flatter?", "section 4.4")
    planes = {v: _on_source(study, probes.surface, v, points=study.settings["points"]) for v in (DFN, SVN)}
    dfn, svn = (Row("mean rise over the plane", variant, plane.pop("rise")) for variant, plane in planes.items())
    places = {point: tuple(map(float, point.split())) for point in planes[DFN]}
    centre = min(places, key=lambda point: math.hypot(*places[point]))
    for point, (x, y) in places.items():
        rises = {variant: Measurement(plane[point].values - plane[centre].values) for variant, plane in planes.items()}
        draft.add("rise of the training loss", rises, x=x, y=y)
    draft.claim("SAM-SVN's surface is flatter.", svn, dfn, NEGATIVE)
    draft.notes.append("Each surface is the mean of the replicates' own planes of filter-normalised directions.")
    return draft.finish(study.trained_scale(scored=False), ["first direction", "second direction"])


def _on_source(study: SegmentationStudy, probe: Any, variant: str, **options: Any) -> dict[str, Measurement]:
    options |= {"images": study.settings["images"], "loss": study.settings["recipe"].get("loss", "plain")}
    return study.measure(probe, partial(study.checkpoint, variant), [study.source.narrow("train")], **options)
