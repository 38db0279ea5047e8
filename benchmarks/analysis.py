"""The analyses of a ResNet-18 at 84 px, against ckatorch, PyHessian, or plain loops."""

from functools import partial
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from torch import nn

from fsslab import analysis
from fsslab.backbones.embedder import Embedder
from fsslab.classification.parc import parc
from fsslab.runtime import Runtime, seeded


def model_and_batches(bench, batches, size):
    bench.require(bench.side != "bfloat16")
    data = bench.load("classification/vgg_flower")
    backbone = Embedder.create("resnet18.a1_in1k", 84, Runtime.choose(**bench.runtime))
    drawn = data.episodes(size // 8, batches, seed=1, ways=8)
    images = [backbone.batch([data.image(item) for item in one.support]).contiguous() for one in drawn]
    labels = torch.arange(8, device=bench.device).repeat_interleave(size // 8)
    with seeded(0):
        model = nn.Sequential(backbone.network, nn.Linear(512, 8)).to(bench.device).eval()
    count = size if bench.accelerated else 16
    bench.warm_up(lambda: _loss(model, (images[0][:count], labels[:count])).backward())
    model.zero_grad()
    return model, [(x, labels) for x in images]


def _loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def layer_pairs(bench, batches):
    """All 20 convolutions, in batches of 64. The peer is given each batch's activations, computed once."""
    model, given = model_and_batches(bench, bench.fewer(batches), 64)
    images, layers = [x for x, _ in given], [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d)]
    if not bench.plain:
        return bench.seconds(analysis.layer_cka, model, images, layers)
    from ckatorch.core import cka_base

    def peer():
        for found in analysis.activations(model, images, layers):
            rows = [x.flatten(1) for x in found.values()]
            [cka_base(x, y, unbiased=True) for i, x in enumerate(rows) for y in rows[:i]]

    return bench.seconds(peer)


def top_eigenvalue(bench, batches):
    """On batches of 16. Our tolerance is one that matches the peer's default; both values go to the log."""
    model, given = model_and_batches(bench, batches, 16)

    def ours():
        return analysis.top_eigenvalues(model, _loss, given, tolerance=0.04)

    def peer():
        source = {"data": given[0]} if batches == 1 else {"dataloader": given}
        return hessian(model, F.cross_entropy, cuda=bench.device != "cpu", **source).eigenvalues()[0]

    if bench.plain:
        from pyhessian import hessian
    with seeded(0):
        return bench.seconds(lambda: print(bench.side, (peer if bench.plain else ours)()))


def trace(bench, probes=20):
    model, given = model_and_batches(bench, 1, 16)
    if not bench.plain:
        return bench.seconds(analysis.hessian_trace, model, _loss, given, probes=bench.fewer(probes))
    from pyhessian import hessian

    peer = partial(hessian, model, F.cross_entropy, given[0], cuda=bench.device != "cpu")
    return bench.seconds(lambda: peer().trace(maxIter=bench.fewer(probes), tol=-np.inf))


@torch.no_grad()
def _plain_losses(model, batch, offsets):
    weights, losses = list(model.parameters()), []
    centre = [weight.clone() for weight in weights]
    for direction, step in offsets:
        for weight, start, part in zip(weights, centre, direction, strict=True):
            weight.copy_(start + step * part)
        losses.append(_loss(model, batch).item())
    return losses


def landscape(bench, points=21):
    """Along one direction, on 64 images."""
    model, given = model_and_batches(bench, 1, 64)
    if not bench.plain:
        return bench.seconds(analysis.loss_landscape, model, _loss, given, points=points)

    def like_filters(weight):
        rows, noise = weight.detach().view(len(weight), -1), torch.randn_like(weight).view(len(weight), -1)
        return (F.normalize(noise) * rows.norm(dim=1, keepdim=True) * (weight.ndim > 1)).view_as(weight)

    def plain():
        direction = [like_filters(weight) for weight in model.parameters()]
        return _plain_losses(model, given[0], ((direction, step) for step in np.linspace(-1, 1, points)))

    return bench.seconds(plain)


def fluctuation(bench, draws=10):
    model, given = model_and_batches(bench, 1, 64)
    if not bench.plain:
        return bench.seconds(analysis.loss_fluctuation, model, _loss, given, draws=draws)
    noises = ([torch.randn_like(weight) for weight in model.parameters()] for _ in range(draws))
    return bench.seconds(_plain_losses, model, given[0], ((noise, step) for noise in noises for step in (0.01, -0.01)))


def style(bench):
    """Three batches of 64, at four strengths."""
    model, (*given, (styles, _)) = model_and_batches(bench, 4, 64)
    if not bench.plain:
        return bench.seconds(analysis.style_robustness, model, _loss, given, styles)

    @torch.no_grad()
    def loss(images, labels, strength):
        if strength:
            own, other = torch.fft.fft2(images), torch.fft.fft2(styles)
            images = torch.fft.ifft2(torch.polar(own.abs().lerp(other.abs(), strength), own.angle())).real
        return _loss(model, (images, labels)).item()

    return bench.seconds(lambda: [loss(*batch, strength) for batch in given for strength in np.linspace(0, 1, 5)])


def measure(bench, name, rows):
    """Of two synthetic sets of 512 features: the median of five calls. The baselines are in float64 too."""
    bench.require(bench.side != "bfloat16")
    x, y = torch.from_numpy(np.random.default_rng(0).normal(size=(2, rows, 512)))
    work = _MEASURES[name][bench.plain]
    bench.require(work)
    return median(bench.seconds(work, x, y) for _ in range(5))


def _ckatorch(x, y):
    from ckatorch.core import cka_base

    return cka_base(x, y)


def _plain_similarity(source, target):
    first, second = (half.T for half in source.chunk(2))
    others = target.T, target.T[torch.randperm(target.shape[1])]
    return _ckatorch(first, second), [_ckatorch(half, other) for half in (first, second) for other in others]


def _plain_mmd(x, y, permutations=1000):
    distances, n = pdist(torch.cat([x, y]), "sqeuclidean"), len(x)
    kernel, sides = squareform(np.exp(-distances / (2 * np.median(distances)))), np.eye(2).repeat(n, 0)
    for _ in range(permutations + 1):
        sums = sides.T @ kernel @ sides
        yield sums.trace() / (n * (n - 1)) - 2 * sums[0, 1] / n**2
        sides = np.random.default_rng().permutation(sides)


def _plain_parc(x, _):
    pairs = np.triu_indices(len(x), 1)
    return spearmanr(*(1 - np.corrcoef(rows)[pairs] for rows in (x, np.eye(10)[np.arange(len(x)) % 10])))


_MEASURES = {
    "cka": (analysis.cka, _ckatorch),
    "domain-similarity": (analysis.domain_similarity, _plain_similarity),
    "mmd": (analysis.mmd, lambda x, y: list(_plain_mmd(x, y))),
    "parc": (lambda x, _: parc(x, np.arange(len(x)) % 10), _plain_parc),
    "proxy-distance": (analysis.proxy_distance, None),
}
JOBS = {
    "cka-layer-pairs": partial(layer_pairs, batches=5),
    "hessian-one-batch": partial(top_eigenvalue, batches=1),
    "hessian-two-batches": partial(top_eigenvalue, batches=2),
    "hessian-trace": trace,
    "loss-landscape": landscape,
    "loss-fluctuation": fluctuation,
    "style-robustness": style,
    **{f"{name}-{rows}": partial(measure, name=name, rows=rows) for name in _MEASURES for rows in (100, 1000)},
}
