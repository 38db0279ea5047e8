import time
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import jaccard_score

import fsslab
from fsslab import InputError, Results, studies
from fsslab.data.masks import VOID
from fsslab.evaluation.scoring import overlap
from fsslab.evaluation.statistics import estimate
from fsslab.protocols import is_batched_method


class Constant:
    def __init__(self, prediction):
        self.prediction, self.fits = prediction, 0

    def fit(self, images, masks):
        self.fits += 1
        return self

    def predict(self, image):
        return self.prediction


def areas(*rows):
    table = pd.DataFrame(rows, columns=["class", "intersection", "union"])
    return table.assign(iou=table["intersection"] / table["union"])


def test_background_is_no_class_and_the_last_class_has_a_row(lesions):
    results = fsslab.evaluate(Constant(np.zeros((40, 40), bool)), lesions.episodes(1, 6), size=40)
    assert results.score == 0 and 30 < results.fb_iou < 50
    assert list(results.per_class.index) == ["dark", "mottled", "pale"] and len(results.table) == 6


def test_each_convention_has_its_name():
    table = areas(*[("a", 10, 10)] * 100, ("b", 0, 10), ("c", 0, 10))
    assert [round(estimate("segmentation", m, table).value) for m in (None, "pooled_iou")] == [33, 98]
    table = areas(("a", 990, 990), ("a", 0, 10))
    assert [estimate("segmentation", m, table).value for m in (None, "episode_iou")] == [99, 50]


@pytest.mark.parametrize("seed", range(20))
def test_scores_of_any_masks_follow_their_definitions(seed):
    random = np.random.default_rng(seed)
    shape, count = random.integers(2, 30, 2), random.integers(2, 12)
    truths = random.choice([0, 1, VOID], (count, *shape), p=random.dirichlet([2, 2, 1])).astype(np.uint8)
    truths[:, 0, 0], truths[:, 1, 1] = 1, 0
    guesses, labels = random.random(truths.shape) < random.random(), random.integers(3, size=count)
    table = pd.DataFrame(map(overlap, guesses, truths)).assign(**{"class": labels, "key": range(count)})
    results = fsslab.Results(table.sample(frac=1, random_state=seed), {"data": {"task": "segmentation"}})

    def iou(chosen, **options):
        scored = truths[chosen] != VOID
        return 100 * jaccard_score(truths[chosen][scored], guesses[chosen][scored], **options)

    assert results.score == pytest.approx(np.mean([iou(labels == label) for label in set(labels)]))
    assert results.fb_iou == pytest.approx(iou(slice(None), average="macro"))
    assert results.estimate("episode_iou").value == pytest.approx(np.mean([iou(i) for i in range(count)]))


def test_void_pixels_count_on_neither_side():
    counts = overlap(np.array([1, 1, 1, 0, 0, 0], bool), np.array([1, 0, 255, 1, 0, 255], np.uint8))
    assert counts == {"iou": 1 / 3, "intersection": 1, "union": 3, "background_intersection": 1, "background_union": 3}


def test_miou_intervals_cover_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        union = random.uniform(50, 150, 60)
        table = areas(*zip(list("abc") * 20, union * random.uniform(0.2, 0.8, 60), union, strict=True))
        low, high = estimate("segmentation", None, table).interval
        covered += low < 50 < high
    assert 182 <= covered <= 197


def test_accuracy_intervals_and_the_paired_t_test():
    a, b = (pd.DataFrame({"accuracy": values}) for values in np.random.default_rng(0).random((2, 30)))
    assert estimate("classification", None, a).margin == pytest.approx(196 * a["accuracy"].std(ddof=0) / 30**0.5, 1e-4)
    expected, gain = stats.ttest_rel(100 * a["accuracy"], 100 * b["accuracy"]), estimate("classification", None, a, b)
    assert gain.p_value == pytest.approx(expected.pvalue)
    assert gain.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_comparison_pairs_episodes_whatever_their_order(lesions):
    episodes, method = lesions.episodes(1, 9), fsslab.segmenter("copy-mask")
    forward, backward = fsslab.evaluate(method, episodes), fsslab.evaluate(method, episodes[::-1])
    assert forward.interval == backward.interval
    assert fsslab.compare(forward, backward).interval == (0, 0)
    with pytest.raises(InputError, match="different episodes"):
        fsslab.compare(forward, fsslab.evaluate(method, episodes[1:]))
    with pytest.warns(match="fingerprints differ"):
        fsslab.compare(
            forward, fsslab.evaluate(method, fsslab.load_dataset("synthetic-lesions", seed=1).episodes(1, 9))
        )


def test_results_are_saved_whole(lesions, tmp_path):
    results = fsslab.evaluate(fsslab.segmenter("copy-mask"), lesions.episodes(1, 4))
    results.save(tmp_path / "results.json")
    loaded = Results.load(tmp_path / "results.json")
    assert loaded.table.equals(results.table) and repr(loaded) == repr(results) and "synthetic" in loaded.notes[0]
    with pytest.raises(InputError, match="format 'episodes' is needed"):
        fsslab.data.load_episodes(tmp_path / "results.json", lesions)


def test_the_store_resumes_and_notices_changes(lesions):
    method, episodes = Constant(np.ones((40, 40), bool)), lesions.episodes(1, 4)
    method.record = {"name": "constant", "version": 1}
    fsslab.evaluate(method, episodes[:3], size=40, store=True)
    resumed = fsslab.evaluate(method, episodes, size=40, store=True)
    assert method.fits == 4
    fsslab.evaluate(method, fsslab.load_dataset("synthetic-lesions", seed=1).episodes(1, 4), size=40, store=True)
    method.record["version"] = 2
    assert fsslab.evaluate(method, episodes, size=40, store=True).table.equals(resumed.table)
    assert method.fits == 12


@pytest.mark.parametrize("prediction", [np.ones((40, 39), bool), np.full((40, 40), 0.3)])
def test_a_prediction_that_is_no_mask_is_refused(lesions, prediction):
    with pytest.raises(InputError, match="bool mask"):
        fsslab.evaluate(Constant(prediction), lesions.episodes(1, 1), size=40)


def test_a_method_of_the_other_task_is_refused():
    with pytest.raises(InputError, match="digits is for classification"):
        fsslab.evaluate(fsslab.segmenter("copy-mask"), fsslab.load_dataset("digits").episodes(1, 1))


def test_a_summary_has_paired_gains_and_the_mean_of_domains(lesions):
    domains = [lesions.episodes(1, 6), fsslab.load_dataset("synthetic-scans").episodes(1, 6)]
    grid = studies.run_benchmark(studies.trivial_segmenters(), domains)
    rows = studies.summarise(grid, "all-foreground").set_index(["method", "domain"])
    mean = rows.loc["copy-mask", "mean"]
    assert mean["score"] == pytest.approx(np.mean([results.score for results in grid["copy-mask"].values()]))
    assert mean["gain"] == pytest.approx(mean["score"] - rows.loc[("all-foreground", "mean"), "score"])


@pytest.mark.parametrize(("name", "shots", "steps"), [("hsnet", 1, {}), ("dfn", 2, {"steps": 2, "lr": 0.01})])
def test_batched_episodes_score_as_single_ones(lesions, name, shots, steps, monkeypatch):
    episodes, options = lesions.episodes(shots, 5), steps | {"image_size": 96, "precision": "float32"}
    single, batched = (fsslab.segmenter(name, batch_size=size, **options) for size in (1, 4))
    predict_batch = Mock(wraps=batched.predict_batch)
    monkeypatch.setattr(batched, "predict_batch", predict_batch)
    wanted, found = (fsslab.evaluate(method, episodes, size=120).table for method in (single, batched))
    pd.testing.assert_frame_equal(found, wanted, rtol=0.01)
    assert sum(len(call.args[0]) for call in predict_batch.call_args_list) == 4 and wanted["iou"].nunique() > 2


def test_an_error_in_a_batch_names_its_episode(lesions, monkeypatch):
    episodes, load = lesions.episodes(1, 3), lesions.load
    monkeypatch.setattr(
        lesions, "load", lambda item, size: [part * (item != episodes[1].support[0]) for part in load(item, size)]
    )
    with pytest.raises(InputError, match=r"Episode 1 of .* is empty"):
        fsslab.evaluate(fsslab.segmenter("hsnet", image_size=64, batch_size=3), episodes, size=64)


class BatchedCopy:
    """Predicts the first support's mask or label, and records the tasks that ``predict_batch`` receives."""

    def __init__(self):
        self.batches = []

    def fit(self, images, targets):
        target = targets[0]
        return Mock(details={}, predict=lambda query: [target] * len(query) if isinstance(query, list) else target)

    def get_episode_batch_size(self, support_count):
        return max(8 // support_count, 2)

    def predict_batch(self, tasks):
        self.batches.append(tasks)
        return [BatchedCopy.fit(self, images, targets).predict(query) for images, targets, query in tasks]


class OverriddenFit(BatchedCopy):
    def fit(self, images, targets):
        return super().fit(images, targets)


@pytest.mark.parametrize(("name", "shots", "batch_sizes"), [("lesions", 2, [4, 3]), ("blooms", None, [2, 2, 2])])
def test_user_method_is_batched_unless_a_subclass_overrides_fit(name, shots, batch_sizes):
    episodes = fsslab.load_dataset(f"synthetic-{name}").episodes(shots, 7)
    batched = BatchedCopy()
    overridden = OverriddenFit()
    actual = fsslab.evaluate(batched, episodes, size=48).table
    pd.testing.assert_frame_equal(actual, fsslab.evaluate(overridden, episodes, size=48).table)
    assert actual["episode"].tolist() == list(range(7))
    assert [len(tasks) for tasks in batched.batches] == batch_sizes
    assert not overridden.batches
    support_counts = [len(task.images) for tasks in batched.batches for task in tasks]
    assert support_counts == sorted(support_counts, reverse=True)


def test_overriding_fit_hook_or_instance_fit_disables_batching():
    class OverriddenHook(BatchedCopy):
        def _fit(self): ...

    class OverriddenBoth(OverriddenFit):
        def predict_batch(self, tasks): ...

    patched = BatchedCopy()
    patched.fit = Mock()
    assert is_batched_method(OverriddenBoth())
    assert not any(map(is_batched_method, [OverriddenHook(), patched, Constant(None)]))


def test_episodes_at_their_own_sizes_are_not_batched(lesions):
    method = BatchedCopy()
    assert len(fsslab.evaluate(method, lesions.episodes(1, 3), size=None).table) == 3
    assert not method.batches


def test_concurrent_loads_decode_each_sample_once(monkeypatch):
    data = fsslab.load_dataset("synthetic-lesions")
    read_image = data.image
    decoded_items = []

    def read_slowly(item):
        decoded_items.append(item)
        time.sleep(0.01)
        return read_image(item)

    monkeypatch.setattr(data, "image", read_slowly)
    episodes = data.episodes(2, 8)
    data.read_ahead(episodes[0].support, (48, 48))
    fsslab.evaluate(BatchedCopy(), episodes, size=48)
    assert Counter(decoded_items) == Counter({item for episode in episodes for item in episode.support + episode.query})
