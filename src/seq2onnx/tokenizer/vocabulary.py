"""Works out each token's id, for tokenizers that come without a tokenizer.json."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.tokenizer.config import Files, TokenizerConfig, content, damaged, read_text
from seq2onnx.tokenizer.pieces import SPACE

BYTE_OFFSET = 3  # ByT5 puts <pad>, </s> and <unk> before the bytes
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
# In a byte-level vocabulary a printable byte is its Latin-1 character, and the rest count up from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if not (0x21 <= byte <= 0x7E or (byte >= 0xA1 and byte != 0xAD))]
BYTE_CHARACTERS = "".join(
    chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)
)


def piece_bytes(piece: str) -> bytes:
    """Return the UTF-8 that a SentencePiece piece stands for."""
    return bytes([BYTE_PIECES.index(piece)]) if piece in BYTE_PIECES else piece.replace(SPACE, " ").encode()


def required(files: Files, config: TokenizerConfig, *names: str) -> Path:
    """Return the first of the named files that the tokenizer has, or refuse it if it has none."""
    for name in names:
        if name in files:
            return files[name]
    raise TokenizerError(
        f"The {config.values['tokenizer_class']} needs {' or '.join(names)}, which is missing. "
        "Add the file, or name a complete tokenizer with --tokenizer."
    )


def from_file(path: Path, config: TokenizerConfig) -> dict[str, int]:
    """Read the ids in a vocab.json, and number the tokens added to it."""
    ids = read_object(path, damaged)
    if not ids or not all(isinstance(index, int) and index >= 0 for index in ids.values()):
        raise damaged(path, "it does not map tokens to ids")
    return _extend(ids, config.usual_tokens, config)


def from_files(files: Files, config: TokenizerConfig) -> tuple[dict[str, int], dict[str, int]]:
    """Read the source's and the target's ids, for a tokenizer whose class has a file of ids."""
    source = from_pieces([], files, config)
    if config.values.get("separate_vocabs"):
        return source, from_file(required(files, config, "target_vocab.json"), config)
    return source, source


def from_lines(path: Path, config: TokenizerConfig) -> dict[str, int]:
    """Read the ids in BERT's vocab.txt, where a token's id is the number of its line."""
    ids = _numbered(read_lines(path))
    if config.unknown_token not in ids:
        raise damaged(path, f"it does not list the unknown token, {config.unknown_token}")
    return _extend(ids, (), config)


def _from_dictionary(path: Path, config: TokenizerConfig) -> dict[str, int]:
    """Read the ids in BARTpho's dict.txt, which lists the pieces that it kept, each with a count."""
    roles = ("bos_token", "pad_token", "eos_token", "unk_token", "sep_token", "cls_token")
    ids = _numbered(list(dict.fromkeys(content(config.values[role]) for role in roles)))
    for fields in filter(None, map(str.split, read_lines(path))):
        ids[fields[0]] = len(ids)
    return _extend(ids, [content(config.values["mask_token"])], config)


def read_lines(path: Path) -> list[str]:
    """Read a vocab.txt or a dict.txt, which has one token on each line."""
    text = read_text(path)
    if not text.strip() or text.startswith("version https://git-lfs"):
        raise damaged(path, "it lists no tokens")
    return text.removesuffix("\n").split("\n")  # splitlines() would also break at tokens such as U+2028


def from_bytes(config: TokenizerConfig) -> dict[str, int]:
    """Number ByT5's tokens: three special ones, the 256 bytes, and then the added ones."""
    special = [content(config.values[role]) for role in ("pad_token", "eos_token", "unk_token")]
    return _extend(_numbered([*special, *BYTE_PIECES]), (), config)


def from_pieces(pieces: Sequence[str], files: Files, config: TokenizerConfig) -> dict[str, int]:
    """Number the pieces of a SentencePiece model as the tokenizer's class does."""
    kind, values = config.kind, config.values
    if kind.id_file:
        read = _from_dictionary if kind.id_file == "dict.txt" else from_file
        return read(required(files, config, kind.id_file), config)
    if kind.numbering == "pieces":  # T5's sentinels follow them, last first
        return _extend(_numbered(pieces), config.usual_tokens[::-1], config)
    if kind.numbering == "pegasus":
        masks = [content(values[role]) for role in ("mask_token_sent", "mask_token") if values[role]]
        unused = [token for token in config.usual_tokens if token not in masks]
        reserved = (masks + unused)[: values["offset"]]
        ids = _numbered([*pieces[:2], *reserved])
        ids.update({piece: index for index, piece in enumerate(pieces[2:], 2 + values["offset"])})
        return _extend(ids, (), config)
    # fairseq has four special tokens where SentencePiece has three.
    ids = _numbered(["<s>", "<pad>", "</s>", "<unk>", *pieces[3:]])
    return _extend(ids, [*config.usual_tokens, "<mask>"], config)


def ids_of(model: Json) -> dict[str, int]:
    """Return the id of each piece in the `model` section of a tokenizer.json."""
    entries = model["vocab"]  # a dict for BPE, and pairs with a score for Unigram
    return entries if isinstance(entries, dict) else _numbered([piece for piece, _ in entries])


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _extend(ids: dict[str, int], usual: Sequence[str], config: TokenizerConfig) -> dict[str, int]:
    """Add a tokenizer class's usual tokens and the added tokens to a vocabulary. A saved id wins."""
    position = max(ids.values()) + 1
    stated = {token.content: token.id for token in config.added if token.id is not None}
    ids.update({name: index for name, index in stated.items() if name not in ids})
    taken = set(ids.values())
    for name in (*usual, *(token.content for token in config.added)):
        if name not in ids:
            while position in taken:
                position += 1
            ids[name] = position
            position += 1
    return ids
