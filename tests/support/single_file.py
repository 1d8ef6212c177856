"""Running model.onnx the way its users do, and Transformers on the same feed."""

import numpy as np
import onnxruntime as ort
import torch


def open_loop(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(path, options)


def run_loop(session, **feed):
    arrays = {name: np.array(value, np.int64, ndmin=1) for name, value in feed.items()}
    return session.run(["sequences", "scores"], arrays)


def padded(rows, pad, left=False):
    """The ids and their mask."""
    width = max(map(len, rows))

    def fill(row, value):
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    return [fill(row, pad) for row in rows], [fill([1] * len(row), 0) for row in rows]


def transformers_output(model, feed, **settings):
    """Sequences and scores. A greedy score is the sum of the model's own log-probabilities."""
    given = {name: x if isinstance(x, int) else torch.tensor(x) for name, x in feed.items() if np.size(x)}
    output = model.generate(
        **(settings | given), return_dict_in_generate=True, output_scores=True, output_logits=True
    )
    if "sequences_scores" in output:
        return output.sequences.numpy(), output.sequences_scores.numpy()
    new = output.sequences[:, -len(output.logits) :]
    log_probs = torch.stack(output.logits, 1).log_softmax(-1).gather(2, new[..., None])[..., 0]
    ends = torch.isin(new, torch.tensor(settings.get("eos_token_id", model.generation_config.eos_token_id)))
    return output.sequences.numpy(), (log_probs * (ends.cumsum(1) - ends.long() == 0)).sum(1).numpy()


def assert_same_as_transformers(session, model, feed, **settings):
    sequences, scores = run_loop(session, **feed)
    expected_sequences, expected_scores = transformers_output(model, feed, **settings)
    assert sequences.tolist() == expected_sequences.tolist()
    np.testing.assert_allclose(scores, expected_scores, rtol=2e-4, atol=2e-4)
