"""Runs the GPU tests, the speed table, source training and the X-ray scores, in slices of limited time.

Run the same command again until it exits with status 0. Every stage resumes, and skips what it has written.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import fsslab
from fsslab.runtime import BATCHED_GPU_VARIABLE
from fsslab.studies.dfn.study import DFN, HSNET, SVN, VARIANTS
from fsslab.training import train_variants

TIMEOUT_STATUS = 3
SPEED_JOBS = (
    "hsnet",
    "dfn",
    "hsnet-600-episodes",
    "dfn-100-episodes",
    "dfn-100-episodes-5-shot",
    "hsnet-step-20",
    "dfn-step-20",
    "sam-svn-step-20",
    "tsa-100-tasks",
    "tsa-field-100-tasks",
    "sam-backbone-step",
    "auto-segment-1000-images",
    "auto-classify-1000-images",
)
PAPER_TUNING = {"lr": "lung", "loss": "plain"}


def check_deadline(deadline):
    if time.monotonic() >= deadline:
        raise TimeoutError("The time limit has passed. Run the command again to resume.")


def run_logged(arguments, log_path, deadline):
    """Run a Python module unless ``log_path`` exists, and write its output there if it succeeds."""
    if log_path.exists():
        return
    check_deadline(deadline)
    result = subprocess.run([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True, check=False)
    print(result.stdout, flush=True)
    result.check_returncode()
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.write_text(result.stdout, encoding="utf-8")


def run_tests(options, deadline):
    arguments = ["pytest", "-q", "-m", "gpu", "tests/devices", "tests/segmentation/test_triton_ops.py"]
    run_logged(arguments, options.output_directory / "tests.txt", deadline)


def measure_speed(options, deadline):
    for job in SPEED_JOBS:
        precision = "float32" if job.startswith("tsa") else "auto"  # each method's default
        arguments = ["benchmarks", job, "--sides", "baseline", "baseline-bfloat16", precision]
        run_logged(arguments, options.output_directory / "speed" / f"{job}.md", deadline)


def get_checkpoint_path(options, variant):
    return options.output_directory / "checkpoints" / f"{variant}.safetensors"


def train_heads(options, deadline):
    """Train from scratch at the paper's settings, which are the defaults."""
    variants = {name: VARIANTS[name] for name in options.variants if not get_checkpoint_path(options, name).exists()}
    if not variants:
        return
    check_deadline(deadline)
    source = fsslab.load_dataset(options.data / "VOC2012")
    checkpoints = train_variants(source, variants, steps=options.steps, half=True, timeout=deadline - time.monotonic())
    for variant, checkpoint in checkpoints.items():
        get_checkpoint_path(options, variant).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint, get_checkpoint_path(options, variant))


def list_methods(options):
    """Yield each row's name, a function that creates its method, and whether the method fine-tunes."""
    for name in ("copy-mask", "all-foreground"):
        yield name, partial(fsslab.segmenter, name), False
    for variant in options.variants:
        create = partial(fsslab.segmenter, checkpoint=get_checkpoint_path(options, variant))
        if variant == HSNET:
            yield variant, partial(create, "hsnet"), False
            # The control that the paper lacks: adapters that source training never saw.
            variant = "HSNet + new adapters"
            create = partial(create, adapters="zero")
        else:
            yield f"{variant}, no fine-tuning", partial(create, "dfn", steps=0), False
        yield f"{variant}, paper's fine-tuning", partial(create, "dfn", **PAPER_TUNING), True
        yield f"{variant}, default fine-tuning", partial(create, "dfn"), True


def score_heads(options, deadline):
    xrays = fsslab.load_dataset(options.data / "LungSegmentation", split="shenzhen")
    for shot_count in options.shots:
        episodes = xrays.episodes(shot_count)
        for name, create_method, is_tuned in list_methods(options):
            path = options.output_directory / "scores" / f"{name}, {shot_count}-shot.json"
            if not path.exists():
                check_deadline(deadline)
                selected = episodes[: options.tuned_episodes] if is_tuned else episodes
                fsslab.evaluate(create_method(), selected, progress=False).save(path)
            results = fsslab.Results.load(path)
            print(f"{path.stem}: {results.estimate()} on {len(results.table)} episodes", flush=True)


STAGES = {"tests": run_tests, "speed": measure_speed, "training": train_heads, "scores": score_heads}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds VOC2012 and LungSegmentation, or their compact copies")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no new work after this time")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[HSNET, SVN, DFN])
    parser.add_argument("--steps", type=int, default=3000, help="training steps, of 20 episodes each")
    parser.add_argument("--shots", nargs="+", type=int, default=[1, 5])
    parser.add_argument("--tuned-episodes", type=int, default=600, help="episodes for the methods that fine-tune")
    options = parser.parse_args()
    os.environ.setdefault(BATCHED_GPU_VARIABLE, "1")
    deadline = time.monotonic() + options.seconds
    try:
        for stage in options.stages:
            STAGES[stage](options, deadline)
    except TimeoutError as error:
        print(error, file=sys.stderr)
        sys.exit(TIMEOUT_STATUS)


if __name__ == "__main__":
    main()
