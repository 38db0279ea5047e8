"""The one training loop."""

import io
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fsslab import ranks
from fsslab.errors import InputError
from fsslab.optim import SAM
from fsslab.optim.passes import Loss
from fsslab.progress import track
from fsslab.storage import Record, load_tensors, save_tensors
from fsslab.storage.cache_entries import remove_entry
from fsslab.storage.feature_cache import enable_disk_by_default
from fsslab.storage.hashing import digest
from fsslab.storage.locking import lock_directory
from fsslab.storage.run_store import Run, open_run, report_status
from fsslab.storage.serialization import load_training_record
from fsslab.training.job import Job
from fsslab.training.parallel import Parallel, adopt_first_ranks_buffers

SAVE_EVERY_SECONDS = 60.0
FALLBACK_PREFIX = "fsslab-unstored-"
"""Names a temporary directory that holds a checkpoint which the run store could not."""
_CHECKPOINT_NAME = "checkpoint.safetensors"
_STATE_NAME = "state.pt"
_STEPS_UNREAD = 50
"""Reading a loss makes the host wait for an accelerator, so they are read this many at a time."""


@dataclass
class History:
    """Each step's loss, and the (step, score) of each validation."""

    losses: list[float] = field(default_factory=list)
    scores: list[tuple[int, float]] = field(default_factory=list)

    def extend(self, losses: list[float]) -> None:
        for loss in losses:
            self.losses.append(loss)
            if not math.isfinite(loss):
                step = len(self.losses)
                raise InputError(f"Training diverged at step {step}: its gradients are not finite. Lower `lr`.")

    @property
    def kept_step(self) -> int:
        """The first of those that validated best. The start, step 0, has to be better than all others."""
        return max(self.scores, key=lambda entry: (entry[1], entry[0] > 0))[0] if self.scores else len(self.losses)

    @property
    def summary(self) -> dict[str, Any]:
        """Mean losses over at most 100 stretches, so that a checkpoint's record stays small."""
        stretches = torch.tensor(self.losses).chunk(100)
        return {
            "losses": [round(s.mean().item(), 4) for s in stretches],
            "scores": self.scores,
            "kept_step": self.kept_step,
        }


def run(job: Job, *, progress: bool = True, fallback_directory: Path | None = None) -> Path:
    """Return the checkpoint of a job, from the run store. A stopped run resumes from its last saved state."""
    return run_together([job], progress=progress, fallback_directory=fallback_directory)[0]


def run_together(
    jobs: Sequence[Job], *, progress: bool = True, timeout: float = math.inf, fallback_directory: Path | None = None
) -> list[Path]:
    """Train several jobs in lockstep, so that they can share each step's data. Each gets the result of ``run``.

    Args:
        jobs: The jobs. Those that are finished in the run store are not trained again.
        progress: Whether to show a progress bar, and say when a run is reused or resumed.
        timeout: Seconds after which to save every job's state and stop.
        fallback_directory: Where to save a checkpoint that the run store cannot hold. By default the system's
            temporary directory.

    Returns:
        Each job's checkpoint.

    Raises:
        TimeoutError: If ``timeout`` passed first. The same call then resumes.
    """
    deadline = time.monotonic() + timeout
    report = partial(report_status, show=progress)
    with nullcontext() if all(job.divisible for job in jobs) else ranks.alone(), ExitStack() as stack:
        stack.enter_context(enable_disk_by_default())
        stored_runs = [_call_on_first_rank(partial(_open_training_run, job)) for job in jobs]
        # Jobs with equal keys share one run. One that is not stored is identified by its index.
        identifiers = [str(stored_run.directory or index) for index, stored_run in enumerate(stored_runs)]
        checkpoints: dict[str, Path] = {}
        runs: dict[str, _Run] = {}
        # Sorted, so that two processes take their locks in the same order.
        for identifier, index in sorted({identifier: index for index, identifier in enumerate(identifiers)}.items()):
            job = jobs[index]
            stored_run = stored_runs[index]
            name = job.datasets[0].name
            if ranks.rank() == 0 and stored_run.directory:
                on_wait = partial(report, f"Waiting for another process that is running this training on {name}.")
                stack.enter_context(lock_directory(stored_run.directory, on_wait))
            if checkpoint := _call_on_first_rank(partial(_find_checkpoint, job, stored_run, fallback_directory)):
                report(f"Reused the stored checkpoint of this training on {name}.")
                checkpoints[identifier] = checkpoint
                continue
            runs[identifier] = _Run(job, stored_run, fallback_directory)
            if step := runs[identifier].next_step:
                report(f"Resumed training on {name} after step {step} of {job.recipe.steps}.")
        if runs:
            _step_runs(list(runs.values()), progress, deadline)
    return [checkpoints.get(identifier) or runs[identifier].checkpoint_path for identifier in identifiers]


def _call_on_first_rank[T](function: Callable[[], T]) -> T:
    result: Any = function() if ranks.rank() == 0 else None
    return ranks.gathered(result)[0]


def _create_record(job: Job) -> Record:
    return job.record | ({"ranks": ranks.size()} if ranks.size() > 1 else {})


def _open_training_run(job: Job) -> Run:
    description = f"{job.recipe.steps} steps on {job.datasets[0].name}"
    return open_run("training", description, [run_together, job, ranks.size()])


def _find_checkpoint(job: Job, stored_run: Run, fallback_directory: Path | None) -> Path | None:
    """Return the stored checkpoint, or a copy with the current domain names if a dataset was renamed since."""
    checkpoint = stored_run.find_file(_CHECKPOINT_NAME)
    if not checkpoint or not job.domain_names:
        return checkpoint
    stored_names = [data["name"] for data in load_training_record(checkpoint)["data"]]
    if stored_names == job.domain_names:
        return checkpoint
    new_names = dict(zip(stored_names, job.domain_names, strict=True))
    tensors, record = load_tensors(checkpoint, "backbone")
    record["trained_on"] = {new_names.get(name, name): classes for name, classes in record["trained_on"].items()}
    record["training"] |= _create_record(job)
    save = partial(save_tensors, kind="backbone", tensors=tensors, record=record, half=False)
    return _save_checkpoint(stored_run, f"{digest(job.domain_names)}.safetensors", save, fallback_directory)


def _save_checkpoint(stored_run: Run, name: str, save: Callable[[Path], None], fallback_directory: Path | None) -> Path:
    path = stored_run.save_file(name, save)
    if path is None:
        path = Path(tempfile.mkdtemp(prefix=FALLBACK_PREFIX, dir=fallback_directory)) / name
        save(path)
    return path


def seconds_per_step(job: Job) -> float:
    """Of the fourth of four steps, which leave the job's model trained a little."""
    optimiser = job.new_optimiser()
    for step in range(4):
        start = time.perf_counter()
        optimiser.step(job.losses(step)).item()
    return time.perf_counter() - start


class _Run:
    """One job's optimiser, history and best weights. It starts from the state saved in ``stored_run``, if any."""

    checkpoint_path: Path

    def __init__(self, job: Job, stored_run: Run, fallback_directory: Path | None) -> None:
        self.job = job
        self.history = History()
        self._stored_run = stored_run
        self._fallback_directory = fallback_directory
        self._optimiser = job.new_optimiser()
        self._learning_rates = [group["lr"] for group in self._optimiser.param_groups]
        self._best_weights: dict[str, torch.Tensor] | None = None
        self._unread_losses: list[torch.Tensor] = []
        self._load_state()
        self._stepper: Any = self._optimiser
        if ranks.size() > 1 and isinstance(self._optimiser, SAM):
            self._stepper = Parallel(self._optimiser)
        if job.may_keep_start and job.recipe.validate_every and not self.history.losses:
            self._validate()

    @property
    def next_step(self) -> int:
        return len(self.history.losses) + len(self._unread_losses)

    @property
    def metrics(self) -> dict[str, float]:
        """The recent loss and the last validation score."""
        validation = {"validation": self.history.scores[-1][1]} if self.history.scores else {}
        return {"loss": torch.tensor(self.history.losses[-20:]).mean().item()} | validation

    def prepare_step(self) -> list[Loss]:
        """Set the learning rate of the next step, and return its micro-batches."""
        for group, lr in zip(self._optimiser.param_groups, self._learning_rates, strict=True):
            group["lr"] = lr * self.job.recipe.rate_factor(self.next_step)
        self.job.model.train()
        return self.job.losses(self.next_step)

    def step(self, losses: list[Loss]) -> None:
        """Update the weights, validate if that is due, and save the checkpoint after the last step."""
        recipe = self.job.recipe
        self._unread_losses.append(self._stepper.step(losses))
        is_last = self.next_step == recipe.steps
        should_validate = recipe.validate_every and (self.next_step % recipe.validate_every == 0 or is_last)
        if is_last or should_validate or self._unread_losses[0].is_cpu or len(self._unread_losses) == _STEPS_UNREAD:
            self._read_losses()
        if should_validate:
            self._validate()
        if is_last:
            self._save_checkpoint()

    def save_state(self) -> None:
        """Save what resuming needs. On a full disk the earlier state stays."""
        self._read_losses()
        if ranks.rank() == 0:
            model = self.job.model.state_dict()
            state = {"model": model, "optimiser": self._optimiser.state_dict(), "best": self._best_weights}
            buffer = io.BytesIO()  # torch.save reports a full disk as a RuntimeError
            torch.save(state | asdict(self.history), buffer)
            self._stored_run.save_file(_STATE_NAME, lambda path: path.write_bytes(buffer.getbuffer()))

    def _load_state(self) -> None:
        """A state that is missing or corrupt costs only the time to get there again."""
        path = _call_on_first_rank(partial(self._stored_run.find_file, _STATE_NAME))
        if path is None:
            return
        state = torch.load(path, map_location="cpu", weights_only=True)
        self.job.model.load_state_dict(state["model"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.history = History(state["losses"], state["scores"])
        self._best_weights = state["best"]

    def _read_losses(self) -> None:
        if self._unread_losses:
            self.history.extend(torch.stack(self._unread_losses).tolist())
            self._unread_losses.clear()

    def _validate(self) -> None:
        adopt_first_ranks_buffers(self.job.model.eval())
        if (score := self.job.validate()) is not None:
            self.history.scores.append((self.next_step, score))
            if self.history.kept_step == self.next_step:
                self._best_weights = {name: tensor.clone() for name, tensor in self.job.model.state_dict().items()}

    def _save_checkpoint(self) -> None:
        if self._best_weights:
            self.job.model.load_state_dict(self._best_weights)
        adopt_first_ranks_buffers(self.job.model.eval())
        training = _create_record(self.job) | self.history.summary | self.job.diagnose()
        save = partial(self.job.save, training=training)
        self.checkpoint_path = _call_on_first_rank(
            partial(_save_checkpoint, self._stored_run, _CHECKPOINT_NAME, save, self._fallback_directory)
        )
        if self._stored_run.directory:
            remove_entry(self._stored_run.directory / _STATE_NAME)


def _step_runs(runs: list[_Run], progress: bool, deadline: float) -> None:
    runs = sorted(runs, key=lambda run: run.job.waits_for_side_stream)
    start = min(run.next_step for run in runs)
    stop = max(run.job.recipe.steps for run in runs)
    label = f"Training on {runs[0].job.datasets[0].name}"
    progress_bar = track(range(start, stop), label, show=progress, initial=start, total=stop)
    last_save_time = time.monotonic()
    for step in progress_bar:
        active_runs = [run for run in runs if run.next_step == step < run.job.recipe.steps]
        # Background work starts first and is collected last, so that every other pass overlaps with it.
        losses = {run: run.prepare_step() for run in reversed(active_runs)}
        for run in active_runs:
            run.step(losses.pop(run))
        if active_runs and active_runs[-1].history.losses:
            progress_bar.set_postfix(active_runs[-1].metrics, refresh=False)
        unfinished_runs = [run for run in runs if run.next_step < run.job.recipe.steps]
        is_timed_out = deadline < math.inf and any(ranks.gathered(time.monotonic() >= deadline))
        if is_timed_out or time.monotonic() - last_save_time >= SAVE_EVERY_SECONDS:
            for run in unfinished_runs:
                run.save_state()
            last_save_time = time.monotonic()
        if is_timed_out and unfinished_runs:
            raise TimeoutError(f"Training stopped after step {step + 1} of {stop}. Run it again to resume.")
