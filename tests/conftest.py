"""Settings and fixtures for every test."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support import tiers

# Read by torch when it is imported. The xdist workers already keep the cores busy.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before seq2onnx
if "torch" in sys.modules:
    sys.modules["torch"].set_num_threads(1)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

SHARED_VARIABLE = "SEQ2ONNX_TEST_FOLDER"

if tiers.TIER == 1:
    tiers.cut_off_external_services()
    collect_ignore = ["test_ray.py"]  # it imports Ray


def pytest_configure(config):
    """The main process makes one folder for the run; its workers find it in the environment."""
    if not hasattr(config, "workerinput"):
        folder = os.environ[SHARED_VARIABLE] = tempfile.mkdtemp(prefix="seq2onnx-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["SEQ2ONNX_CACHE"] = str(Path(os.environ[SHARED_VARIABLE], "cache"))


def pytest_collection_modifyitems(config, items):
    if tiers.TIER:
        config.hook.pytest_deselected(items=[item for item in items if tiers.tier_of(item) != tiers.TIER])
        items[:] = [item for item in items if tiers.tier_of(item) == tiers.TIER]


def fail_if_the_hub_was_asked(report):
    if tiers.hub_requests:
        report.outcome = "failed"
        report.longrepr = f"The Hub was asked for {tiers.hub_requests[0]}. {tiers.REMEDY}"
        tiers.hub_requests.clear()
    return report


def fail_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_the_hub_was_asked(fail_if_skipped_in_ci((yield)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_the_hub_was_asked(fail_if_skipped_in_ci((yield)))


@pytest.fixture(scope="session")
def external():
    """A fixture that asks for this one puts every test that uses it in the second tier."""


@pytest.fixture(scope="session")
def exported():
    """`exported(model, precision="fp32", **options)` gives a folder that all workers share: only read it."""

    def export_once(model, precision="fp32", **options):
        import seq2onnx

        precisions = [precision] if isinstance(precision, str) else list(precision)
        key = repr((str(model), precisions, sorted(options.items())))
        folder = Path(os.environ[SHARED_VARIABLE], hashlib.sha256(key.encode()).hexdigest()[:16])
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                seq2onnx.export(model, folder, precisions, **options)
        return folder

    return export_once
