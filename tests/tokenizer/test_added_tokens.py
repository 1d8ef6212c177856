"""A fine-tune's added tokens get the ids of the tokenizer that trained it."""

import json
import random
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from seq2onnx.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.tokenizer_folders import TARGETS, checkpoint_folder, export_folder, patch_json
from tests.support.vocabularies import ENGLISH

ADDED = ["{", "}", "<", "\n", "$$$", "<sep>", "abcde", "abc", "\t", "  ", "😀", "ﬁ", "\u200b"]
PARTS = [*ADDED, " ", " ", " ", "the", "house", "ab", "$", "</s>", "<extra_id_0>", "<mask>", "☃", "."]
SLOW_LAYOUTS = [
    *(
        (family, {})
        for family in ("t5", "mt5", "byt5", "bart", "mbart", "mbart50", "marian", "m2m100", "nllb")
    ),
    ("pegasus", {}),
    ("t5", {"legacy": False}),
    ("bart", {"add_prefix_space": True}),
]


def extended(folder, tokens, *, fast=False, source=None, **options):
    """Save a tokenizer with these tokens added, as a fine-tune does, and return it."""
    tokenizer = AutoTokenizer.from_pretrained(source or folder, use_fast=fast, **options)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    if not fast:
        (folder / "tokenizer.json").unlink(missing_ok=True)
    return tokenizer


def random_texts(parts, count):
    generator = random.Random(0)
    return ["".join(generator.choices(parts, k=generator.randint(1, 7))) for _ in range(count)]


@pytest.mark.parametrize(
    ("added", "text", "ids"),
    [
        (["\n"], "one\ntwo", [80, 32100, 192, 1]),
        (["$$$"], "pay $$$ now", [726, 32100, 230, 1]),
        (ADDED[:7], "pay {$$$}\n< now", [726, 32100, 32104, 32101, 32103, 32102, 230, 1]),
    ],
)
@pytest.mark.external
def test_t5s_real_vocabulary_with_added_tokens(tmp_path, added, text, ids):
    folder = tmp_path / "checkpoint"
    slow = extended(folder, added, source="google-t5/t5-small")
    export = export_folder(folder)
    assert Tokenizer.load(export).encode([text])[0] == slow(text).input_ids == ids
    for fast in (True, False):
        assert AutoTokenizer.from_pretrained(export, use_fast=fast)(text).input_ids == ids


@pytest.mark.parametrize(("family", "options"), SLOW_LAYOUTS, ids=str)
def test_a_slow_tokenizer_keeps_its_ids_and_text(tmp_path, family, options):
    folder = checkpoint_folder(tmp_path, family)
    flagged = [
        tokenizers.AddedToken("[l]", lstrip=True),
        tokenizers.AddedToken("[r]", rstrip=True),
        tokenizers.AddedToken("[w]", single_word=True),
    ]
    language = {"tgt_lang": TARGETS[family]} if family in TARGETS else {}
    slow = extended(folder, [*ADDED, *flagged], **options, **language)
    texts = random_texts([*PARTS, "[l]", "[r]", "[w]"], 400)
    for ours in map(Tokenizer.load, (folder, export_folder(folder))):
        assert dict(zip(texts, ours.encode(texts), strict=True)) == {t: slow(t).input_ids for t in texts}
        assert ours.encode_targets(texts, TARGETS.get(family)) == slow(text_target=texts).input_ids
    for ids in slow(text_target=texts).input_ids:
        # Byte-level ids hold their own spaces, which the slow class doubles around an added token.
        expected = slow.decode(ids, skip_special_tokens=True, spaces_between_special_tokens=family != "bart")
        streamer = ours.streamer()
        assert "".join(map(streamer.push, ids)) + streamer.finish() == ours.decode(ids)
        assert ours.decode(ids) == expected


@pytest.mark.parametrize("family", ["t5", "bart", "nllb", "pegasus"])
def test_a_fast_tokenizer_keeps_its_ids(tmp_path, family):
    folder = checkpoint_folder(tmp_path, family)
    added = ["{", "$$$", "abc", "abcde", tokenizers.AddedToken("\n", normalized=False)]
    fast, texts = extended(folder, added, fast=True), random_texts(PARTS, 200)
    assert Tokenizer.load(export_folder(folder)).encode(texts) == fast(texts).input_ids


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize(
    "flags", [{"lstrip": True}, {"rstrip": True}, {"single_word": True}], ids=lambda flags: next(iter(flags))
)
def test_flags_in_the_special_tokens_map_are_kept(tmp_path, has_json, flags):
    """CodeT5 is saved like this."""
    folder = checkpoint_folder(tmp_path, "bart")
    if not has_json:
        (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word"), False) | {"normalized": True}
    sentinels = [{"content": f"<extra_id_{index}>", **plain, **flags} for index in range(2)]
    patch_json(folder / "special_tokens_map.json", additional_special_tokens=sentinels)
    texts = ["hello <extra_id_0>!", "a <extra_id_1> b", "a<extra_id_0>b"]
    expected = AutoTokenizer.from_pretrained(folder, use_fast=has_json)(texts).input_ids
    export = export_folder(folder)
    assert Tokenizer.load(folder).encode(texts) == Tokenizer.load(export).encode(texts) == expected
    theirs = [AutoTokenizer.from_pretrained(each)(texts).input_ids for each in (folder, export)]
    assert theirs[0] == theirs[1]


# The cap turns a regression into a failure, where it would otherwise take the machine's memory.
EXPORT_EACH = """
import json, re, resource, sys, warnings
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
import tokenizers, seq2onnx
from seq2onnx.tokenizer import Tokenizer
warnings.simplefilter("ignore")
model, cases = json.load(sys.stdin)
rows = []
for folder, text in cases:
    export = seq2onnx.export(model, folder + "-export", tokenizer=folder, check=False)
    tokenizers.Tokenizer.from_file(str(export / "tokenizer.json")).encode(text)  # as Optimum reads it
    rows += Tokenizer.load(export).encode([text])
print(json.dumps([int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10, rows]))
"""


def odd_tokens(generator):
    """Two blanks, two control characters, an emoji and the start of another token."""
    yield "\n"
    yield "".join(generator.choices(" \t\r\xa0\u2009\u3000", k=generator.randint(1, 3)))
    yield chr(generator.choice([*range(1, 9), *range(14, 28), 127]))
    yield generator.choice("\x00\xad\u200b\u200d\u200e\ufeff\ufffd")
    yield chr(generator.randrange(0x1F600, 0x1F650))
    yield generator.choice(["<extra_id_0>", "</s>", "<pad>", "▁house"])[: generator.randint(1, 3)]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_an_export_with_any_one_added_token_stays_under_a_gigabyte(tmp_path):
    generator, cases, expected = random.Random(0), [], {}
    for family, fast in [("t5", False), ("t5", True), ("marian", False), ("nllb", False)]:
        for token in odd_tokens(generator):
            folder = checkpoint_folder(tmp_path / str(len(cases)), family)
            tokenizer, text = extended(folder, [token], fast=fast), f"{ENGLISH[0]}{token}the {token} house"
            if not fast:  # Transformers' fast class is the one that takes all memory
                expected[len(cases)] = tokenizer(text).input_ids
            cases.append((str(folder), text))
    request = json.dumps(
        [str(tiny.checkpoint("t5", vocab_size=512, num_layers=1, num_decoder_layers=1)), cases]
    )
    done = subprocess.run([sys.executable, "-c", EXPORT_EACH], input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    peak, rows = json.loads(done.stdout)
    assert peak < 10**9
    assert {index: rows[index] for index in expected} == expected
