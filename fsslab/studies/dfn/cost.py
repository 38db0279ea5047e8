"""What the DFN and SAM-SVN cost."""

from functools import partial

import numpy as np
import pandas as pd
import torch

from fsslab.analysis import count_parameters, flops_of
from fsslab.backbones.pretrained import create_network
from fsslab.progress import track
from fsslab.storage.feature_cache import without_disk
from fsslab.studies.dfn.study import DFN, HSNET, SAM, SAM_EVERYWHERE, SVN, VARIANTS, SegmentationStudy
from fsslab.studies.draft import Draft, Row
from fsslab.studies.finding import NEGATIVE, Finding
from fsslab.studies.measurement import Exact
from fsslab.training.segmentation import SegmentationJob, SegmentationRecipe


def cost(study: SegmentationStudy) -> Finding:
    draft = Draft(study, "What do the DFN and SAM-SVN cost?", "Tables 12 and 13", [12, 13])
    model, source = study.settings["counted"], study.source.narrow("train")
    frozen = count_parameters(create_network(model["backbone"], pretrained=False))
    sizes, passes, steps = {}, {}, {}
    for variant in track([HSNET, DFN, SAM_EVERYWHERE, SAM, SVN], "Counting", show=study.progress):
        # On a CPU, because the folded layout of a GPU also multiplies by zeros.
        recipe = SegmentationRecipe(batch_size=1, device="cpu", precision="float32", **model, **VARIANTS[variant])
        job = SegmentationJob(source, None, recipe)
        steps[variant] = flops_of(partial(job.new_optimiser().step, job.losses(0))) / 2e9
        if variant in (HSNET, DFN):
            sizes[variant] = (frozen + count_parameters(job.model)) / 1e6
            passes[variant] = flops_of(partial(_one_episode, job)) / 2e9

    def add(measure: str, values: dict[str, float]) -> dict[str, Row]:
        return draft.add(measure, {v: Exact(pd.DataFrame({"mean": [value]})) for v, value in values.items()})

    for measure, values, text, holds in (
        ("parameters (M)", sizes, "The adapters add about a fifth to the parameters.", (15, 25)),
        ("GFLOPs", passes, "They add under 5% to an episode's arithmetic.", (-np.inf, 5)),
    ):
        rows = add(measure, values)
        before, after = (draft.printed(rows[variant]) or np.nan for variant in (HSNET, DFN))
        rise = Exact(pd.DataFrame({"mean": [100 * (values[DFN] / values[HSNET] - 1)]}))
        draft.claim(text, Row(measure, "rise in percent", rise), holds=holds, published=100 * (after / before - 1))
    rows = add("training GFLOPs", steps)
    draft.claim("A SAM-SVN step costs less than a SAM step.", rows[SVN], rows[SAM], NEGATIVE)
    draft.notes.append(
        "Ours count multiply-adds in products and convolutions. An episode is both images' backbone passes and the "
        "head, under a full mask. A training step is one episode's forward and backward passes on stored features, "
        "which every SAM variant runs twice. SAM-SVN's includes the products around its eigendecomposition, but not "
        "that itself. The paper does not say what it counts."
    )
    return draft.finish(f"{model['backbone']} at {model['image_size']} px")


@torch.no_grad()
@without_disk()
def _one_episode(job: SegmentationJob) -> None:
    network = job.model
    query, support = (np.full((*job.size, 3), grey, np.uint8) for grey in (64, 192))
    shots = network.create_shots([support], [np.ones(job.size, bool)])
    network(network.create_pairs(network.extract_features([query]), shots), job.size)
