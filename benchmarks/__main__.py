"""Times fsslab beside its baselines. Each measurement has a cold cache, and on a CPU its own process."""

import argparse
import fnmatch
import gc
import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import timm
import torch

from benchmarks import analysis, auto, classification, interfaces, segmentation, training
from benchmarks.bench import Bench, UnavailableError
from fsslab.runtime import Runtime

JOBS = segmentation.JOBS | classification.JOBS | auto.JOBS | training.JOBS | analysis.JOBS | interfaces.JOBS
SIDES = "baseline", "baseline-bfloat16", "auto", "float32", "bfloat16"


def use_random_weights():
    create = timm.create_model
    timm.create_model = lambda name, **options: create(name, **options | {"pretrained": False})


def measure(job, bench):
    """Seconds and peak gigabytes, or None if the job has no such side or its peer is not installed."""
    if "cuda" in bench.device:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    if not bench.data:
        use_random_weights()
    with tempfile.TemporaryDirectory() as cache, redirect_stdout(sys.stderr):
        os.environ["FSSLAB_CACHE"] = cache
        try:
            seconds = JOBS[job](bench)
        except (UnavailableError, ModuleNotFoundError):
            return None
    resident = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, torch.cuda.max_memory_allocated() / 1e9 if "cuda" in bench.device else resident / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Jobs: {', '.join(JOBS)}")
    parser.add_argument("jobs", nargs="*", default=["*"], help="names, or patterns such as 'dfn*'")
    parser.add_argument("--data", type=Path, help="holds segmentation/ and classification/; without it, no download")
    parser.add_argument("--episodes", type=Path, help="a table of fixed segmentation episodes")
    parser.add_argument("--device", help="by default fsslab's choice")
    parser.add_argument("--quick", action="store_true", help="a fifth of the adaptation steps and of the repeats")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="the columns; by default all that suit the device")
    given = parser.parse_args()
    if not (jobs := [job for pattern in given.jobs for job in fnmatch.filter(JOBS, pattern)]):
        parser.error(f"no job matches {' '.join(given.jobs)}")
    runtime = Runtime.choose(given.device)
    is_cpu = runtime.device.type == "cpu"
    cpu_sides = list(dict.fromkeys(["baseline", "float32", runtime.record["precision"]]))
    sides = given.sides or (cpu_sides if is_cpu else ["baseline", "baseline-bfloat16", "auto"])
    print(f"{runtime.device}, {torch.get_num_threads()} threads, torch {torch.__version__}", end="; ")
    print("real data" if given.data else "synthetic data and random weights", end="\n\n")
    print("| Job |", " | ".join(sides), "|\n" + "|---" * (1 + len(sides)) + "|")
    multiprocessing.set_forkserver_preload(["benchmarks.__main__"])
    scratch = tempfile.TemporaryDirectory()
    settings = str(runtime.device), given.data, given.episodes, given.quick, Path(scratch.name)
    for job in jobs:
        benches = (Bench(side, *settings) for side in sides)
        context = multiprocessing.get_context("forkserver")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1 if is_cpu else None) as pool:
            results = [pool.submit(measure, job, bench).result() for bench in benches]
        baseline, cells = results[0], []
        for result in results:
            ratio = f" ({baseline[0] / result[0]:.1f}×)" if baseline and result and result is not baseline else ""
            cells.append(f"{result[0]:.3g} s{ratio}, {result[1]:.1f} GB" if result else "")
        print(f"| `{job}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    from benchmarks.__main__ import main as importable_main  # another process cannot import `__main__`

    importable_main()
