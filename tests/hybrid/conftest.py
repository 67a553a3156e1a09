import functools

import pytest


@pytest.fixture(scope="session")
def hybrids(tmp_path_factory):
    """Maps the name of a tiny hybrid to its folder, making it on first use."""
    from tests.hybrid.models import save_hybrid

    root = tmp_path_factory.mktemp("hybrids")
    return functools.cache(lambda name: str(save_hybrid(name, root / name)))
