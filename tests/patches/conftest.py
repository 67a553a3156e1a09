import pytest

from tests.patches.formats import MARKERS
from tests.patches.front_end import FrontEnd
from tests.support.models import make_tokenizer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front_end")
    front_end = FrontEnd(folder, make_tokenizer(markers=MARKERS))
    yield front_end
    front_end.close()
