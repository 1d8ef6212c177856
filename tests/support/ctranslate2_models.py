"""Tiny CTranslate2 folders and Argos packages, written by the real library's converters and specs."""

import json
import re
import shutil
import struct
import tempfile
from pathlib import Path

import ctranslate2
import numpy as np
import sentencepiece
from ctranslate2.converters import OpusMTConverter, TransformersConverter
from ctranslate2.specs import TransformerSpec, model_spec

from seq2onnx.sources.hub import locate
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import train_pieces

WIDTH, INNER, HEADS = 24, 40, 4
SPECIAL = ["<unk>", "<blank>", "<s>", "</s>"]
LETTERS, CAPITALS = [*SPECIAL, *"abcdefghijklmnop"], [*SPECIAL[::-1], *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
SPACED = ["a b c", "p", "d d e f g h a ? b", "o n m l k j i h g f e d c b a"]


def pieces_of(model):
    """A serialized SentencePiece model's ordinary pieces, in another order than its own."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return sorted(processor.id_to_piece(list(range(3, len(processor)))))


def random_weight(random, name, *shape):
    """A weight by its CTranslate2 name, at a size that keeps a model's outputs varied."""
    if name.endswith("gamma"):
        values = random.uniform(0.6, 1.4, shape) * random.choice([-1, 1], shape)
    else:
        values = random.normal(0, shape[-1] ** -0.5 * (1.5 if name.endswith("weight") else 0.5), shape)
    if re.search(r"(self_attention/linear_1|attention/linear_2|ffn/linear_1)/weight", name):
        values = (values - values.mean(1, keepdims=True)) / 3  # a constant output would favour a few tokens
    return (values * (4 if name.endswith("projection/weight") else 1)).astype(np.float32)


def opennmt_spec(source, target, seed=9, decoder=None, **architecture):
    """A random OpenNMT transformer over these tokens, with `TransformerSpec.from_config`'s options."""
    spec, random = TransformerSpec.from_config((2, 2), HEADS, **architecture), np.random.default_rng(seed)
    spec.decoder = decoder or spec.decoder

    def fill(layer, name, value):
        *_, block, part, key = ["", "", *name.split("/")]
        fused = {("self_attention", "linear_0"): 3, ("attention", "linear_1"): 2}.get((block, part), 1)
        rows, columns = fused * WIDTH, WIDTH
        if block == "ffn" and part.startswith("linear"):
            rows, columns = (WIDTH, INNER) if part == "linear_1" else (INNER, WIDTH)
        elif part.startswith(("embeddings", "projection")):
            rows = len(source if block == "encoder" else target)
        if value is None or key == "bias":
            shape = [rows] if key in ("bias", "gamma", "beta") else [rows, columns]
            setattr(layer, key, random_weight(random, name, *shape))

    model_spec.visit_spec(spec, fill)
    spec.decoder.projection.bias[[token in (*SPECIAL, "__de__") for token in target]] = -50
    spec.decoder.projection.bias[target.index("</s>")] = 4 * np.log(len(target)) - 10
    for _ in spec.encoder.embeddings:
        spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    return spec


def save(spec, folder, quantization=None):
    spec.validate()
    spec.optimize(quantization)
    Path(folder).mkdir(parents=True)
    spec.save(str(folder))
    return Path(folder)


def convert(checkpoint, folder, quantization=None):
    """Convert a Transformers checkpoint, without its tokenizer's files."""
    return Path(TransformersConverter(str(checkpoint)).convert(str(folder), quantization=quantization))


def argos_package(path, from_code="en", to_code="de", seed=0, checkpoint=None, quantization=None, **metadata):
    """Write a package: a zip if `path` ends with .argosmodel, and else a folder.

    It holds a tiny random OpenNMT model, or else the T5 `checkpoint`.
    """
    path = Path(path)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, f"{from_code}_{to_code}")
        if checkpoint:
            patch_json(convert(checkpoint, root / "model", quantization) / "config.json", add_source_eos=True)
            pieces = locate(checkpoint).fetch("spiece.model").read_bytes()
        else:
            pieces = train_pieces()
            tokens = [*SPECIAL, *pieces_of(pieces), "__de__"]
            save(opennmt_spec(tokens, tokens, seed), root / "model", quantization)
        (root / "sentencepiece.model").write_bytes(pieces)
        metadata = {"package_version": "1.9", "from_code": from_code, "to_code": to_code, **metadata}
        (root / "metadata.json").write_text(json.dumps(metadata))
        if path.suffix == ".argosmodel":
            root = shutil.make_archive(f"{root}-packed", "zip", scratch, root.name)
        shutil.move(root, path)
    return path


def translate_as_argos(folder, sentences, hypotheses=1):
    """Each sentence's texts and scores from an unpacked package, by the call that Argos Translate makes."""
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    prefix = json.loads((folder / "metadata.json").read_text()).get("target_prefix")
    results = ctranslate2.Translator(str(folder / "model"), compute_type="float32").translate_batch(
        pieces.encode(sentences, out_type=str),
        target_prefix=[[prefix]] * len(sentences) if prefix else None,
        replace_unknowns=True,
        max_batch_size=32,
        batch_type="tokens",
        beam_size=max(hypotheses, 4),
        num_hypotheses=hypotheses,
        length_penalty=0.2,
        return_scores=True,
    )
    return [
        [
            (pieces.decode_pieces(tokens[bool(prefix) :]).strip(), score)
            for tokens, score in zip(result.hypotheses, result.scores, strict=True)
        ]
        for result in results
    ]


def _opus_mt_files(folder, activation, seed=9):
    """Write a random model as OPUS-MT publishes one: Marian's .npz, a YAML vocabulary and SentencePiece."""
    folder.mkdir()
    tokens, random = ["</s>", "<unk>", *pieces_of(train_pieces())], np.random.default_rng(seed)
    weights = {"Wemb": random_weight(random, "projection/weight", len(tokens), WIDTH)}
    weights["decoder_ff_logit_out_b"] = np.float32([[10, -50, *random.normal(0, 0.1, len(tokens) - 2)]])
    for side, blocks in {"encoder": ["self", "ffn"], "decoder": ["self", "context", "ffn"]}.items():
        for name in (f"{side}_l{layer}_{block}" for layer in (1, 2) for block in blocks):
            is_ffn = name.endswith("ffn")
            shapes = (
                {"1": (WIDTH, INNER), "2": (INNER, WIDTH)} if is_ffn else dict.fromkeys("qkvo", (WIDTH,) * 2)
            )
            for part, shape in shapes.items():
                weights[f"{name}_W{part}"] = random_weight(random, "W", *shape)
                weights[f"{name}_b{part}"] = random_weight(random, "b", 1, shape[1])
            norm = f"{name}_{'ffn' if is_ffn else 'Wo'}_ln"
            weights[f"{norm}_scale"] = random_weight(random, "gamma", 1, WIDTH)
            weights[f"{norm}_bias"] = random_weight(random, "beta", 1, WIDTH)
    options = {
        "heads": HEADS,
        "ffn-activation": activation,
        "preprocess": "",
        "postprocess": "dan",
        "postprocess-emb": "d",
        "decoder-autoreg": "self-attention",
        "no-projection": False,
        "guided-alignment-layer": "last",
    }
    config = {"type": "transformer", "enc-depth": 2, "dec-depth": 2}
    config |= {f"transformer-{key}": value for key, value in options.items()}
    weights["special:model.yml"] = np.frombuffer(json.dumps(config).encode() + b"\0", np.int8)
    np.savez(folder / "opus.npz", **weights)
    lines = [f"{json.dumps(token, ensure_ascii=False)}: {index}\n" for index, token in enumerate(tokens)]
    (folder / "opus.vocab.yml").write_text("".join(lines), encoding="utf-8")
    (folder / "decoder.yml").write_text(
        json.dumps({"models": ["opus.npz"], "vocabs": ["opus.vocab.yml"] * 2})
    )
    return folder


def opus_mt_folder(folder, activation="swish"):
    """Convert a random OPUS-MT model, and put its SentencePiece files beside it."""
    OpusMTConverter(str(_opus_mt_files(folder.with_name("opus"), activation))).convert(str(folder))
    for name in ("source.spm", "target.spm"):
        (folder / name).write_bytes(train_pieces())
    return folder


def save_as_version(spec, folder, version, quantization=None, **flags):
    """Save a spec as releases before 3.0 did, with text vocabularies and its settings in model.bin."""
    save(spec, folder, quantization)
    for path in list(folder.glob("*_vocabulary.json")):
        tokens = json.loads(path.read_text())
        path.with_suffix(".txt").write_bytes("".join(f"{token}\n" for token in tokens).encode())
    for path in list(folder.glob("*.json")):
        path.unlink()
    saved = spec.variables()
    aliases = {name: value for name, value in saved.items() if isinstance(value, str)}
    arrays = {name: value.numpy() for name, value in saved.items() if name not in aliases}
    arrays |= {name: np.array(value, np.int8) for name, value in flags.items()}
    arrays = {name.replace("embeddings_0", "embeddings"): array for name, array in arrays.items()}
    if version < 4:  # which has no int32 or float16
        arrays = {name: array for name, array in arrays.items() if array.ndim}
        arrays["num_heads"] = np.array(HEADS, np.int8)

    def text(value):
        return struct.pack("<H", len(value) + 1) + value.encode() + b"\0"

    parts = [struct.pack("<I", version), text("TransformerSpec"), struct.pack("<II", 3, len(arrays))]
    for name, array in arrays.items():
        type_id = ["float32", "int8", "int16", "int32", "float16"].index(array.dtype.name)
        size = (type_id, array.nbytes) if version >= 4 else (array.itemsize, array.size)
        parts += [
            text(name),
            struct.pack(f"<B{array.ndim}IBI", array.ndim, *array.shape, *size),
            array.tobytes(),
        ]
    if version >= 3:
        parts += [struct.pack("<I", len(aliases)), *(text(a) + text(b) for a, b in aliases.items())]
    (folder / "model.bin").write_bytes(b"".join(parts))
    return folder
