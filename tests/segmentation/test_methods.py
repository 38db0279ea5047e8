import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import fsslab
from fsslab import InputError
from fsslab.backbones.pyramid import stock_pyramid
from fsslab.protocols import SegmentationTask
from fsslab.runtime import Runtime
from fsslab.segmentation import METHODS, AdapterSpec
from fsslab.segmentation.checkpoint import BUNDLED
from fsslab.segmentation.dfn import DFN
from fsslab.segmentation.hsnet import combine
from fsslab.segmentation.network import Network
from tests.plain.hsnet import PlainNetwork, pixels

SMALL = {"image_size": (104, 136), "precision": "float32", "device": "cpu"}


@pytest.fixture(scope="module")
def dfn():
    return fsslab.segmenter("dfn", steps=3, **SMALL)


@pytest.mark.parametrize("name", METHODS)
def test_the_contract(name, shots, tmp_path, small_options):
    images, masks = shots
    method = fsslab.segmenter(name, **small_options(name))
    query = np.asarray(Image.fromarray(images[3]).resize((77, 201)))
    predictor = method.fit(images[:2], masks[:2])
    mask = predictor.predict(query)
    assert mask.dtype == bool and mask.shape == (201, 77)

    Image.fromarray(query).save(tmp_path / "query.png")
    Image.fromarray(masks[0]).save(tmp_path / "mask.png")
    again = pickle.loads(pickle.dumps(method))
    with torch.inference_mode():
        again.fit(images[2:3], masks[2:3]).predict(images[1])
        refitted = again.fit([Image.fromarray(images[0]), images[1]], [tmp_path / "mask.png", masks[1] * 255])
    assert np.array_equal(refitted.predict(str(tmp_path / "query.png")), mask)
    assert np.array_equal(pickle.loads(pickle.dumps(predictor)).predict(query), mask)
    predictor.save(tmp_path / "predictor.safetensors")
    assert np.array_equal(fsslab.load_predictor(tmp_path / "predictor.safetensors").predict(query), mask)


@pytest.mark.parametrize("loss", ["balanced", "plain"])
def test_fine_tuning_matches_the_plain_transcription(loss, shots, layout):
    (images, masks), dfn = shots, fsslab.segmenter("dfn", steps=3, loss=loss, **SMALL)
    predictor = dfn.fit(images[:2], masks[:2])
    plain, supports = PlainNetwork(dfn.network), [pixels(image) for image in images[:2]]
    labels = [torch.tensor(mask)[None] for mask in masks[:2]]
    assert predictor.losses == pytest.approx(plain.fine_tune(supports, labels, 3, dfn.lr, loss == "balanced"), rel=2e-3)
    assert predictor.losses[-1] < predictor.losses[0]
    assert (predictor.predict(images[2]) != plain.predict(pixels(images[2]), supports, labels)).mean() < 2e-3


def test_fitting_changes_a_copy_of_the_adapters_and_nothing_else(dfn, shots):
    before = copy.deepcopy(dfn.network.state_dict())
    tuned = dfn.fit(shots[0][:1], shots[1][:1]).network.state_dict()
    for name, tensor in dfn.network.state_dict().items():
        assert torch.equal(tensor, before[name])
        assert torch.equal(tensor, tuned[name]) != name.startswith("adapters")


def test_batch_size_changes_no_prediction(shots, layout):
    images, masks = shots
    alone, together = (fsslab.segmenter("hsnet", batch_size=n, **SMALL).fit(images[:3], masks[:3]) for n in (1, 3))
    assert np.array_equal(alone.predict(images[3]), together.predict(images[3]))


@pytest.mark.parametrize("adapter", ["dfn", "deep,lora", "shallow", "decoder"])
def test_batched_episodes_have_independent_adapters(adapter, shots, layout):
    images, masks = shots
    network = Network(stock_pyramid("resnet18.a1_in1k", Runtime.choose("cpu", "float32")), AdapterSpec.parse(adapter))
    method = DFN(network.requires_grad_(False), SMALL["image_size"], steps=2, lr=1e-3, batch_size=4)
    batched, _ = method._adapt([network.create_shots(images, masks)], episode_count=2)
    for episode, start in enumerate((0, 2)):
        single = method.fit(images[start : start + 2], masks[start : start + 2]).network
        for name, initial in network.adapters.named_parameters():
            expected = single.adapters.get_parameter(name)
            actual = batched.adapters.get_parameter(name)[episode]
            assert (actual - expected).norm() < 0.05 * (expected - initial).norm(), name


def test_predict_batch_equals_fit_and_predict_for_unequal_shot_counts(shots, layout):
    images, masks = shots
    method = fsslab.segmenter("dfn", steps=2, batch_size=4, **SMALL)
    supports = [slice(0, 2), slice(1, 3), slice(2, 3)]
    tasks = [
        SegmentationTask(images[support], masks[support], images[3 - index]) for index, support in enumerate(supports)
    ]
    for task, actual in zip(tasks, method.predict_batch(tasks), strict=True):
        expected = method.fit(task.images, task.masks).predict(task.query)
        assert expected.any()
        assert (actual != expected).mean() < 2e-3


def test_episode_order_and_query_masks_change_no_prediction(lesions):
    class Spy:
        def __init__(self):
            self.masks = {}

        def fit(self, images, masks):
            self.predictor = method.fit(images, masks)
            return self

        def predict(self, image):
            return self.masks.setdefault(image.tobytes(), self.predictor.predict(image))

    method, episodes = fsslab.segmenter("dfn", steps=2, image_size=96), lesions.episodes(1, 3)
    scrambled, queries = fsslab.load_dataset("synthetic-lesions"), {episode.query[0] for episode in episodes}
    noise = (np.random.default_rng(0).random((256, 256)) < 0.5).astype(np.uint8)
    scrambled.mask = lambda item: noise if item in queries else lesions.mask(item)
    first, second = Spy(), Spy()
    honest = fsslab.evaluate(first, episodes, size=96)
    assert fsslab.evaluate(second, scrambled.episodes(1, 3)[::-1], size=96).score != honest.score
    assert len(first.masks) == 3
    assert all(np.array_equal(mask, second.masks[query]) for query, mask in first.masks.items())


def test_voting_rules():
    margins = torch.tensor([[9.0, 9, -1], [1, -1, -1], [-1, -1, -1], [-1, -1, -1], [-1, -1, -1]])[:, None]
    assert combine([margins], 5, "hsnet").tolist() == [[True, True, False]]
    assert combine(margins.split(2), 5, "majority").tolist() == [[False, False, False]]
    assert combine([margins], 5, "mean").tolist() == [[True, False, False]]
    assert not combine([-margins.abs()], 5, "hsnet").any()


def test_table_9s_variants_differ(shots):
    images, masks = shots
    logits = []
    for adapters in ("source", "removed", "kaiming", "xavier", "gaussian", "zero"):
        method = fsslab.segmenter("dfn", adapters=adapters, steps=0, **SMALL)
        logits.append(method.fit(images[:1], masks[:1]).logits(images[1]))
    assert torch.allclose(logits[1], logits.pop(), atol=1e-4)
    assert not any(torch.allclose(a, b, atol=1e-3) for i, a in enumerate(logits) for b in logits[:i])


def test_the_papers_rates_are_labelled():
    method = fsslab.segmenter("dfn", lr="deepglobe")
    assert method.lr == 0.5 and "tuned on that target" in method.record["notes"][0]


def test_the_bundled_heads_are_small():
    assert 0 < sum(file.stat().st_size for file in BUNDLED.glob("*.safetensors")) <= 25e6


def test_bad_supports(dfn, shots):
    images, masks = shots
    for given, message in [
        ((images[:1], [np.zeros_like(masks[0])]), "mask 0 is empty"),
        ((images[:1], [masks[0][:50]]), "50×136"),
        ((images[:2], masks[:1]), "2 support images and 1 masks"),
        (([], []), "at least one"),
        ((["missing.png"], masks[:1]), "no file missing.png"),
    ]:
        with pytest.raises(InputError, match=message):
            dfn.fit(*given)


def test_a_head_that_passes_no_gradient_is_an_error(shots):
    method = fsslab.segmenter("dfn", steps=1, **SMALL)
    method.network.hpn_learner.decoder2[2].weight.zero_()
    with pytest.raises(InputError, match="No gradient"):
        method.fit(shots[0][:1], shots[1][:1])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dnf", {}, "Choose from: auto, dfn"),
        ("dfn", {"stesp": 3}, "options here are: .*steps"),
        ("dfn", {"lr": -1}, "positive"),
        ("dfn", {"checkpoint": BUNDLED / "hsnet.safetensors"}, "no adapters"),
        ("hsnet", {"checkpoint": BUNDLED / "dfn.safetensors"}, "trained with adapters"),
        ("hsnet", {"backbone": "resnet18.a1_in1k"}, "trained on the backbone 'resnet50.tv_in1k'"),
        ("hsnet", {"checkpoint": "nowhere.pt"}, "no checkpoint at nowhere.pt"),
        ("hsnet", {"checkpoint": __file__}, "not a readable checkpoint"),
        ("hsnet", {"image_size": 5000}, "from 32 to 1024"),
        ("hsnet", {"device": "abacus"}, "not available"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(InputError, match=message):
        fsslab.segmenter(name, **options)


def test_a_published_head_on_the_wrong_backbone_is_refused(tmp_path):
    torch.save(fsslab.segmenter("hsnet").network.state_dict(), tmp_path / "best_model.pt")
    with pytest.raises(InputError, match=r"does not fit HSNet on resnet18.*encoder_layer2"):
        fsslab.segmenter("hsnet", checkpoint=tmp_path / "best_model.pt", backbone="resnet18.a1_in1k")


def test_loading_a_checkpoint_runs_none_of_its_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"weight": Touch()}, tmp_path / "best_model.pt")
    with pytest.raises(InputError, match="more than weights"):
        fsslab.segmenter("hsnet", checkpoint=tmp_path / "best_model.pt")
    assert not (tmp_path / "touched").exists()
