import os
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fsslab
from fsslab.storage import load_tensors

HEAD = {
    "backbone": "resnet18.a1_in1k",
    "image_size": 64,
    "steps": 2,
    "batch_size": 3,
    "validate_every": 0,
    "sam": "none",
}
BACKBONE = {"backbone": "resnet10-32", "steps": 2, "batch_size": 5, "validate_every": 0}


def work(folder):
    """What one process and two ranks both do."""
    fsslab.join_ranks()
    objects, shapes = map(fsslab.load_dataset, ("synthetic-objects", "synthetic-shapes"))
    fsslab.train(objects, f"{folder}/head.safetensors", device="cpu", precision="float32", **HEAD)
    for objective in ("sam", "bsam"):
        fsslab.train(shapes, f"{folder}/{objective}.safetensors", objective=objective, device="cpu", **BACKBONE)
    scores = fsslab.evaluate(fsslab.segmenter("copy-mask"), objects.episodes(1, 5), size=64).table
    finding = fsslab.studies.run("bound", preset="smoke", progress=False).table
    pd.to_pickle([scores, finding], f"{folder}/{os.environ.get('RANK')}.pickle")


@pytest.fixture(scope="module")
def folders(tmp_path_factory, pytestconfig):
    one, two = (tmp_path_factory.mktemp(name) for name in ("one", "two"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    python = [sys.executable, "-c", "import sys; from tests.test_ranks import work; work(sys.argv[1])"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, "--no-python"]
    cpu = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    for command, folder in ((python, one), (torchrun + python, two)):
        environment = os.environ | cpu | {"FSSLAB_CACHE": str(folder / "cache")}
        subprocess.run([*command, folder], cwd=pytestconfig.rootpath, env=environment, check=True, timeout=900)
    return one, two


def test_two_ranks_give_the_tables_of_one_process(folders):
    one, two = folders
    for rank in "01":
        for ours, expected in zip(*map(pd.read_pickle, (two / f"{rank}.pickle", one / "None.pickle")), strict=True):
            pd.testing.assert_frame_equal(ours, expected)


def test_two_ranks_take_the_steps_of_one_process(folders):
    one, two = (load_tensors(folder / "head.safetensors", "segmenter")[1]["training"] for folder in folders)
    assert two["ranks"] == 2 and two["losses"] == pytest.approx(one["losses"], abs=2e-4)


def test_sam_is_shared_and_bsam_is_not(folders):
    assert load_tensors(folders[1] / "sam.safetensors", "backbone")[1]["training"]["ranks"] == 2
    torch.testing.assert_close(*(load_file(folder / "bsam.safetensors") for folder in folders), atol=0, rtol=0)
