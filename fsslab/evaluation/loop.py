"""The one evaluation loop."""

import time
from contextlib import nullcontext, suppress
from functools import cache, partial
from itertools import chain
from typing import Any

import pandas as pd

import fsslab
from fsslab.data.episodes import Episodes
from fsslab.data.images import Size, as_size
from fsslab.errors import InputError
from fsslab.evaluation.batching import Batch, EpisodeLoader, create_batches
from fsslab.evaluation.method_key import MethodKey
from fsslab.evaluation.results import Results
from fsslab.evaluation.scoring import SCORERS, predict_task
from fsslab.progress import track
from fsslab.ranks import sharded, share
from fsslab.storage import Record
from fsslab.storage.feature_cache import enable_disk_by_default
from fsslab.storage.hashing import digest
from fsslab.storage.run_store import Run, open_run, recompute_runs, report_status

BENCHMARK_SIZE = 400


def evaluate(
    method: Any,
    episodes: Episodes,
    *,
    size: int | Size | None = BENCHMARK_SIZE,
    store: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Results:
    """Fit ``method`` to each episode's support, and score it on the queries.

    Args:
        method: Any object whose ``fit`` returns something with ``predict``. A ``BatchedMethod`` receives several
            episodes in each call.
        size: Segmentation episodes are stretched to this size and scored there. None keeps each image's own.
        store: Keep each episode's score in the run store, and reuse it for as long as the data's content and the
            method's class, attributes and code are unchanged. A stopped evaluation then resumes.
        force: With ``store``, score every episode again and replace its stored score.
        progress: Whether to show a progress bar, and say when stored scores are reused.
    """
    method = prepared(method, episodes)
    data: Any = episodes.data
    scale = as_size(size) if size is not None and data.task == "segmentation" else None
    record: Record = {"method": {"name": type(method).__name__} | getattr(method, "record", {}), "size": scale}
    description = f"{record['method']['name']} on {data.name}"
    method_key = MethodKey(method)
    run = open_run("evaluation", description, [evaluate, method_key, data, scale]) if store else Run()

    batches = create_batches(method, episodes, scale)
    # Reader threads would only compete with a method that runs one episode at a time on the CPU.
    is_accelerated = data.task == "segmentation" and record["method"].get("device", "cpu") != "cpu"
    prefetched_batches = share(batches) if is_accelerated or len(batches) < len(episodes) else ()
    loader = EpisodeLoader(episodes, scale, prefetched_batches, getattr(method, "reduce_image", None))

    def create_rows(batch: Batch) -> list[Record]:
        get_scores = cache(partial(_score_batch, method, episodes, batch, loader))

        def create_row(position: int) -> Record:
            episode = episodes[batch[position]]
            key = digest([episode.support, episode.query])
            scores = run.load_or_compute_json(key, lambda: get_scores()[position])
            is_reused = get_scores.cache_info().currsize == 0
            return {"episode": episode.index, **scores, "key": key, "is_reused": is_reused}

        return [create_row(position) for position in range(len(batch))]

    with recompute_runs(force), method_key.ignore_changes(), enable_disk_by_default() if store else nullcontext():
        rows = chain(*sharded(create_rows, batches, partial(track, label=description, show=progress)))
    table = pd.DataFrame(rows, list(chain(*batches))).sort_index(ignore_index=True)
    # An episode that occurs twice is read from the store even if this call computed it.
    is_reused = table.pop("is_reused").groupby(table["key"]).transform("all")
    if reused_count := int(is_reused.sum()):
        action = "Reused" if reused_count == len(table) else "Resumed"
        report_status(f"{action} {description}: {reused_count} of {len(table)} episodes were stored.", show=progress)
    seconds = float(table.pop("seconds").sum())
    made = {
        "data": data.record,
        "episodes": episodes.settings,
        "seconds": seconds,
        "fsslab": fsslab.__version__,
    }
    return Results(table, record | made)


def prepared(method: Any, episodes: Episodes) -> Any:
    """The method for these episodes' domain, if it suits their task."""
    if not isinstance(episodes, Episodes) or not episodes:
        raise InputError("There are no episodes to evaluate. Pass `data.episodes(...)`, or a slice of it.")
    data = episodes.data
    if not hasattr(method, "fit") or getattr(method, "task", data.task) != data.task:
        raise InputError(f"{data.name} is for {data.task}, and {method!r} is no method for that. Choose one that is.")
    drawn_classes = data.classes
    data.refresh()
    if data.classes is not drawn_classes:
        for label, name in {item for episode in episodes for item in (*episode.support, *episode.query)}:
            if name not in data.classes.get(label, ()):
                raise InputError(f"After an edit, {name} is not in class {label!r} any more. Draw new `episodes`.")
    return method.for_domain(data.name, data.classes) if hasattr(method, "for_domain") else method


def _score_batch(method: Any, episodes: Episodes, batch: Batch, loader: EpisodeLoader) -> list[Record]:
    """Return each episode's scores, with an equal fraction of the batch's time as ``seconds``."""
    start_time = time.perf_counter()
    loader.prefetch(batch)
    rows = []
    if len(batch) > 1:
        with suppress(InputError):  # the retry below raises it again, with the name of its episode
            rows = _score_together(method, episodes, batch, loader)
    rows = rows or [_score_episode(method, episodes, index, loader) for index in batch]
    seconds = (time.perf_counter() - start_time) / len(batch)
    return [row | {"seconds": seconds} for row in rows]


def _score_together(method: Any, episodes: Episodes, batch: Batch, loader: EpisodeLoader) -> list[Record]:
    tasks, targets = zip(*map(loader.load, batch), strict=True)
    predictions = method.predict_batch(list(tasks))
    return [
        SCORERS[episodes.data.task](prediction, target, episodes[index])
        for prediction, target, index in zip(predictions, targets, batch, strict=True)
    ]


def _score_episode(method: Any, episodes: Episodes, index: int, loader: EpisodeLoader) -> Record:
    episode = episodes[index]
    try:
        task, target = loader.load(index)
        return SCORERS[episodes.data.task](predict_task(method, task), target, episode)
    except InputError as error:
        name = f"Episode {episode.index} of {episodes.data.name}, whose support starts with {episode.support[0].name}"
        raise InputError(f"{name}: {error}") from error
