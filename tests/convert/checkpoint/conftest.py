import shutil

import pytest

from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """`fresh(family)` gives a private copy of a tiny checkpoint."""
    originals = {}

    def copy(family="t5"):
        if family not in originals:
            originals[family] = make_checkpoint(tmp_path_factory.mktemp("original"), family)
        return shutil.copytree(originals[family], tmp_path_factory.mktemp("copy") / family)

    return copy
