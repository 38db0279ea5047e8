import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fsslab
from fsslab import studies
from fsslab.estimates import Estimate
from fsslab.segmentation.checkpoint import load_network, save_network
from fsslab.studies import Claim, Finding
from fsslab.studies.dfn import probes
from fsslab.studies.dfn.study import DFN
from fsslab.studies.draft import published
from fsslab.studies.flatfsl.selection import rank_agreement
from fsslab.studies.measurement import Measurement, Scores, Spread


@pytest.fixture(scope="module")
def study():
    return studies.SegmentationStudy("smoke", progress=False)


@pytest.mark.parametrize(
    ("value", "error", "holds", "verdict"),
    [
        (3, 1, (0, math.inf), "supported"),
        (1, 1, (0, math.inf), "inconclusive"),
        (-3, 1, (0, math.inf), "contradicted"),
        (-3, 1, (-math.inf, 0), "supported"),
        (0, 0, (0, math.inf), "contradicted"),
        (30, 0, (15, 25), "contradicted"),
        (0, 0.1, (-1, 1), "supported"),
        (9, math.nan, (0, math.inf), "inconclusive"),
    ],
)
def test_the_verdict_follows_from_the_interval(value, error, holds, verdict):
    assert Claim("", "", Estimate(value, error), holds).verdict == verdict


def test_a_difference_of_measurements_is_the_paired_t_interval():
    a, b = (pd.DataFrame(np.random.default_rng(seed).normal(size=(4, 2)), columns=["x", "y"]) for seed in (0, 1))
    expected = stats.ttest_rel(a.mean(axis=1), b.mean(axis=1)).confidence_interval()
    assert Measurement(a).effect(["x", "y"], Measurement(b)).interval == pytest.approx(tuple(expected))


def test_a_spread_is_best_minus_worst():
    wide, narrow = (Spread(pd.DataFrame({"x": [1, 1 + n, 1.5], "y": [7, 7.5, 7 + 2 * n]})) for n in (3, 1))
    assert wide.cell(["y"]).value == 6 and wide.effect(["x", "y"], narrow).value == 3


def test_seeds_that_disagree_widen_a_claim(lesions):
    episodes = lesions.episodes(1, 24)
    parts = [episodes[i : i + 8] for i in (0, 8, 16)]

    def scores(names, across_seeds):
        own = [fsslab.evaluate(fsslab.segmenter(n), part, size=64) for n, part in zip(names, parts, strict=True)]
        return Scores.of({"lesions": own}, across_seeds)

    baseline, mixed = scores(["all-foreground"] * 3, False), ["copy-mask", "all-foreground", "all-foreground"]
    one, three = (scores(mixed, across).effect(["lesions"], baseline) for across in (False, True))
    assert one.value == three.value and three.margin > 1.5 * one.margin


def test_rank_agreement_is_spearmans():
    values = np.random.default_rng(0).normal(size=(2, 5, 3, 1))
    a, b = ({str(i): Measurement(pd.DataFrame(v, columns=["d"])) for i, v in enumerate(side)} for side in values)
    expected = [stats.spearmanr(values[0, :, r, 0], values[1, :, r, 0]).statistic for r in range(3)]
    assert rank_agreement(a, b).values["d"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("paper", "slips"), [("DFN", {"ABCDFSS", "APM"}), ("FlatFSL", set())])
def test_published_means_agree_with_their_rows(paper, slips):
    """A typing error here would show as a mean that is off. The DFN paper has two of its own."""
    table = published(paper).pivot(index=["table", "measure", "variant"], columns="domain", values="value")
    seen = ["ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower"]
    columns, mean = (["fss", "deepglobe", "isic", "lung"], "mean") if paper == "DFN" else (seen, "mean seen")
    off = (table[columns].mean(axis=1) - table[mean]).abs().dropna()
    assert len(off) > 20 and set(off[off > 0.1].index.get_level_values("variant")) == slips


def test_a_finding_is_the_evaluation_of_its_variants(study):
    finding = studies.run("components", study)
    data = study.targets[2]
    direct = fsslab.evaluate(study.method(DFN, 0), data.episodes(1, study.count), size=study.size)
    cells = finding.table.set_index(["variant", "domain"])["value"]
    assert cells[DFN, data.name] == pytest.approx(direct.score)
    claim = finding.claims[0]
    assert claim.effect.value == pytest.approx(cells[DFN, "mean"] - cells["HSNet", "mean"])
    assert claim.published == pytest.approx(59.89 - 47.57) and "synthetic" in finding.scale


def test_a_stored_finding_needs_no_model_and_follows_its_settings(study, monkeypatch, tmp_path):
    first = studies.run("decoupling", study)
    first.save(tmp_path / "finding.json")
    assert Finding.load(tmp_path / "finding.json").claims == first.claims
    one = studies.run("decoupling", study.choose(["synthetic-scans"]))
    assert set(one.table["domain"]) == {"synthetic-scans"}
    monkeypatch.setattr(studies.SegmentationStudy, "checkpoint", None)
    pd.testing.assert_frame_equal(studies.run("decoupling", preset="smoke").table, first.table)


def test_an_adapter_that_cancels_is_seen_to(study, tmp_path):
    network, record = load_network(study.checkpoint(DFN, 0), None, fsslab.runtime.Runtime.choose("cpu", "float32"))
    options = {"source": study.validation, "images": 4}
    sides = [probes._batch(study.checkpoint(DFN, 0), data, 0, 4) for data in (study.validation, study.targets[0])]
    for level, adapter in enumerate(network.adapters):
        means = [torch.stack([query.features[level][0, -1] for query, _ in side]).mean((0, 1, 2)) for side in sides]
        direction = torch.nn.functional.normalize(means[0] - means[1], dim=0).cpu()
        adapter.factors[0].copy_(-torch.outer(direction, direction))
    save_network(tmp_path / "ideal.safetensors", network, record["image_size"], {}, half=False)
    gains = probes.direction_gains(tmp_path / "ideal.safetensors", study.targets[0], 0, **options)
    assert gains == pytest.approx({"specific": 0, "shared": 1}, abs=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: studies.run("table1"), "Unknown question"),
        (lambda: studies.run("rate", preset="smoke", shot=1), "Unknown option 'shot'"),
        (lambda: studies.run("rate", preset="smoke", datasets=["isic"]), "own data sets are: synthetic-cutouts"),
        (lambda: studies.run("rate", preset="smoke", datasets=[]), "No data set is chosen"),
        (lambda: studies.run("rate", preset="smoke", datasets=["digits"]), "is for classification"),
        (lambda: studies.run("rate", preset="paper"), "needs the real data"),
        (lambda: studies.run("rate", studies.ClassificationStudy("smoke")), "takes either a SegmentationStudy"),
        (lambda: studies.run("selection", preset="smoke", shots=1), "at least two shots"),
        (lambda: studies.run("bound", preset="smoke", datasets=["synthetic-shapes"]), "unseen domains"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises(fsslab.InputError, match=message):
        call()
