import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fsslab
from fsslab.storage import file_hashes
from fsslab.storage.cache_keys import UnhashableError, create_cache_key
from fsslab.storage.package_syntax import PACKAGE_DIRECTORY

SOURCE = """
import abc, dataclasses, enum, functools, logging, typing
import numpy as np
import torch

THRESHOLD = 120
UNUSED = 1
LOGGER = logging.getLogger("method")

class Channel(enum.Enum):
    RED = 0

class Bounds(typing.NamedTuple):
    low: int = 3

@functools.cache
def get_offset(scale=2):
    return scale * 5

class Base(abc.ABC):
    gain = 1.0

@dataclasses.dataclass
class Method(Base):
    names: frozenset = frozenset({"a", "b", "c"})

    @property
    def margin(self):
        return 7

    @torch.no_grad()
    def fit(self, images, masks):
        #fit
        class Predictor:
            #predictor
            def predict(self, image):
                LOGGER.debug("predicting")
                return np.abs(image[..., Channel.RED.value]) > THRESHOLD + get_offset() + Bounds().low
        return Predictor()
"""


def create_source_key(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return create_cache_key(namespace["Method"]())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("120", "121"), ("> THRESHOLD", "< THRESHOLD"), ("scale=2", "scale=3"), ("* 5", "* 6"), ("1.0", "2.0")],
        *[("return 7", "return 8"), ("RED = 0", "RED = 1"), ("int = 3", "int = 4"), ("np.abs", "np.sign")],
    ],
)
def test_an_edit_of_any_code_that_a_method_reaches_changes_its_key(old, new):
    assert create_source_key(SOURCE.replace(old, new)) != create_source_key(SOURCE)


def test_comments_docstrings_and_unused_globals_do_not_change_a_key():
    source = SOURCE.replace("#fit", '"""Fit."""').replace("#predictor", '"""Predict."""').replace("UNUSED = 1", "")
    assert create_source_key("# A comment.\n\n" + source) == create_source_key(SOURCE)


def test_a_key_is_the_same_in_another_process():
    code = f"{SOURCE}\nfrom fsslab.storage.cache_keys import create_cache_key\nprint(create_cache_key(Method()))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert output.strip() == create_source_key(SOURCE)


@pytest.mark.parametrize(
    "source",
    [
        "import user_helpers\nclass Method:\n def fit(self): return user_helpers.get_threshold()",
        "class Method:\n def fit(self):\n  from user_helpers import get_threshold\n  return get_threshold()",
    ],
)
def test_a_key_covers_the_names_that_are_used_from_a_users_module(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for threshold, unused in [(1, 1), (1, 22), (333, 22)]:
        (tmp_path / "user_helpers.py").write_text(f"UNUSED = {unused}\ndef get_threshold(): return {threshold}")
        keys.append(create_source_key(source))
        del sys.modules["user_helpers"]
    assert keys[0] == keys[1] != keys[2]


def test_values_that_print_alike_have_different_keys():
    arrays = [np.zeros(2000), np.eye(1, 2000, 1000)[0], np.zeros(2000, np.int64), np.zeros((2, 1000))]
    tensors = [torch.tensor(1.0, dtype=torch.float64), torch.tensor(1 + 1e-12, dtype=torch.float64)]
    modules = [nn.Identity(), nn.Identity(), nn.Identity().eval()]
    modules[1].scale = 2
    values = [*arrays, *tensors, *modules, 1, 1.0, True, "1", [1], (1,), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert len({create_cache_key(value) for value in values}) == len(values)


@pytest.mark.parametrize("convert", [str, lambda path: path, lambda path: path.parent])
def test_a_key_covers_the_content_of_a_named_file(convert, data_directory):
    path = data_directory / "weights.bin"
    path.write_bytes(b"1")
    key = create_cache_key(convert(path))
    path.write_bytes(b"2")
    assert create_cache_key(convert(path)) != key


def test_a_cached_file_hash_notices_an_edit_that_keeps_size_and_modification_time(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(file_hashes, "_TIMESTAMP_RESOLUTION_NS", 0)
    paths = [tmp_path / "first", tmp_path / "second"]
    for index, path in enumerate(paths):
        path.write_text(str(index))
        os.utime(path, (1, 1))
    initial_hash = file_hashes.hash_files(paths[:1])
    paths[1].replace(paths[0])
    assert file_hashes.hash_files(paths[:1]) != initial_hash


def test_a_generator_cannot_be_hashed():
    with pytest.raises(UnhashableError, match="generator"):
        create_cache_key({"values": (value for value in range(3))})


@pytest.mark.parametrize("name", ["auto", "dfn", "panet"])
def test_using_a_segmenter_does_not_change_its_key(name, shots):
    (image, query, *_), (mask, *_) = shots
    method = fsslab.segmenter(name, image_size=70, **{"steps": 1} if name == "dfn" else {})
    key = create_cache_key(method)
    method.fit([image], [mask]).predict(query)
    assert create_cache_key(method) == key


def test_only_the_syntax_of_imported_fsslab_modules_is_in_a_key(tmp_path):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "fsslab", ignore=shutil.ignore_patterns("weights"))
    code = "from fsslab.storage.package_syntax import *; print(hash_package_modules(['fsslab.classification.pa']))"

    def hash_after_appending(text, *names):
        for name in names:
            (package / name).write_text((package / name).read_text() + text)
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)

    initial_hash = hash_after_appending("VALUE = 1\n", "viz/plots.py", "segmentation/hsnet.py")
    hash_after_comments = hash_after_appending('# A comment.\n"""A docstring."""\n', "optim/descent.py")
    assert hash_after_comments == initial_hash == hash_after_appending("VALUE = 2\n", "segmentation/hsnet.py")
    assert hash_after_appending("VALUE = 1\n", "optim/descent.py") != initial_hash
