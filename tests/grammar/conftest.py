import pytest

from tests.support.engine import Engine


@pytest.fixture(scope="session")
def thinking(models):
    return dict(tokenizer=models("thinking"), reasoning_parser="deepseek_r1")


@pytest.fixture(scope="session")
def oracle(models, thinking):
    """With a reasoning parser, a prompt's last marker says if a grammar applies yet."""
    with Engine(models("dense"), overlay="0", **thinking) as engine:
        yield engine
