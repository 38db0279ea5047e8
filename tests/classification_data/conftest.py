import pytest

from fsslab.data.classification import find_loader
from fsslab.errors import call_with_options


@pytest.fixture
def load():
    return lambda root, **options: call_with_options(find_loader(root), options, root)


@pytest.fixture
def sample(shared):
    return shared / "data" / "classification"
