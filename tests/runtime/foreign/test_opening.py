"""Finding the right files, on disk and on the Hub, and refusing the wrong ones."""

import shutil
import subprocess
import sys

import pytest

import seq2onnx
from seq2onnx.errors import FolderError, HubError, Seq2OnnxWarning, TokenizerError
from seq2onnx.runtime.foreign.engine import ForeignEngine
from tests.support import other_exports as made
from tests.support.fake_hub import FakeHub
from tests.support.specs import edit_json

pytestmark = pytest.mark.filterwarnings("ignore:.*has no cache")

IDS, STATES, CACHE = ["b", "n"], ["b", "n", 8], ["b", 2, "t", 4]
PAST = {
    f"past_key_values.0.{side}.{part}": CACHE for side in ("decoder", "encoder") for part in ("key", "value")
}


def used(model):
    return [graph.name for graph in model.runner.engine.plan.graphs]


def output(model):
    return model.generate("the house is small", min_new_tokens=8, max_new_tokens=8).token_ids


@pytest.fixture(scope="module")
def right():
    return output(seq2onnx.load(made.optimum("t5", "cached")))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("SEQ2ONNX_CACHE", str(tmp_path / "our-cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(*folders):
        files = {
            p.relative_to(f).as_posix(): p.read_bytes() for f in folders for p in f.rglob("*") if p.is_file()
        }
        server.publish("org/model", files)

    server.publish_folders = publish
    server.graphs = lambda: sorted(name for name in server.downloads if ".onnx" in name)
    yield server
    server.shutdown()
    server.server_close()


def test_misleading_names_change_nothing(tmp_path, right):
    folder = made.copy_of(made.split("t5"), tmp_path / "m")
    names = {
        "encoder_model": "decoder_model_merged_q4",
        "decoder_model": "b",
        "decoder_with_past_model": "encoder_fp16",
    }
    for old, new in names.items():
        (folder / f"{old}.onnx").rename(folder / f"{new}.ONNX")
    model = seq2onnx.load(folder, "fp32")
    assert used(model) == [f"{name}.ONNX" for name in names.values()]
    assert output(model) == right


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("onnx", ["encoder_model", "decoder_model_merged"]),
        ("onnx/encoder_model_fp16.onnx", ["encoder_model_fp16", "decoder_model_merged_fp16"]),
        (
            "onnx/decoder_with_past_model_quantized.onnx",
            [f"{n}_model_quantized" for n in ("encoder", "decoder", "decoder_with_past")],
        ),
    ],
)
def test_a_file_or_subfolder_brings_its_partners_and_the_settings_above_it(path, names):
    model = seq2onnx.load(made.for_transformers_js("t5") / path)
    assert used(model) == [f"onnx/{name}.onnx" for name in names]
    assert len(output(model)) == 8


def test_an_absent_precision_is_refused():
    with pytest.raises(FolderError, match="holds fp16, fp32, int8, not int4"):
        seq2onnx.load(made.for_transformers_js("t5"), "int4")


def test_our_portable_graphs_run_without_their_manifest(tmp_path, exported):
    ours = exported(made.checkpoint("t5"), ["fp32", "int8", "fp16", "int4"])
    folder = made.copy_of(ours, tmp_path / "m", without=["seq2onnx.json"])
    for precision, suffix in (("int4", "_q4"), ("fp16", "_fp16"), ("int8", "_quantized"), (None, "")):
        model = seq2onnx.load(folder, precision)
        assert used(model) == [f"onnx/encoder_model{suffix}.onnx", f"onnx/decoder_model_merged{suffix}.onnx"]
    assert output(model) == output(seq2onnx.load(ours))


def test_a_cacheless_export_comes_with_a_note():
    with pytest.warns(Seq2OnnxWarning, match="has no cache, so it is slow"):
        seq2onnx.load(made.optimum("t5", "cacheless"))


def test_two_models_in_one_folder_are_not_mixed(tmp_path, right):
    folder = made.copy_of(made.fast_t5("t5"), tmp_path / "models")
    for path in list(folder.iterdir()):
        shutil.copyfile(path, folder / path.name.replace("tiny", "other"))
    with pytest.warns(Seq2OnnxWarning, match="several models"):
        seq2onnx.load(folder, tokenizer=made.checkpoint("t5"))
    model = seq2onnx.load(folder / "tiny-decoder.onnx", tokenizer=made.checkpoint("t5"))
    assert used(model) == ["tiny-encoder.onnx", "tiny-init-decoder.onnx", "tiny-decoder.onnx"]
    assert output(model) == right


def test_a_missing_config_or_tokenizer_names_the_option(tmp_path, right):
    with pytest.raises(FolderError, match=r"no config\.json.*--tokenizer"):
        seq2onnx.load(made.fast_t5("t5"))
    folder = made.copy_of(made.optimum("t5", "cached"), tmp_path / "m", without=["*token*", "*.model"])
    with pytest.raises(TokenizerError, match=r"no tokenizer.*--tokenizer"):
        seq2onnx.load(folder)
    assert output(seq2onnx.load(folder, tokenizer=made.checkpoint("t5"))) == right


@pytest.mark.parametrize(
    ("precision", "suffix"), [(None, ""), ("fp32", ""), ("int8", "_quantized"), ("fp16", "_fp16")]
)
def test_only_the_needed_graphs_are_downloaded(hub, precision, suffix):
    hub.publish_folders(made.for_transformers_js("t5"))
    assert len(output(seq2onnx.load("org/model", precision))) == 8
    assert hub.graphs() == [f"onnx/decoder_model_merged{suffix}.onnx", f"onnx/encoder_model{suffix}.onnx"]


def test_one_file_on_the_hub_can_be_named(hub, right):
    hub.publish_folders(made.optimum("t5", "monolith"), made.optimum("t5", "cached"))
    assert output(seq2onnx.load("org/model/model.onnx")) == right
    assert hub.graphs() == ["model.onnx"]
    with pytest.raises(HubError, match=r"no file other\.onnx\. Its ONNX files are: decoder_model"):
        seq2onnx.load("org/model/other.onnx")


def test_external_data_loads_from_the_hubs_cache(hub, tmp_path, right):
    hub.publish_folders(made.with_external_data("t5"))
    assert output(seq2onnx.load("org/model")) == right
    (snapshot,) = (tmp_path / "hub-cache").glob("*/snapshots/*")
    assert output(seq2onnx.load(snapshot)) == right


def test_a_repository_with_a_checkpoint_keeps_using_it(hub, right):
    hub.publish_folders(made.for_transformers_js("t5"), made.checkpoint("t5"))
    model = seq2onnx.load("org/model")
    assert not isinstance(model.runner.engine, ForeignEngine)
    assert output(model) == right
    assert hub.graphs() == []


def test_running_imports_no_onnx_library():
    code = "import sys, seq2onnx; seq2onnx.load(sys.argv[1]).generate('a'); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code, made.frozen("t5")], capture_output=True, text=True, check=True
    )
    assert not {"onnx", "onnx_ir", "torch", "transformers"} & set(result.stdout.split())


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        ("mt5", {}, "not tied"),
        ("t5", {"scale_decoder_outputs": False}, "not tied"),
        ("marian", {}, "adds a bias"),
        ("t5", {"vocab_size": 32128}, "vocabulary of 32128"),
    ],
)
def test_a_lost_head_is_refused_with_the_reason(tmp_path, model, changes, reason):
    folder = made.copy_of(made.optimum(model, "headless"), tmp_path / "m")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FolderError, match=f"no output head.*{reason}.*seq2onnx export"):
        seq2onnx.load(folder)


@pytest.mark.parametrize(
    ("fault", "message"), [("constant shape", "fixed inside"), ("sees the future", "wrong results")]
)
def test_a_graph_that_is_frozen_inside_is_refused(fault, message):
    with pytest.raises(FolderError, match=message):
        seq2onnx.load(made.frozen("t5", fault))


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"pixel_values": ["b", 3, 9, 9]}, {"logits": IDS}, "not an encoder-decoder.*pixel_values"),
        ({"input_ids": IDS, "attention_mask": IDS}, {"last_hidden_state": STATES}, "not an encoder-decoder"),
        ({"input_ids": IDS, "past_key_values.0.key": CACHE}, {"logits": STATES}, "decoder-only"),
        ({"input_ids": IDS, "decoder_input_ids": IDS, **PAST}, {"logits": STATES}, "cross-attention weights"),
        ({"input_ids": IDS, "num_beams": [1]}, {"sequences": IDS}, "whole decoding loop"),
        ({"input_ids": IDS, "encoder_hidden_states": STATES}, {"logits": STATES}, "no encoder beside it"),
    ],
)
def test_graphs_that_cannot_generate_are_explained(tmp_path, inputs, outputs, message):
    path = made.write_signature(tmp_path / "decoder_model_merged.onnx", inputs, outputs)
    for model in (path, tmp_path):
        with pytest.raises(FolderError, match=message):
            seq2onnx.load(model)


def test_a_missing_first_decoder_or_file_is_named(tmp_path):
    folder = made.copy_of(made.split("t5"), tmp_path / "m", without=["decoder_model.onnx"])
    with pytest.raises(FolderError, match="Copy the decoder for the first step"):
        seq2onnx.load(folder)
    with pytest.raises(HubError, match="There is no file"):
        seq2onnx.load(str(folder / "decoder_model.onnx"))


def test_a_damaged_file_is_named_whether_or_not_another_can_replace_it(tmp_path, right):
    folder = made.copy_of(made.optimum("t5", "cached"), tmp_path / "m")
    for name in ("decoder_model_merged.onnx", "encoder_model.onnx"):
        (folder / name).write_bytes((folder / name).read_bytes()[:5000])
        if "merged" in name:
            with pytest.warns(Seq2OnnxWarning, match=r"merged\.onnx is cut short"):
                assert output(seq2onnx.load(folder)) == right
    with pytest.raises(FolderError, match=r"encoder_model\.onnx is cut short"):
        seq2onnx.load(folder)


@pytest.mark.parametrize("how", ["relative", "absolute", "backslashes", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, how):
    folder = made.copy_of(made.with_external_data("t5"), tmp_path / "m")
    graph = folder / "onnx/encoder_model.onnx"
    outside = (folder / "onnx/encoder_model.onnx_data").rename(tmp_path / "weights")
    if how == "link":
        (folder / "onnx/encoder_model.onnx_data").symlink_to(outside)
    else:
        locations = {"relative": "../../weights", "absolute": str(outside), "backslashes": r"..\..\weights"}
        made.move_external_data(graph, locations[how])
    with pytest.raises(FolderError, match="outside its folder"):
        seq2onnx.load(folder)


def test_missing_or_short_external_data_is_named(tmp_path):
    folder = made.copy_of(made.with_external_data("t5"), tmp_path / "m")
    data = folder / "onnx/encoder_model.onnx_data"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(FolderError, match=r"encoder_model\.onnx_data is cut short"):
        seq2onnx.load(folder)
    data.unlink()
    with pytest.raises(FolderError, match=r"encoder_model\.onnx_data, which is missing"):
        seq2onnx.load(folder)
