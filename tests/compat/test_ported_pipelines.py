"""Scripts that reach into a pipeline: its tokenizer, its model, its pickle, and LangChain's wrapper."""

import pickle
import shutil
import sys

import pytest
import transformers
from langchain_huggingface import HuggingFacePipeline

import seq2onnx
from seq2onnx.errors import OptionError, Seq2OnnxWarning, TokenizerError
from seq2onnx.tokenizer.config import FILE_NAMES
from tests.support import tiny

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*cut at the length limit"),
    pytest.mark.filterwarnings("ignore:This model has several target languages"),
]

TEXTS = ["the house is small and the garden is large", "it is raining in the town"]
TASK, SHORT = "text2text-generation", {"max_new_tokens": 10}


def both(source, task=TASK, **arguments):
    return [each.pipeline(task, str(source), **SHORT, **arguments) for each in (transformers, seq2onnx)]


def same_ids(pipelines, **arguments):
    """Compares ids, since the text of a random model hides many differences."""
    expected, found = (
        [next(iter(result.values())).tolist() for result in each(TEXTS, return_tensors=True, **arguments)]
        for each in pipelines
    )
    assert found == expected
    return found


def set_on(path, value):
    def change(pipe):
        *owners, name = path.split(".")
        for owner in owners:
            pipe = getattr(pipe, owner)
        setattr(pipe, name, value)

    return change


def truncate_left(pipe):
    pipe.tokenizer.model_max_length, pipe.tokenizer.truncation_side = 5, "left"


def replace_the_tokenizer(pipe):
    pipe.tokenizer = transformers.AutoTokenizer.from_pretrained(pipe.model.name_or_path, src_lang="deu_Latn")


CHANGES = {
    "src_lang": ("nllb", set_on("tokenizer.src_lang", "fra_Latn")),
    "slow src_lang": ("m2m100", set_on("tokenizer.src_lang", "fr")),
    "model_max_length": ("t5", set_on("tokenizer.model_max_length", 5)),
    "truncation_side": ("bart", truncate_left),
    "added token": ("t5", lambda pipe: pipe.tokenizer.add_tokens(["garden is"])),
    "another tokenizer": ("nllb", replace_the_tokenizer),
    "the model's setting": ("t5", set_on("model.generation_config.no_repeat_ngram_size", 1)),
    "its own setting": ("t5", set_on("generation_config.num_beams", 1)),
    "another config": ("t5", set_on("generation_config", transformers.GenerationConfig(max_new_tokens=3))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_applies_and_is_pickled(name):
    family, change = CHANGES[name]
    pipelines = both(
        tiny.checkpoint(family, vocab_size=420) if name == "added token" else tiny.checkpoint(family)
    )
    plain = same_ids(pipelines, truncation=True)
    for each in pipelines:
        change(each)
    assert same_ids(pipelines, truncation=True) != plain
    same_ids([pipelines[0], pickle.loads(pickle.dumps(pipelines[1]))], truncation=True)


def test_a_pipeline_shares_the_model_and_the_tokenizer_that_it_was_given():
    source, pipelines = tiny.checkpoint("nllb"), []
    for library in (transformers, seq2onnx):
        model = library.AutoModelForSeq2SeqLM.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        pipelines.append(library.pipeline(TASK, model, tokenizer=tokenizer, dtype=model.dtype, **SHORT))
        tokenizer.src_lang, model.generation_config.forced_bos_token_id = "fra_Latn", 9
        assert pipelines[-1].model is model
    assert same_ids(pipelines)[0][1] == 9
    same_ids([pipelines[0], pickle.loads(pickle.dumps(pipelines[1]))])


def test_a_calls_generation_config_replaces_the_pipelines():
    pipelines = both(tiny.checkpoint("t5"))
    same_ids(pipelines, generation_config=transformers.GenerationConfig(max_new_tokens=9))


@pytest.mark.parametrize("path", ["model.generation_config.num_beams", "model.config.num_beams"])
def test_a_change_that_a_pipeline_overrules_gets_a_warning(path):
    pipelines = both(tiny.checkpoint("t5"))
    for each in pipelines:
        set_on(path, 2)(each)
    with pytest.warns(Seq2OnnxWarning, match="num_beams. Set them on the pipeline's generation_config"):
        same_ids(pipelines)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_on("tokenizer.tgt_lang", "fra"), "tgt_lang 'fra' is not one of"),
        (set_on("tokenizer.split_special_tokens", True), "split_special_tokens"),
        (set_on("tokenizer.build_inputs_with_special_tokens", lambda ids, _: ids), "cannot be followed"),
    ],
)
def test_a_change_to_the_tokenizer_that_cannot_be_followed_is_refused(change, message):
    pipe = seq2onnx.pipeline(TASK, tiny.checkpoint("m2m100"))
    change(pipe)
    with pytest.raises(OptionError, match=message):
        pipe(TEXTS)


@pytest.mark.parametrize("family", ["t5", "byt5", "bart", "marian", "nllb", "plbart"])
def test_the_tokenizer_is_transformers_own(family):
    pipelines = both(tiny.checkpoint(family))
    theirs, ours = (each.tokenizer for each in pipelines)
    assert type(ours) is type(theirs) and ours.model_max_length == theirs.model_max_length
    assert ours(TEXTS, padding=True) == theirs(TEXTS, padding=True)
    assert ours.encode(TEXTS[0], max_length=4, truncation=True) == theirs.encode(
        TEXTS[0], max_length=4, truncation=True
    )
    ids = same_ids(pipelines)
    assert ours.batch_decode(ids) == theirs.batch_decode(ids) == list(map(ours.decode, ids))


@pytest.mark.parametrize("has_transformers", [True, False])
def test_the_released_arguments_of_encode_still_work(has_transformers, monkeypatch):
    pipe = seq2onnx.pipeline(TASK, tiny.checkpoint("nllb"))
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    own = pipe.model.model.tokenizer
    for arguments in (
        {},
        {"add_special_tokens": False},
        {"src_lang": "fra_Latn"},
        {"target": True, "tgt_lang": "deu_Latn"},
    ):
        assert pipe.tokenizer.encode(TEXTS[0], **arguments) == own.encode(TEXTS[0], **arguments)
    assert own.decode(own.encode(TEXTS[0])) == TEXTS[0]


def test_without_transformers_the_tokenizer_has_the_common_methods(monkeypatch):
    pipelines = both(tiny.checkpoint("nllb"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        theirs, ours = (each.tokenizer for each in pipelines)
    for tokenizer in (theirs, ours):
        tokenizer.src_lang, tokenizer.model_max_length = "fra_Latn", 7
    assert ours(TEXTS) == dict(theirs(TEXTS)) and ours(TEXTS[0]) == dict(theirs(TEXTS[0]))
    ids = same_ids([pipelines[0], pickle.loads(pickle.dumps(pipelines[1]))], truncation=True)
    assert (
        ours.batch_decode(ids) == theirs.batch_decode(ids) != ours.batch_decode(ids, skip_special_tokens=True)
    )
    for use in (
        lambda: ours.add_tokens,
        lambda: setattr(ours, "legacy", False),
        lambda: ours("a", padding=True),
    ):
        with pytest.raises((AttributeError, OptionError), match="pip install transformers"):
            use()


def test_a_checkpoint_without_a_tokenizer_takes_the_callers(tmp_path):
    source = shutil.copytree(
        tiny.checkpoint("t5"), tmp_path / "bare", ignore=shutil.ignore_patterns(*FILE_NAMES)
    )
    same_ids(both(source, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny.checkpoint("t5"))))


def test_a_marker_as_the_target_follows_a_starting_language(tmp_path):
    """The way that mREBEL extracts relations."""
    source = shutil.copytree(tiny.checkpoint("mbart50", vocab_size=420), tmp_path / "checkpoint")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<triplet>", "tp_XX"], special_tokens=True)
    tokenizer.save_pretrained(source)
    pipelines = both(source, "translation_xx_to_yy")
    for language in ("de_DE", "tp_XX"):
        start, marker = tokenizer.convert_tokens_to_ids([language, "<triplet>"])
        ids = same_ids(pipelines, decoder_start_token_id=start, src_lang="en_XX", tgt_lang="<triplet>")
        assert ids[0][:2] == [start, marker]
        assert "<triplet>" in pipelines[1].tokenizer.batch_decode(ids)[0]


def test_a_trimmed_export_refuses_the_original_tokenizer(exported):
    source = tiny.checkpoint("t5")
    folder = exported(source, trim_to_scripts="Greek", single_file=True)
    for tokenizer in (source, transformers.AutoTokenizer.from_pretrained(source)):
        with pytest.raises(TokenizerError, match="trimmed vocabulary"):
            seq2onnx.pipeline(TASK, folder, tokenizer=tokenizer)
    with pytest.raises(TokenizerError, match="trimmed vocabulary"):
        seq2onnx.load(folder / "model.onnx", tokenizer=source)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    same_ids([seq2onnx.pipeline(TASK, folder, tokenizer=each, **SHORT) for each in (None, own)])


@pytest.mark.parametrize("task", [TASK, "summarization", "translation"])
def test_langchain_wraps_a_pipeline(task):
    theirs, ours = (HuggingFacePipeline(pipeline=each) for each in both(tiny.checkpoint("bart"), task))
    assert ours.model_id == theirs.model_id
    assert ours.invoke(TEXTS[0]) == theirs.invoke(TEXTS[0]) != ""
    assert ours.batch(TEXTS * 3) == theirs.batch(TEXTS * 3)
    greedy = {"pipeline_kwargs": {"num_beams": 1}}
    assert "".join(ours.stream(TEXTS[0], **greedy)) == theirs.invoke(TEXTS[0], **greedy)
