import os
from functools import partial

import pytest

from tests.battery.cases import build


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives the case of a family and a layout's name."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "battery"
    root.mkdir(exist_ok=True)
    return partial(build, root)


@pytest.fixture
def case(request, built):
    return built(*request.param)
