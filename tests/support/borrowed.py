"""Folders with the tokenizers that a family's checkpoints borrow from other models."""

import string

from seq2onnx.tokenizer.pieces import parse_model
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import T5_IDS, _pieces, train_pieces


def write(tmp_path, name, files, **config):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    for file, data in files.items():
        (folder / file).write_bytes(data.encode() if isinstance(data, str) else data)
    patch_json(folder / "tokenizer_config.json", tokenizer_class=f"{name}Tokenizer", **config)
    return folder


def bert(tmp_path, **config):
    letters = [*string.ascii_letters, *string.digits, *"éü今日は天\u2028.,?'"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "house", *letters]
    tokens += [f"##{letter}" for letter in letters]
    return write(tmp_path, "Bert", {"vocab.txt": "\n".join(tokens) + "\n"}, **config)


def albert(tmp_path, **config):
    ids = {
        "pad_id": 0,
        "unk_id": 1,
        "bos_id": -1,
        "eos_id": -1,
        "control_symbols": ("[CLS]", "[SEP]", "[MASK]"),
    }
    model = parse_model(train_pieces(size=200, **ids))
    for piece in ("▁45,", "5,"):  # which ALBERT splits, however good their scores
        model.pieces.add(piece=piece, score=-1)
    return write(tmp_path, "Albert", {"spiece.model": model.SerializeToString()}, **config)


def barthez(tmp_path):
    model = train_pieces(size=200, bos_id=0, pad_id=1, eos_id=2, unk_id=3)
    return write(tmp_path, "Barthez", {"sentencepiece.bpe.model": model})


def bartpho(tmp_path):
    model = train_pieces(size=200)
    lines = "".join(f"{piece} 1\n" for piece in [*sorted(_pieces(model)[3:])[:-9], "▁madeup"])
    return write(tmp_path, "Bartpho", {"sentencepiece.bpe.model": model, "dict.txt": lines})


def plbart(tmp_path, **config):
    return write(tmp_path, "PLBart", {"sentencepiece.bpe.model": train_pieces(size=200)}, **config)


def t5(tmp_path, model_type):
    model = train_pieces(size=120, model_type=model_type, **T5_IDS)
    return write(tmp_path, "T5", {"spiece.model": model}, extra_ids=2)
