import pytest

from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("verify") / "t5")


@pytest.fixture(scope="session")
def sound(source, exported):
    """Every kind of graph in every precision."""
    return exported(source, ["fp32", "fp16", "int8", "int4"], single_file=True)
