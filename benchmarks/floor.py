"""What bounds a job: its convolutions and matrix products, counted and profiled."""

import argparse
import math
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.__main__ import JOBS, use_random_weights
from benchmarks.bench import Bench
from fsslab.products import inner_products

_ARITHMETIC = "convolution", "::mm", "addmm", "bmm", "linear_pointwise"
_ARITHMETIC += "gemm", "xmma", "cutlass", "nvjet", "convolve", "wgrad", "dgrad"
_FAMILIES = "elementwise_kernel", "reduce_kernel", "multi_tensor", "batch_norm", "Memcpy"
_UNCOUNTED = {
    torch.ops.mkldnn._convolution_pointwise: lambda x, w, *_, out_shape: 2 * math.prod([*out_shape, *w[1:]]),
    torch.ops.mkldnn._linear_pointwise: lambda x, *_, out_shape: 2 * math.prod(out_shape) * x[-1],
    torch.ops.aten.baddbmm_: lambda total, a, *_, out_shape: 2 * math.prod(out_shape) * a[-1],
}


class Counted(Bench):
    """A job's result is in GFLOP, not seconds."""

    def seconds(self, function, *args, **options):
        with FlopCounterMode(display=False, custom_mapping=_UNCOUNTED) as counter:
            function(*args, **options)
        return counter.get_total_flops() / 1e9


@dataclass(frozen=True)
class Profiled(Bench):
    """Seconds by operation, or on CUDA by kernel, since a graph hides its operations."""

    spent: Counter = field(default_factory=Counter)

    def seconds(self, function, *args, **options):
        watched = ProfilerActivity.CUDA if self.accelerated else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[watched]) as profile:
            seconds = super().seconds(function, *args, **options)
        own = Counter()
        for event in profile.key_averages():
            microseconds = event.self_device_time_total if self.accelerated else event.self_cpu_time_total
            own[_kind(event.key)] += microseconds / 1e6
        self.spent.update(own | Counter({"idle" if self.accelerated else "outside PyTorch": seconds - own.total()}))
        return seconds


def _kind(name):
    if any(word in name for word in _ARITHMETIC):
        return "arithmetic"
    return next((word for word in _FAMILIES if word in name), name[:60])


def best_rate(bench):
    """GFLOP/s of one large product."""
    side = 8192 if bench.accelerated else 2048
    x = torch.randn(side, side, dtype=getattr(torch, bench.side), device=bench.device)
    return 2 * side**3 / 1e9 / min(bench.seconds(inner_products, x, x) for _ in range(30))


def run(job, bench):
    with tempfile.TemporaryDirectory() as cache, redirect_stdout(sys.stderr):
        os.environ["FSSLAB_CACHE"] = cache
        return JOBS[job](bench)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS, metavar="job")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--episodes", type=Path)
    given, scratch = parser.parse_args(), tempfile.TemporaryDirectory()
    if not given.data:
        use_random_weights()
    settings = given.precision, given.device, given.data, given.episodes
    rate, folder = best_rate(Bench(*settings, quick=False)), Path(scratch.name)
    print(f"| Job | GFLOP | At {rate:.0f} GFLOP/s | Their share of the time | The rest |\n" + "|---" * 5 + "|")
    for job in given.jobs:
        work = run(job, Counted(*settings, quick=False, scratch=folder))
        run(job, profiled := Profiled(*settings, quick=given.device == "cpu", scratch=folder))
        total, arithmetic = profiled.spent.total(), profiled.spent.pop("arithmetic")
        largest = ", ".join(f"{op} {time / total:.0%}" for op, time in profiled.spent.most_common(4))
        print(f"| `{job}` | {work:.0f} | {work / rate:.3g} s | {arithmetic / total:.0%} | {largest} |", flush=True)


if __name__ == "__main__":
    main()
