"""Training steps from files, against the plain transcriptions and pytorch-optimizer."""

import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.classification import FLOWERS
from fsslab.backbones.bank import DEFAULT_BACKBONE, load_bank
from fsslab.storage.feature_cache import without_disk
from fsslab.training.classification import DEFAULT_RHO, BackboneJob, BackboneRecipe
from fsslab.training.distillation import DistillationJob, Weighting
from fsslab.training.fptrans import TransformerJob, TransformerRecipe
from fsslab.training.segmentation import PATNetJob, SegmentationJob, SegmentationRecipe
from fsslab.training.urt import URTJob, URTRecipe
from tests.plain import heads, training
from tests.plain.hsnet import PlainNetwork, pixels
from tests.plain.patnet import PlainPATNet

VOC = "segmentation/VOC2012"


def mean_step(bench, job, plain, steps, warm_up=2):
    """``plain`` makes the baseline's step from the job. The first steps, in which memory grows, are not timed.

    An accelerator takes ten times as many.
    """
    job.model.train()
    optimiser = job.new_optimiser()
    step = plain(bench, job) if bench.plain else lambda t: optimiser.step(job.losses(t))
    steps, warm_up = (10 * steps, 3) if bench.accelerated else (steps, warm_up)
    bench.warm_up(list, map(step, range(warm_up)))
    return bench.seconds(list, map(step, range(warm_up, warm_up + bench.fewer(steps)))) / bench.fewer(steps)


def head_step(bench, kind=SegmentationJob, **options):
    """On VOC. No feature is kept from an earlier step.

    An accelerator repeats one batch whose images are already on the device, on both sides, so no side waits for files.
    """
    job = kind(bench.load(VOC), None, SegmentationRecipe(cache_gb=1e-9, **options, **bench.runtime))
    if bench.accelerated:
        episodes = job.episodes_of(0)
        job.episodes_of = lambda step: episodes
    with without_disk():
        return mean_step(bench, job, _plain_head, 1, warm_up=1)


def _plain_head(bench, job):
    plain = (PlainPATNet if isinstance(job, PATNetJob) else PlainNetwork)(job.model).to(bench.device)
    bench.require(bench.side == "baseline" or not isinstance(job, PATNetJob))
    plain.loss = bench.autocast()(plain.loss)
    adam = torch.optim.Adam(plain.parameters())

    @lru_cache(maxsize=1)
    def load_batch(episodes):
        batch = []
        for items in zip(*episodes, strict=True):
            images, masks = zip(*(job.data.load(item, job.size) for item in items), strict=True)
            batch += [torch.cat([pixels(image, bench.device) for image in images]), torch.tensor(np.stack(masks) == 1)]
        return [tensor.to(bench.device) for tensor in batch]

    def step(t):
        batch = load_batch(tuple(job.episodes_of(t)))
        if job.perturbation:
            return plain.sam_svn_step(adam, batch, job.recipe.rho)
        return _descend(adam, plain.loss(*batch))

    return step


def fptrans_step(bench):
    """Two episodes on ViT-S at 400 px. The network is the plain one, so the baseline differs only in its kernels."""
    settings = {"backbone": "vit_small_patch16_224.dino", "image_size": 400, "batch_size": 2, "adapter": "none"}
    job = TransformerJob(bench.load(VOC), None, TransformerRecipe(**settings, **bench.runtime))
    sgd = torch.optim.SGD(job.model.parameters(), 1e-3, momentum=0.9, weight_decay=5e-5)
    return mean_step(bench, job, lambda *_: lambda t: _descend(sgd, job.losses(t)[0]()), 2, warm_up=1)


def backbone_step(bench, steps=10, *, distil=False, warm_up=2, **options):
    """The field's ResNet-18 on 32 augmented flowers, none of which was read before."""
    recipe = BackboneRecipe(backbone="resnet18-84", validate_every=0, **options, **bench.runtime)
    job = BackboneJob([(bench.load(FLOWERS), None)], recipe)
    if distil:
        teacher = replace(job.start, head=job.heads[0].state_dict())
        job = DistillationJob([(job.domains[0], None)], recipe, [teacher], [Weighting()])
    return mean_step(bench, job, _plain_backbone, steps, warm_up)


def _plain_backbone(bench, job):
    changes = [
        transforms.Resize((84, 84)),
        transforms.ColorJitter(0.125, 0.2, 0.2, 0.03),
        transforms.RandomCrop(84, 8, padding_mode="reflect"),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.5),
    ]
    images, recipe = datasets.ImageFolder(bench.folder(FLOWERS), transforms.Compose(changes)), job.recipe
    workers = {"num_workers": 8, "pin_memory": True, "multiprocessing_context": "fork"} if bench.accelerated else {}
    batches = cycle(DataLoader(images, 32, shuffle=True, **workers))
    network, head = copy.deepcopy(job.start.network).requires_grad_(), nn.Linear(512, len(images.classes))
    model = nn.Sequential(training.lora(network, recipe.lora_rank) if recipe.lora_rank else network, head)
    teacher, adaptor = copy.deepcopy(model).to(bench.device).eval(), nn.Linear(512, 512, bias=False).to(bench.device)
    weights = [weight for weight in model.to(bench.device).train().parameters() if weight.requires_grad]

    def loss(x, y):
        with bench.autocast():
            features = network(x).float()
        if not isinstance(job, DistillationJob):
            return F.cross_entropy(head(features), y)
        with torch.no_grad():
            with bench.autocast():
                taught = teacher[0](x).float()
            wanted = teacher[1](taught)
        return F.cross_entropy(head(features), y) + training.distillation(
            head(features), adaptor(features), wanted, taught
        )

    sgd = {"lr": 0.01, "momentum": 0.9, "weight_decay": 7e-4}
    if recipe.objective == "bsam":
        bsam = training.BSAM(model, 0.01, len(images))
        update = lambda x, y: bsam.step([partial(loss, x[i::8], y[i::8]) for i in range(8)])  # noqa: E731
    elif recipe.objective == "erm":
        optimiser = torch.optim.SGD([*weights, adaptor.weight], **sgd)
        update = lambda x, y: _descend(optimiser, loss(x, y))  # noqa: E731
    else:
        from pytorch_optimizer import SAM

        sam = SAM(weights, torch.optim.SGD, DEFAULT_RHO[recipe.objective], recipe.objective == "asam", **sgd)

        def update(x, y):
            for half in (sam.first_step, sam.second_step):
                loss(x, y).backward()
                half(zero_grad=True)

    return lambda _: update(*(part.to(bench.device) for part in next(batches)))


def urt_step(bench):
    """Over three backbones, from a cold start, so nearly all of it is embedding. The baseline keeps no embedding."""
    recipe = URTRecipe(**bench.runtime)
    job = URTJob(load_bank([DEFAULT_BACKBONE] * 3, None, None, recipe.runtime), [bench.load(FLOWERS)], recipe)
    return mean_step(bench, job, _plain_urt, 5, warm_up=0)


def _plain_urt(bench, job):
    adam = torch.optim.Adam(job.model.parameters(), 0.01, weight_decay=1e-5)

    def step(t):
        data, seed = job.losses(t)[0].args
        (episode,) = data.episodes(count=1, seed=seed)
        items, shown = episode.support + episode.query, len(episode.support)
        x = heads.embed(job.bank, [data.image(item) for item in items])
        y = torch.tensor(np.unique([item.label for item in items], return_inverse=True)[1], device=bench.device)
        weights = heads.urt_weights(job.model, F.normalize(x[:shown], dim=2), y[:shown])
        overlap = (weights @ weights.T - torch.eye(2, device=bench.device)).square().sum()
        _descend(adam, F.cross_entropy(heads.urt(x[:shown], y[:shown], x[shown:], job.model), y[shown:]) + overlap / 10)

    return step


def _descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


JOBS = {
    "sam-svn-step": partial(head_step, batch_size=8),
    "hsnet-step": partial(head_step, batch_size=2, adapter="none"),
    "hsnet-step-20": partial(head_step, batch_size=20, adapter="none"),
    "dfn-step-20": partial(head_step, batch_size=20, sam="none"),
    "sam-svn-step-20": partial(head_step, batch_size=20),
    "patnet-step": partial(head_step, kind=PATNetJob, batch_size=2, adapter="none"),
    "fptrans-step": fptrans_step,
    "sam-backbone-step": backbone_step,
    **{f"{name}-backbone-step": partial(backbone_step, steps=5, objective=name) for name in ("erm", "asam")},
    "bsam-backbone-step": partial(backbone_step, steps=2, warm_up=1, objective="bsam"),
    "lora-step": partial(backbone_step, steps=5, lora_rank=10),
    "distillation-step": partial(backbone_step, steps=5, objective="erm", distil=True),
    "urt-step": urt_step,
}
