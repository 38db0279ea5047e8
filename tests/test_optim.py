import copy
import io
import math
import os
import socket
import subprocess
import sys
from contextlib import nullcontext

import pytest
import pytorch_optimizer
import torch
import torch.nn.functional as F
from torch import nn

from fsslab.optim import SAM, Ball, BayesianSAM, SingularValues
from fsslab.optim.descent import descend
from fsslab.optim.graphed import GraphedSAM
from fsslab.runtime import seeded
from tests.plain.training import BSAM

with seeded(0):
    X, Y = torch.randn(32, 6), torch.randint(3, (32,))


def network(norm=False, momentum=0.1):
    with seeded(1):
        middle = nn.BatchNorm1d(8, momentum=momentum) if norm else nn.Identity()
        return nn.Sequential(nn.Linear(6, 8), middle, nn.Tanh(), nn.Linear(8, 3))


def losses(model, parts=1):
    pieces = zip(X.chunk(parts), Y.chunk(parts), strict=True)
    return [lambda x=x, y=y: F.cross_entropy(model(x), y) / parts for x, y in pieces]


def sam(model, **options):
    return SAM(model, torch.optim.Adam(model.parameters(), 0.01), Ball(model.parameters(), 0.1), **options)


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("adaptive", "rho"), [(False, 0.05), (True, 2.0)])
def test_agrees_with_pytorch_optimizer(adaptive, rho):
    ours, theirs, settings = network(), network(), {"lr": 0.1, "momentum": 0.9, "weight_decay": 7e-4}
    mine = SAM(ours, torch.optim.SGD(ours.parameters(), **settings), Ball(ours.parameters(), rho, adaptive=adaptive))
    peer = pytorch_optimizer.SAM(theirs.parameters(), torch.optim.SGD, rho=rho, adaptive=adaptive, **settings)
    for _ in range(5):
        mine.step(losses(ours))
        for half in (peer.first_step, peer.second_step):
            losses(theirs)[0]().backward()
            half(zero_grad=True)
    assert_same(ours, theirs, 1e-6)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batchnorm_advances_once(momentum):
    model, once = network(True, momentum), network(True, momentum)
    sam(model).step(losses(model))
    once(X)
    torch.testing.assert_close(dict(model.named_buffers()), dict(once.named_buffers()), atol=0, rtol=0)


def test_accumulation_equals_one_batch():
    whole, parts = network(), network()
    assert sam(whole).step(losses(whole)) == pytest.approx(sam(parts).step(losses(parts, 4)))
    assert_same(whole, parts, 1e-6)


@pytest.mark.parametrize("bad_pass", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
def test_an_overflow_skips_the_step(bad_pass, scaled):
    model, scaler = network(True), torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled)
    optimiser, factors = sam(model, scaler=scaler), iter([math.inf, 1] if bad_pass == 1 else [1, math.inf])
    assert math.isnan(optimiser.step(lambda: losses(model)[0]() * next(factors)))
    assert_same(model, network(True))
    assert not optimiser.bases[0].state and scaler.get_scale() == (512 if scaled else 1)
    clean = network(True)
    assert optimiser.step(losses(model)) == sam(clean).step(losses(clean))
    assert_same(model[3], clean[3], 1e-6)


@pytest.mark.parametrize("bad_step", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda model: SAM(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)),
        lambda model: SAM(model, torch.optim.Adam(model.parameters(), fused=True), Ball(model.parameters(), 0.1)),
        lambda model: BayesianSAM(model, lr=0.1, samples=1e30, rho=1e-3),
    ],
)
def test_a_step_that_the_device_skips_leaves_no_trace(make, bad_step):
    models = network(True), network(True)
    for model, factors in zip(models, ([1, 1], [1] * bad_step + [math.inf] + [1] * (2 - bad_step)), strict=True):
        optimiser = make(model)
        for factor in factors:
            assert optimiser.step(lambda: losses(model)[0]() * factor).isnan() == (factor != 1)  # noqa: B023
    assert_same(*models, 1e-6)


def test_an_interrupt_leaves_the_weights_unperturbed():
    model, calls = network(), iter([1])
    with pytest.raises(StopIteration):
        sam(model).step(lambda: losses(model)[0]() * next(calls))
    assert_same(model, network())


def test_only_the_chosen_parameters_are_perturbed_and_all_are_trained():
    model, seen = network(), []
    optimiser = SAM(model, torch.optim.SGD(model.parameters(), 0.1), Ball(model[3].parameters(), 0.5))
    optimiser.step(lambda: (seen.append(copy.deepcopy(model)), losses(model)[0]())[1])
    assert_same(seen[0][0], seen[1][0])
    moved = [b - a for a, b in zip(seen[0][3].parameters(), seen[1][3].parameters(), strict=True)]
    assert nn.utils.get_total_norm(moved).item() == pytest.approx(0.5)
    assert not torch.equal(model[0].weight, seen[0][0].weight)


@pytest.mark.parametrize("make", [sam, lambda model: BayesianSAM(model, lr=0.1, samples=100)])
def test_resuming_is_exact(make):
    straight, stopped, resumed, file = network(True), network(True), network(True), io.BytesIO()
    for model, steps in ((straight, 10), (stopped, 5)):
        optimiser = make(model)
        for _ in range(steps):
            optimiser.step(losses(model, 2))
    torch.save([stopped.state_dict(), optimiser.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    (optimiser := make(resumed)).load_state_dict(state)
    for _ in range(5):
        optimiser.step(losses(resumed, 2))
    assert_same(straight, resumed)


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(network())
    optimiser = SAM(model, torch.optim.SGD(model.parameters(), 0.1), Ball(model.parameters(), 0.5))
    optimiser.step(losses(model, 4)[2 * rank : 2 * rank + 2])
    factors = iter([math.inf if rank else 1, 1])
    assert math.isnan(optimiser.step(lambda: losses(model)[0]() * next(factors)))
    torch.save(model.module.state_dict(), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_perturb_on_their_own_shards(tmp_path, pytestconfig):
    code = "import sys; from tests.test_optim import one_rank; one_rank(int(sys.argv[1]), sys.argv[2])"
    options = {"cwd": pytestconfig.rootpath, "env": os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}}
    ranks = [subprocess.Popen([sys.executable, "-c", code, rank, tmp_path], **options) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    alone = [network(), network()]
    for rank, model in enumerate(alone):
        SAM(model, torch.optim.SGD(model.parameters(), 0.1), Ball(model.parameters(), 0.5)).step(losses(model, 2)[rank])
    expected = {name: (tensor + alone[1].state_dict()[name]) / 2 for name, tensor in alone[0].state_dict().items()}
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_bsam_lowers_the_loss():
    model = network()
    optimiser, before = BayesianSAM(model, lr=0.5, samples=1000, prior_precision=1), losses(model)[0]()
    for _ in range(100):
        optimiser.step(losses(model, 4))
    assert losses(model)[0]() < 0.7 * before


def test_bsam_matches_its_transcription():
    ours, plain = network(), network()
    quick, slow = BayesianSAM(ours, lr=0.5, samples=1000), BSAM(plain, lr=0.5, samples=1000)
    for _ in range(3):
        quick.step(losses(ours, 4))
        slow.step([lambda loss=loss: 4 * loss() for loss in losses(plain, 4)])
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_bsam_by_hand():
    """Part i has the loss ½aᵢ(w − cᵢ)², whose gradient is aᵢ(w − cᵢ)."""
    model, parts = nn.Linear(1, 1, bias=False).double(), [(2.0, 0.5), (0.7, -1.0)]
    nn.init.constant_(model.weight, 1.5)
    optimiser = BayesianSAM(model, lr=0.3, samples=50, rho=0.2, prior_precision=5, betas=(0.9, 0.8), seed=3)
    noise, w, m, s, delta = torch.Generator().manual_seed(3), 1.5, 0.0, 1.0, 5 / 50
    for _ in range(3):
        optimiser.step([lambda a=a, c=c: a * (model.weight.sum() - c) ** 2 / 2 / len(parts) for a, c in parts])
        slope = size = 0
        for a, c in parts:
            g = a * (w + torch.randn(1, 1, generator=noise, dtype=torch.double).item() / math.sqrt(50 * s) - c)
            slope += a * (w + 0.2 * g / s - c) / 2
            size += math.sqrt(s) * abs(g) / 2
        m = 0.9 * m + 0.1 * (slope + delta * w)
        w -= 0.3 * m / s
        s = 0.8 * s + 0.2 * (size + 0.1 + delta)
        assert (model.weight.item(), optimiser.precisions[0].item()) == pytest.approx((w, s), rel=1e-12)


@pytest.mark.parametrize("is_outer_enabled", [True, False])
@pytest.mark.parametrize(
    "create_optimiser",
    [
        sam,
        lambda model: SAM(model, torch.optim.SGD(model.parameters(), 0.1), SingularValues([model[0].weight], 0.5)),
        lambda model: GraphedSAM(model, torch.optim.SGD(model.parameters(), 0.1), Ball(model.parameters(), 0.5)),
        lambda model: BayesianSAM(model, lr=0.1, samples=100),
    ],
)
def test_steps_inside_autocast_equal_steps_with_autocast_inside_the_loss(create_optimiser, is_outer_enabled):
    def train_model(model, outer_context, inner_context):
        optimiser = create_optimiser(model)
        with outer_context:
            for _ in range(3):
                optimiser.step(inner_context(losses(model)[0]))
            return inner_context(losses(model)[0])()

    actual = network()
    expected = network()
    autocast = torch.autocast("cpu", torch.bfloat16)
    outer_context = torch.autocast("cpu", torch.bfloat16, enabled=is_outer_enabled)
    actual_loss = train_model(actual, outer_context, (lambda loss: loss) if is_outer_enabled else autocast)
    assert actual_loss == train_model(expected, nullcontext(), autocast)
    assert_same(actual, expected)


@pytest.mark.parametrize("perturbed_slice", [slice(0), slice(1), slice(3, 4), slice(4)])
def test_parameters_outside_the_model_are_trained_like_those_inside(perturbed_slice):
    actual = network()
    expected = network()
    for model, registered in ((actual, actual[:3]), (expected, expected)):
        perturbed = list(model[perturbed_slice].parameters())
        optimiser = SAM(
            registered, torch.optim.SGD(model.parameters(), 0.1), Ball(perturbed, 0.5) if perturbed else None
        )
        for _ in range(3):
            optimiser.step(losses(model))
    assert_same(actual, expected)


def test_overflow_outside_the_model_skips_the_step():
    model = network()
    offset = nn.Parameter(torch.zeros(()))
    optimiser = SAM(model, torch.optim.SGD([*model.parameters(), offset], 0.1))
    assert optimiser.step(lambda: losses(model)[0]() + offset.sqrt()).isnan()
    assert offset == 0


def test_inner_loop_inside_autocast_sees_updated_weights():
    model = network()
    with torch.autocast("cpu", torch.bfloat16):
        history = descend(torch.optim.SGD(model.parameters(), 0.5), lambda: [losses(model)[0]()], 3)
    assert history[2] < history[1] < history[0]
