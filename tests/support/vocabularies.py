"""Tiny tokenizers in each family's real file layout.

Special ids, as (pad, end) and what else matters:

    t5, t5v1_1, mt5, umt5, byt5, longt5_*, pegasus   (0, 1)
    madlad                                           (1, 2), tags <2de> <2en> <2fr> <2ja>
    bart, mbart, mbart50, m2m100, nllb               (1, 2), <s> is 0; the real language codes
    plbart                                           (1, 2), <s> is 0; codes java, python and en_XX
    blenderbot                                       (0, 2), <s> is 1
    t5gemma, t5gemma2                                (0, 1), <bos> is 2, the last id starts an image
    marian                                           (last id, 0)
"""

import functools
import io
import json
import string
import tempfile
from pathlib import Path

import sentencepiece
import tokenizers

ENGLISH = [
    "The house is small, and the garden behind it is green.",
    "How old are you? I am twenty years old.",
    "translate English to German: The weather is good today.",
    "summarize: The quick brown fox jumps over the lazy dog.",
    "Hello world! This is a short test of the model.",
    "She doesn't know that we're reading the other book.",
    "They walked to the station and waited there for 45 minutes.",
    "Good morning, thank you for the letter and the flowers.",
]
OTHERS = [
    "Das Haus ist klein, und der Garten dahinter ist grün.",
    "Wie alt bist du? Ich bin zwanzig Jahre alt.",
    "Guten Morgen, das Wetter ist heute schön und die Straße ist trocken.",
    "La maison est petite et le café est déjà fermé.",
    "今日は天気がいいです。",
    "البيت صغير",
]
CORPUS = (*ENGLISH, *OTHERS, " ".join(string.ascii_letters + string.digits + string.punctuation))
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}


@functools.cache
def train_pieces(corpus=CORPUS, size=160, **options):
    """A serialized SentencePiece model. Unigram models may come out with fewer pieces than `size`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        vocab_size=size + 256 * options.get("byte_fallback", False),
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **{name: list(value) if isinstance(value, tuple) else value for name, value in options.items()},
    )
    return model.getvalue()


def write_tokenizer(folder, family):
    """Write the family's tokenizer files into `folder` and return the vocabulary size."""
    files, size = _files(family)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (Path(folder) / name).write_bytes(content)
    return size


@functools.cache
def _files(family):
    with tempfile.TemporaryDirectory() as name:
        size = WRITERS[family](Path(name))
        return {path.name: path.read_bytes() for path in Path(name).iterdir()}, size


def _write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), encoding="utf-8")


def _pieces(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [processor.id_to_piece(index) for index in range(len(processor))]


def _save_fast(folder, class_name, file_name, model, **options):
    import transformers

    (folder / file_name).write_bytes(model)
    tokenizer = getattr(transformers, class_name)(vocab_file=str(folder / file_name), **options)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def _t5(folder, **options):
    model = train_pieces(size=200, **T5_IDS)
    return _save_fast(
        folder,
        "T5TokenizerFast",
        "spiece.model",
        model,
        extra_ids=4,
        legacy=True,
        add_prefix_space=True,
        **options,
    )


def _published_t5(folder, **options):
    return _without_prefix_space(folder, _t5(folder, **options))


def _without_prefix_space(folder, size):
    # Conversion needs the key, but with it Transformers would ignore the tokenizer.json just written.
    config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    del config["add_prefix_space"]
    _write_json(folder / "tokenizer_config.json", config)
    return size


def _mt5(folder):
    model = train_pieces(size=200, **T5_IDS)
    (folder / "spiece.model").write_bytes(model)
    names = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    _write_json(folder / "special_tokens_map.json", names)
    _write_json(folder / "tokenizer_config.json", {**names, "extra_ids": 0, "tokenizer_class": "T5Tokenizer"})
    return len(_pieces(model))


def _madlad(folder):
    model = train_pieces(size=200, user_defined_symbols=("<2de>", "<2en>", "<2fr>", "<2ja>"))
    options = {"extra_ids": 0, "pad_token": "<s>", "legacy": False, "add_prefix_space": True}
    return _without_prefix_space(
        folder, _save_fast(folder, "T5TokenizerFast", "spiece.model", model, **options)
    )


def _byt5(folder):
    sentinels = [f"<extra_id_{index}>" for index in range(125)]
    config = {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 125, "additional_special_tokens": sentinels}
    _write_json(folder / "tokenizer_config.json", config)
    return 384


def _byte_level(folder, class_name, specials, **options):
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=320, special_tokens=specials, show_progress=False)
    trained.save_model(str(folder))
    _write_json(folder / "vocab.json", {**trained.get_vocab(), "<mask>": trained.get_vocab_size()})
    tokenizer = getattr(transformers, class_name)(
        str(folder / "vocab.json"), str(folder / "merges.txt"), **options
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def _bart(folder):
    return _byte_level(folder, "BartTokenizerFast", ["<s>", "<pad>", "</s>", "<unk>"])


def _blenderbot(folder):
    specials = ["<pad>", "<s>", "</s>", "<unk>"]
    return _byte_level(folder, "BlenderbotTokenizerFast", specials, add_prefix_space=True)


def _fairseq(folder, class_name, **options):
    return _save_fast(folder, class_name, "sentencepiece.bpe.model", train_pieces(size=200, **options))


def _nllb(folder):
    import transformers

    (folder / "sentencepiece.bpe.model").write_bytes(train_pieces(size=200, model_type="bpe"))
    # The published model has <mask> after the language codes, and Transformers would put it before them.
    tokenizer = transformers.NllbTokenizerFast(str(folder / "sentencepiece.bpe.model"), mask_token=None)
    tokenizer.add_special_tokens({"mask_token": tokenizers.AddedToken("<mask>", lstrip=True, special=True)})
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def _pegasus(folder):
    model = train_pieces(size=200, user_defined_symbols=("<n>",), **T5_IDS)
    return _save_fast(folder, "PegasusTokenizerFast", "spiece.model", model)


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def write_marian(folder, tags=(), separate_vocabs=False):
    source = train_pieces((*ENGLISH, CORPUS[-1]), size=140)
    target = train_pieces((*OTHERS, CORPUS[-1]), size=170)
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)

    def vocabulary(*models):
        pieces = sorted(piece for model in models for piece in _pieces(model)[3:])
        return _numbered(["</s>", "<unk>", *pieces, *tags, "<pad>"])

    tokens = vocabulary(source) if separate_vocabs else vocabulary(source, target)
    _write_json(folder / "vocab.json", tokens)
    if separate_vocabs:
        _write_json(folder / "target_vocab.json", vocabulary(target))
    config = {"source_lang": "en", "target_lang": "de", "separate_vocabs": separate_vocabs}
    _write_json(folder / "tokenizer_config.json", {**config, "tokenizer_class": "MarianTokenizer"})
    return len(tokens)


def _m2m100(folder):
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    model = train_pieces(size=200, model_type="bpe")
    (folder / "sentencepiece.bpe.model").write_bytes(model)
    # As in the real model, the ids are in another order than the pieces, and some pieces have none.
    tokens = _numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(_pieces(model)[3:])[:-2]])
    _write_json(folder / "vocab.json", tokens)
    codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    config = {"src_lang": None, "tgt_lang": None, "additional_special_tokens": codes}
    _write_json(folder / "tokenizer_config.json", {**config, "tokenizer_class": "M2M100Tokenizer"})
    return len(tokens) + len(codes) + 8


CHAT_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if (message.role == 'user') != loop.index is odd %}
        {{ raise_exception('Turns must alternate.') }}
    {% endif %}
<start_of_turn>{{ message.role | replace('assistant', 'model') }}
{{ message.content | trim }}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}
<start_of_turn>model
{% endif %}"""


def _gemma(folder):
    import transformers

    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False}
    options |= {
        "pad_id": 0,
        "eos_id": 1,
        "bos_id": 2,
        "unk_id": 3,
        "eos_piece": "<eos>",
        "bos_piece": "<bos>",
    }
    (folder / "tokenizer.model").write_bytes(train_pieces(size=200, **options))
    turns = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>"]
    tokenizer = transformers.GemmaTokenizerFast(str(folder / "tokenizer.model"), chat_template=CHAT_TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": turns})
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


WRITERS = {
    "t5": functools.partial(_published_t5, clean_up_tokenization_spaces=True),
    "t5v1_1": _published_t5,
    "mt5": _mt5,
    "madlad": _madlad,
    "umt5": _published_t5,
    "byt5": _byt5,
    "longt5_local": _published_t5,
    "longt5_tglobal": _published_t5,
    "bart": _bart,
    "mbart": functools.partial(_fairseq, class_name="MBartTokenizerFast"),
    "mbart50": functools.partial(_fairseq, class_name="MBart50TokenizerFast"),
    "marian": write_marian,
    "m2m100": _m2m100,
    "nllb": _nllb,
    "pegasus": _pegasus,
    "blenderbot": _blenderbot,
    "plbart": functools.partial(_fairseq, class_name="PLBartTokenizer"),
    "t5gemma": _gemma,
    "t5gemma2": _gemma,
}
FAMILIES = tuple(WRITERS)
