"""The page at `/`, in Chromium."""

import html
from contextlib import closing

import pytest

from tests.consumers.javascript import Worker, find_chromium

pytestmark = pytest.mark.external

TEXT = "The house is red."
GERMAN = (
    'Das Haus ist nicht rot, und wir sehen es auch nicht. <img src=x onerror="alert(1)"><b>' + "sehr" * 40
)
SEND_KEY = [*["Shift+Tab"] * 4, ["secret"], *["Tab"] * 4]  # from the text, which has the focus, and back
REPLACE = "ControlOrMeta+a"


@pytest.fixture(scope="module")
def use():
    with closing(Worker(find_chromium())) as chromium:

        def use_page(server, *steps):
            seen = chromium.ask(name="useServerPage", url=server.url, steps=steps)
            assert all(url.startswith(f"{server.url}/") for url in seen["requested"])
            assert all(state["overflow"] <= 0 for state in seen["shown"])
            return seen["shown"]

        yield use_page


def shown(text):
    return html.escape(text, quote=False)


def test_the_keyboard_alone_translates_and_the_output_stays_text(use, translation_server, translate):
    refused, translated, copied = use(
        translation_server,
        {"keys": [[TEXT], "Shift+Tab", "G", "Tab", "Control+Enter"]},
        {"keys": [*SEND_KEY, "Tab", "Tab", "Enter"]},
        {"keys": ["Shift+Tab", "Shift+Tab", REPLACE, [GERMAN], "Control+Enter"]},
    )
    assert "API key" in refused["status"] and refused["targets"] == ["English", "German"]
    assert translated["output"] == shown(translate("first", TEXT).text) != ""
    assert translated["status"].startswith("Detected English.")
    assert copied["output"] == shown(GERMAN)


def test_a_model_can_be_chosen_and_a_document_dropped(use, translation_server, translate, tmp_path):
    (tmp_path / "<b>notes.txt").write_text(f"{TEXT}\n")
    _, by_model, dropped, chosen, refused = use(
        translation_server,
        {"keys": SEND_KEY},
        {"choose": {"Model": "second"}, "keys": [[TEXT], "Control+Enter"]},
        {"drop": {"name": "größe.txt", "text": TEXT}},
        {"choose": {"Model": "", "From": "English"}, "file": tmp_path / "<b>notes.txt"},
        {"drop": {"name": "photo.png", "text": "x"}},
    )
    assert by_model["output"] == shown(translate("second", TEXT).text)
    assert dropped["download"] == ["größe_output.txt", translate("second", TEXT).text]
    assert chosen["targets"] == ["German"] and chosen["download"][1] == translate("first", TEXT).text + "\n"
    assert ".docx" in refused["status"] and "download" not in refused


def test_a_model_without_languages_needs_no_choice(use, serving, generate):
    with serving("--max-new-tokens", 12) as server:
        [state] = use(server, {"keys": [[TEXT], "Control+Enter"]})
    assert state["output"] == shown(generate(TEXT).text) != ""
