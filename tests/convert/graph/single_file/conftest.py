from functools import cache

import pytest

from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` gives a checkpoint folder to read."""
    return cache(lambda family, **config: make_checkpoint(tmp_path_factory.mktemp(family), family, **config))
