import json

from tests.support.checkpoints import make_checkpoint


def test_a_sound_export_passes_on_the_users_texts(cli, checkpoint, exported, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("\r\n".join(["the häuser", "", *["a", "b", "c", "d"]]), encoding="utf-16")
    done = cli("verify", exported(checkpoint), "--against", checkpoint, "--input", texts, "--threads", 1)
    assert done.status == 0
    assert "through Transformers" in done.out
    assert "5 of 5 exact" in done.out


def test_a_failure_exits_with_1_and_json_says_why(cli, checkpoint, exported, tmp_path):
    other = make_checkpoint(tmp_path / "other", seed=1)
    done = cli("verify", exported(checkpoint), "--against", other, "--json", "--threads", 1)
    report = json.loads(done.out)
    assert (done.status, report["passed"]) == (1, False)
    failed = next(finding for finding in report["findings"] if not finding["passed"])
    assert {"exact_matches", "top1_agreement", "kl"} <= failed["figures"].keys()
    assert failed["differences"][0]["margin"] > 0


def test_an_empty_input_file_is_refused(cli, checkpoint, exported, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    done = cli("verify", exported(checkpoint), "--input", tmp_path / "empty.txt")
    assert done.status == 1
    assert "has no text" in done.err
