"""Accelerators give the CPU's answers. Without one, a simulated device guards placement and waiting."""

import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
import pytest
import torch

import fsslab
from fsslab.runtime import BATCHED_GPU_VARIABLE, _has_kernels, aside
from tests.devices import jobs, simulated

OFF_THE_MAIN_STREAM = "perturbations.py:_singular_vectors"
REPLAYED = "hsnet", "dfn", "evaluate dfn", "patnet", "abcdfss", "segmenter auto", "panet", "pa", "sur", "tsa"
REPLAYED += "tsa, serial", "tsa, transformer", "train svn", "train patnet", "train asam", "train bsam", "bank lora"
REPLAYED += "tsa, batched", "tsa, batched serial", "train erm", "train sam, cached"
BATCHED_DIFFERENTLY = "hsnet", "dfn", "evaluate dfn", "patnet", "train svn", "train patnet", "train asam"
PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.fixture(scope="module")
def elsewhere(pytestconfig):
    """A device cannot be unregistered, so the simulated one has its own process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
        with ProcessPoolExecutor(1, get_context("spawn"), simulated.install) as pool:

            def run_job(*call, watch=simulated.watch, batched="1"):
                environment = {BATCHED_GPU_VARIABLE: batched}
                return pool.submit(simulated.call_with_environment, environment, watch, *call).result()

            yield run_job


def list_modes(names):
    """Pair each job with the batched paths, and also with the default ones where those run other code."""
    return [(name, "1") for name in names] + [(name, "0") for name in BATCHED_DIFFERENTLY]


def assert_agrees(name, found, reference, steps, strictness=1):
    """Training barely moves the weights, so there the error is held against the last step's change."""
    wanted, trains = reference(steps).astype(float), name.startswith(("train", "bank"))
    scale = 0.3 * (wanted - reference(steps - 1)) if trains else 0.02 * (wanted - wanted.mean())
    assert np.abs(found - wanted).sum() < strictness * np.abs(scale).sum()


@pytest.mark.parametrize(("name", "batched"), list_modes(jobs.JOBS))
def test_on_a_simulated_device_with_no_wait_inside_a_step(name, batched, elsewhere):
    (shorter, few), (longer, more) = (elsewhere(jobs.afresh, name, steps, batched=batched) for steps in (2, 3))
    assert_agrees(name, longer, lambda steps: jobs.JOBS[name]("cpu", 3) if steps == 3 else shorter, 3)
    assert set(Counter(more) - Counter(few)) <= {OFF_THE_MAIN_STREAM}


@pytest.mark.parametrize(("name", "batched"), list_modes(REPLAYED))
def test_simulated_graphs_change_nothing(name, batched, elsewhere):
    found, waits = elsewhere(jobs.afresh, name, 4, watch=simulated.watch_with_graphs, batched=batched)
    assert "replay" in waits
    assert_agrees(name, found, lambda steps: elsewhere(jobs.afresh, name, steps, batched=batched)[0], 4, 0.1)


def test_the_simulated_device_notices_mistakes(elsewhere):
    assert len(elsewhere(jobs.impatient, 3)[1]) == 3
    with pytest.raises(RuntimeError, match="both devices"):
        elsewhere(jobs.misplaced, 1)


def test_a_device_that_cannot_compute_is_not_chosen():
    assert _has_kernels("cpu") and not _has_kernels("meta")


def with_the_cpus_noise(randn=torch.randn):
    twins = cache(lambda generator: torch.Generator().manual_seed(generator.initial_seed()))

    def draw(*shape, generator=None, device=None, **options):
        return randn(*shape, generator=generator and twins(generator), **options).to(device)

    return draw


@pytest.mark.gpu
@pytest.mark.parametrize("device", PRESENT)
@pytest.mark.parametrize(("name", "batched"), list_modes(jobs.JOBS))
def test_on_a_gpu(name, batched, device, monkeypatch):
    monkeypatch.setenv(BATCHED_GPU_VARIABLE, batched)
    if not PRESENT[device]:
        pytest.skip(f"There is no {device}")
    if name in ("train bsam", "analysis"):
        monkeypatch.setattr(torch, "randn", with_the_cpus_noise())
    assert_agrees(name, jobs.afresh(name, 4, device), partial(jobs.JOBS[name], "cpu"), 4)


@pytest.mark.gpu
@pytest.mark.skipif(not PRESENT["cuda"], reason="There is no cuda")
@pytest.mark.parametrize(("name", "batched"), list_modes(REPLAYED))
def test_cuda_graphs_change_nothing(name, batched, monkeypatch):
    monkeypatch.setenv(BATCHED_GPU_VARIABLE, batched)
    found = jobs.afresh(name, 6, "cuda")
    monkeypatch.setenv("FSSLAB_CUDA_GRAPHS", "0")
    assert_agrees(name, found, partial(jobs.afresh, name, device="cuda"), 6)


@pytest.mark.gpu
@pytest.mark.skipif(not PRESENT["cuda"], reason="There is no cuda")
def test_work_aside_sees_what_was_queued_before_it():
    x = torch.ones(4096, 4096, device="cuda")
    y = x @ x
    assert aside(lambda: y.min(), x.device)() == 4096


@pytest.mark.gpu
@pytest.mark.skipif(not PRESENT["cuda"], reason="There is no cuda")
def test_batched_tsa_uses_tf32_and_restores_settings(monkeypatch):
    monkeypatch.setenv(BATCHED_GPU_VARIABLE, "1")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    episodes = jobs.data("blooms").episodes(shots=3, ways=3, queries=10, count=6)
    method = fsslab.classifier("tsa", device="cuda", steps=6, **jobs.RESNET)
    actual = fsslab.evaluate(method, episodes)
    assert method.record["tf32"] and method.get_episode_batch_size(9) > 1
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    exact = fsslab.classifier("tsa", device="cuda", precision="float32", steps=6, tasks_per_batch=1, **jobs.RESNET)
    assert "tf32" not in exact.record
    assert actual.score == pytest.approx(fsslab.evaluate(exact, episodes).score, abs=3)
