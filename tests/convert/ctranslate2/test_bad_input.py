"""What cannot be imported is refused by name, and damage never gives anything but a clear error."""

import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ctranslate2.specs import Activation, TransformerDecoderModelSpec, TransformerDecoderSpec
from hypothesis import given, settings
from hypothesis import strategies as st

import seq2onnx
from seq2onnx.convert.ctranslate2 import ImportedModel
from seq2onnx.convert.spec import named_tensors
from seq2onnx.errors import CheckpointError, HubError, Seq2OnnxError, TokenizerError
from seq2onnx.sources.hub import locate
from tests.support.ctranslate2_models import HEADS, INNER, LETTERS, WIDTH, argos_package, opennmt_spec, save
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import write_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return argos_package(tmp_path_factory.mktemp("argos") / "en_de", quantization="int8")


@pytest.fixture
def package(unpacked, tmp_path):
    return Path(shutil.copytree(unpacked, tmp_path / "en_de"))


def refused(model, message, error=CheckpointError, **options):
    with pytest.raises(error, match=message):
        seq2onnx.export(model, model.with_name("export"), **options)
    assert not model.with_name("export").exists()


def zipped(folder, path, root="en_de/", method=zipfile.ZIP_DEFLATED, **more):
    files = {
        file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()
    }
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in ({name: file.read_bytes() for name, file in files.items()} | more).items():
            archive.writestr(zipfile.ZipInfo(root + name), content, method)
    return path


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ({"with_relative_position": True}, "Shaw's relative positions"),
        ({"multi_query_attention": True}, "multi-query attention"),
        ({"num_source_embeddings": 2}, "source features"),
        ({"activation": Activation.Tanh}, "the activation tanh"),
    ],
)
def test_a_variant_is_refused_by_name(architecture, name, tmp_path):
    refused(save(opennmt_spec(LETTERS, LETTERS, **architecture), tmp_path / "ct2"), f"uses {name}, which")


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ({"rotary_dim": 4}, "rotary positions"),
        ({"alibi": True}, "ALiBi"),
        ({"sliding_window": 8}, "sliding-window attention"),
    ],
)
def test_a_decoders_variant_is_refused_by_name(architecture, name, tmp_path):
    spec = opennmt_spec(LETTERS, LETTERS, decoder=TransformerDecoderSpec(2, HEADS, **architecture))
    refused(save(spec, tmp_path / "ct2"), f"uses {name}, which")


def test_awq_is_refused_by_name(tmp_path):
    spec = opennmt_spec(LETTERS, LETTERS)
    linear = spec.decoder.layer[0].ffn.linear_0
    linear.weight = np.zeros((WIDTH, INNER // 8), np.int32)  # eight weights in each
    linear.weight_scale, linear.weight_zero = np.ones((1, INNER), np.float16), linear.weight[:1]
    refused(save(spec, tmp_path / "ct2"), "uses AWQ quantization, which")


def test_an_unknown_variable_is_never_ignored(tmp_path):
    spec = opennmt_spec(LETTERS, LETTERS)
    spec.decoder.final_logit_softcapping = np.float32(30)
    refused(save(spec, tmp_path / "ct2"), "the variable 'decoder/final_logit_softcapping'")


def test_a_decoder_only_model_is_refused(tmp_path):
    name = TransformerDecoderModelSpec.from_config(1, 1).name.encode()
    (tmp_path / "model.bin").write_bytes(struct.pack(f"<IH{len(name)}sxI", 6, len(name) + 1, name, 7))
    refused(tmp_path, "TransformerDecoderSpec.*Only an encoder-decoder")


def test_moses_bpe_is_refused_by_name(package):
    (package / "sentencepiece.model").rename(package / "bpe.model")
    refused(zipped(package, package.with_suffix(".argosmodel")), r"Moses BPE \(bpe.model\)", TokenizerError)
    (package / "model/source.bpe").write_text("#version: 0.2\nt h\n")
    refused(package / "model", r"Moses BPE \(source.bpe\)", TokenizerError)


def test_a_tokenizer_that_is_not_the_models_is_refused(package, tmp_path):
    write_tokenizer(tmp_path / "t5", "t5")
    refused(
        package, "not this model's: the model's token 0 is '<unk>'", TokenizerError, tokenizer=tmp_path / "t5"
    )
    (tmp_path / "empty").mkdir()
    refused(package, "empty has no tokenizer", TokenizerError, tokenizer=tmp_path / "empty")
    for name in ("en.model", "de.model"):
        shutil.copy(package / "sentencepiece.model", package / "model" / name)
    refused(package / "model", "several SentencePiece models: de.model, en.model", TokenizerError)


def test_tokens_between_spaces_get_no_text_model(package):
    refused(package / "model", "only a list of tokens", TokenizerError, with_tokenizer=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model/model.bin", b"PK\3\4", "binary version is 67324752"),
        ("model/model.bin", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model/config.json", b'{"model_type": "t5"}', "config.json in .* is not CTranslate2's"),
        ("model/shared_vocabulary.json", b'["<unk>", "a"]', "has 2 tokens, but the model has 162"),
        ("model/shared_vocabulary.json", b'{"a": 1}', "shared_vocabulary.json in .* cannot be read"),
        ("metadata.json", b'{"from_code": ["en"]}', r"metadata.json in .* is not valid .*from_code"),
        ("metadata.json", b'{"target_prefix": "__xx__"}', "lacks '__xx__'"),
        ("sentencepiece.model", b"pieces", "tokenizer in .*en_de cannot be used"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, package):
    (package / name).write_bytes(content)
    refused(package, message, Seq2OnnxError)


def test_a_missing_package_is_not_looked_for_on_the_hub():
    with pytest.raises(HubError, match=r"There is no file en_de\.argosmodel"):
        seq2onnx.load("en_de.argosmodel")


def test_no_path_in_an_archive_is_written(unpacked, tmp_path, monkeypatch):
    scratch = tmp_path / "deep/in/here"
    scratch.mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    for root in ("../../", f"{tmp_path}/outside/", "..\\..\\", ""):
        path = zipped(unpacked, tmp_path / "a.argosmodel", root, **{"../stanza/x": b"x"})
        imported = ImportedModel(locate(path))
        written = [file for file in tmp_path.rglob("*") if file.is_file() and file != path]
        assert imported.file.path in written
        assert {file.parent.parent for file in written} == {scratch}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model/model.bin": bytes(1 << 23)}, "would unpack to 8,388,608 bytes"),
        ({"method": zipfile.ZIP_BZIP2}, "another method than deflate"),
        ({"again/model/model.bin": b"x"}, "must hold one model/model.bin"),
    ],
    ids=["bomb", "bzip2", "two models"],
)
def test_a_hostile_archive_is_refused(options, message, unpacked, tmp_path):
    refused(zipped(unpacked, tmp_path / "a.argosmodel", **options), message)


def test_a_changed_package_is_imported_again(package):
    path = package.with_suffix(".ARGOSMODEL")
    for code in ("de", "fra"):
        patch_json(package / "metadata.json", to_code=code)
        assert seq2onnx.load(zipped(package, path)).runner.tokenizer.config.values["target_lang"] == code


# Each is a place, as a share of the places that describe the data, and the bytes to put there.
_EDITS = st.lists(
    st.tuples(
        st.floats(0, 1, exclude_max=True),
        st.binary(min_size=1, max_size=4)
        | st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b""]),
    ),
    min_size=1,
    max_size=3,
)


def assert_survives_damage(path, model, places):
    """Overwrite or cut a file at some of these places. It is read whole or refused, in little memory."""
    intact, outcomes = path.read_bytes(), set()

    @settings(max_examples=120)
    @given(_EDITS)
    def check(edits):
        content = bytearray(intact)
        for share, new in edits:
            start = places[int(share * len(places))]
            content[start : start + len(new) if new else None] = new
        path.unlink()  # an earlier example may still map it
        path.write_bytes(content)
        tracemalloc.start()
        try:
            with np.errstate(all="ignore"):
                for _, tensor in named_tensors(ImportedModel(locate(model)).spec):
                    assert tensor.read().shape == tensor.shape
            outcomes.add("read")
        except Seq2OnnxError:
            outcomes.add("refused")
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 16 << 20

    check()
    assert outcomes == {"read", "refused"}


def test_any_damage_to_model_bin_gives_a_clear_error(package):
    path = package / "model/model.bin"
    content, names = path.read_bytes(), ImportedModel(locate(package)).file.variables
    ends = [content.index(f"{name}\0".encode()) + len(name) for name in names]
    assert_survives_damage(path, package, [*range(40), *(end + at for end in ends for at in range(-3, 18))])


def test_any_damage_to_an_archive_gives_a_clear_error(unpacked, tmp_path):
    path = zipped(unpacked, tmp_path / "a.argosmodel")
    with zipfile.ZipFile(path) as archive:
        headers = [entry.header_offset + at for entry in archive.infolist() for at in range(80)]
        assert_survives_damage(path, path, [*headers, *range(archive.start_dir, path.stat().st_size)])
