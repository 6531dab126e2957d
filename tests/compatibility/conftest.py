import pytest

from tests.compatibility.releases import RECIPE


@pytest.fixture(scope="package")
def checkpoint(checkpoint_of):
    return checkpoint_of(RECIPE)
