"""The kernels trust what they are given, so nothing that a folder says may reach them unchecked."""

import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import seq2onnx
from seq2onnx.errors import FolderError, Seq2OnnxError
from seq2onnx.formats.manifest import FileRecord, Manifest
from seq2onnx.runtime.engines import open_native
from seq2onnx.runtime.protocol import ALL_LOGITS, Need
from tests.support import tiny

JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    16,
    10**6,
    2**31,
    2**47,
    2**64,
    0.5,
    float("nan"),
    "",
    "int8",
    "uint8",
    "decoder",
    [],
    [1],
    {},
]
REMOVED, NUDGED, SWAPPED = "removed", "nudged", "swapped"


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def damage(fields, random):
    found = places(fields)
    container, key = random.choice(found)
    change = random.choice([REMOVED, NUDGED, NUDGED, SWAPPED, SWAPPED, None])
    if change == REMOVED:
        del container[key]
    elif change == NUDGED and type(container[key]) is int:
        container[key] += random.choice([-1, 1, container[key], -container[key] // 2])
    elif change == SWAPPED:  # for a value that is right somewhere else
        container[key] = json.loads(
            json.dumps(random.choice([each[key] for each, name in found if name == key]))
        )
    else:
        container[key] = random.choice(JUNK)


@pytest.mark.parametrize(
    ("family", "precision", "name"),
    [
        ("t5", "int8", "seq2onnx.json"),
        ("t5", "int8", "onnx/layout_quantized.json"),
        ("bart", "fp32", "onnx/layout.json"),
        ("longt5_tglobal", "fp32", "onnx/layout.json"),
        ("t5gemma2", "int8", "onnx/layout_quantized.json"),
    ],
)
def test_a_damaged_description_gets_a_clear_error_or_runs_safely(tmp_path, family, precision, name):
    folder = shutil.copytree(tiny.export(family), tmp_path / "copy")
    original, manifest, refused = (folder / name).read_text(), Manifest.read(folder), []

    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def check(random):
        damage(fields := json.loads(original), random)
        (folder / name).write_text(json.dumps(fields))
        if name in manifest.files:  # or else its hash would refuse it unread
            replace(manifest, files=manifest.files | {name: FileRecord.of(folder / name)}).write(folder)
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                seq2onnx.load(folder, precision).generate(
                    tiny.random_ids(0, 3, 21), max_new_tokens=3, num_beams=2
                )
        except Seq2OnnxError as error:
            refused.append(error)

    check()
    assert len(refused) > 25


def test_weights_past_the_end_of_their_file_are_refused(tmp_path):
    folder = shutil.copytree(tiny.export("t5"), tmp_path / "copy")
    (folder / "onnx/encoder_model.onnx_data").write_bytes(bytes(100))
    with pytest.raises(FolderError, match="past the end of encoder_model"):
        open_native(folder, Manifest.read(folder), "fp32", 1)


@pytest.mark.parametrize("token", [-1, 10**6])
def test_no_id_outside_the_vocabulary_reaches_the_kernels(token):
    batch = seq2onnx.load(tiny.export("t5")).runner.engine.open(1)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        batch.add([[5, token]])
    batch.add([[5]])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        batch.step(np.array([[token]]), ALL_LOGITS)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        batch.step(np.array([[5]]), Need(1, named=np.array([[10**6]])))
