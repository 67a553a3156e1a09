import pytest

from tests.null_gpu.build import why_unavailable


@pytest.fixture(autouse=True, scope="session")
def _needs_a_compiler():
    if why := why_unavailable():
        pytest.skip(why)
