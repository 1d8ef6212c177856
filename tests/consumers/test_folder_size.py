import pytest

from seq2onnx.tokenizer.config import FILE_NAMES
from tests.consumers.oracle import BART, FLAN, T5, oracle_for


@pytest.mark.parametrize("name", [T5, FLAN, BART])
def test_each_weight_is_stored_once_and_the_embedding_twice(name, folder_of):
    model, folder = oracle_for(name).model, folder_of(name)
    weights = sum(weight.nbytes for weight in model.parameters())  # A tied weight comes once.
    sizes = {path.name: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    tokenizer = sum(sizes.get(file, 0) for file in FILE_NAMES)
    allowed = weights + model.get_input_embeddings().weight.nbytes + tokenizer
    assert (
        sum(sizes.values()) - sizes.get("model.onnx", 0) - sizes.get("text_model.onnx", 0) <= allowed * 1.02
    )
