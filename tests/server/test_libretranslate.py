"""LibreTranslate's API."""

import asyncio
import io
import json
import re
import urllib.error
from contextlib import closing

import httpx
import pytest
from babel.messages.pofile import read_po
from hypothesis import given, settings
from hypothesis import strategies as st
from libretranslatepy import LibreTranslateAPI

import seq2onnx
from seq2onnx.server.app import create_app
from seq2onnx.server.config import Config
from seq2onnx.server.translation import downloads
from seq2onnx.server.translation.translator import _split
from tests.server.conftest import KEY
from tests.support.copying import copying_model
from tests.support.ctranslate2_models import argos_package, translate_as_argos
from tests.support.processes import wait_until
from tests.support.vocabularies import write_tokenizer

HOUSE, CAT, FRENCH = "The house is red.", "We see the old cat.", "La maison est rouge et nous voyons un chat."
EN_DE = {"source": "en", "target": "de"}


@pytest.fixture(scope="module")
def server(translation_server):
    return translation_server


@pytest.fixture(scope="module")
def web(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def ask(web):
    def post(q, **fields):
        reply = web.post("/translate", json={"q": q, "api_key": KEY} | EN_DE | fields).json()
        reply.pop("warnings", None)  # random weights write odd tokens
        return reply

    return post


def test_the_real_client_works_unchanged(server, translate, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    client = LibreTranslateAPI(server.url, KEY)
    assert client.translate(HOUSE, "en", "de") == translate("first", HOUSE).text != ""
    assert client.translate(HOUSE, "auto", "de") == translate("first", HOUSE).text
    best, *others = client.detect(FRENCH)
    assert best["language"] == "fr" and 90 < best["confidence"] <= 100 and len(others) == 2
    assert client.languages() == [
        {"code": "de", "name": "German", "targets": ["de"]},
        {"code": "en", "name": "English", "targets": ["de", "en"]},
        {"code": "fr", "name": "French", "targets": ["de", "en", "fr"]},
    ]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        LibreTranslateAPI(server.url, "wrong").translate(HOUSE, "en", "de")


def test_the_first_model_listed_wins_unless_one_is_named(ask, translate):
    first, second = translate("first", HOUSE).text, translate("second", HOUSE).text
    assert first != second
    assert ask(HOUSE) == ask(HOUSE, source="EN-us", target="deu") == {"translatedText": first}
    assert ask(HOUSE, model="second") == {"translatedText": second}
    assert ask(HOUSE, model="second", source=None, target=None) == {"translatedText": second}
    assert ask(HOUSE, target="en") == {"translatedText": HOUSE}


def test_a_missing_pair_goes_through_english(server, ask, translate):
    before = server.metric("output_tokens_total", model="french")
    english = translate("second", FRENCH)
    assert ask(FRENCH, source="fr") == {"translatedText": translate("first", english.text).text}
    assert server.metric("output_tokens_total", model="french") == before + len(english.token_ids)


def test_text_is_split_into_sentences_and_keeps_every_line(ask, translate):
    house, cat, lower = (translate("first", text).text for text in (HOUSE, CAT, "a small dog"))
    reply = ask([f" {HOUSE} {CAT}\r\n\r\n12 😀\n{CAT}\na small dog\n", "", "👍"])
    assert reply == {"translatedText": [f" {house} {cat}\r\n\r\n12 😀\n{cat}\n{lower}\n", "", "👍"]}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from(["A cat", "b", ". ", "?", " ", "\n", "\r\n", "\u2028", "1", "猫。"])).map(
        "".join
    )
)
def test_splitting_loses_nothing(text):
    [parted] = _split([text], "en", 1000)
    assert parted.join(parted.sentences) == text
    assert not any("\n" in sentence for sentence in parted.sentences)


def test_alternatives_are_the_next_best_beams_of_each_sentence(ask, translate):
    beams = [
        translate("first", text, num_beams=3, num_return_sequences=3).hypotheses for text in (HOUSE, CAT)
    ]
    best, *others = dict.fromkeys(f"{house.text} {cat.text}" for house, cat in zip(*beams, strict=True))
    assert others and ask(f"{HOUSE} {CAT}", alternatives=2) == {
        "translatedText": best,
        "alternatives": others,
    }
    assert ask([f"{HOUSE} {CAT}", "1"], alternatives="2")["alternatives"] == [others, []]
    assert "alternatives" not in ask(HOUSE, alternatives=-1)


def test_auto_detects_among_the_served_languages(ask, web):
    reply = ask([FRENCH, "Bonjour"], source="Auto")
    assert reply["translatedText"] == ask([FRENCH, "Bonjour"], source="fr")["translatedText"]
    assert [each["language"] for each in reply["detectedLanguage"]] == ["fr", "fr"]
    nothing = {"confidence": 0, "language": "en"}
    assert ask("👍 1", source="auto") == {"translatedText": "👍 1", "detectedLanguage": nothing}
    dutch = web.post("/detect", data={"q": "Het huis is rood en wij zien een kat.", "api_key": KEY}).json()
    assert {each["language"] for each in dutch} == {"de", "en", "fr"} and dutch[0]["confidence"] < 10
    reply = web.post(
        "/translate", json={"q": "Привет, как у тебя дела?", "api_key": KEY} | EN_DE | {"source": "auto"}
    )
    assert "may be in a language that this server does not have" in reply.json()["warnings"][0]


def test_auto_settles_a_close_call_on_a_language_that_it_can_translate(ask, web):
    assert ask("OK", source="auto")["detectedLanguage"]["language"] == "en"
    best, second, _ = web.post("/detect", data={"q": "Water", "api_key": KEY}).json()
    assert (best["language"], second["language"]) == ("de", "en")
    assert ask("Water", source="auto", target="en")["detectedLanguage"] == second
    assert "No model translates de" in ask("Das Haus ist schön.", source="auto", target="en")["error"]


def test_a_warning_of_both_legs_is_given_once(web):
    fields = {"q": FRENCH, "source": "fr", "target": "de", "api_key": KEY}
    warnings = web.post("/translate", json=fields).json()["warnings"]
    assert sum("cut at the length limit" in warning for warning in warnings) == 1


def test_json_forms_and_the_query_string_give_the_same_reply(ask, web):
    fields = {"q": "The häuser & a+b = 100%", "api_key": KEY, "format": "", "alternatives": "0"} | EN_DE
    replies = [
        web.post("/translate", data=fields),
        web.post("/translate", files={name: (None, value) for name, value in fields.items()}),
        web.post("/translate", params=fields),
        web.post("/translate", content=json.dumps(fields, ensure_ascii=False)),
        web.post("/translate", json=fields | {"api_key": None}, headers={"Authorization": f"Bearer {KEY}"}),
    ]
    assert {reply.json()["translatedText"] for reply in replies} == {ask(fields["q"])["translatedText"]}
    repeated = web.post("/translate", data=fields | {"q": [HOUSE, CAT]}).json()
    assert repeated["translatedText"] == ask([HOUSE, CAT])["translatedText"]


def test_warnings_tell_of_what_the_model_missed(web):
    reply = web.post("/translate", json={"q": "A ☃ house.", "api_key": KEY} | EN_DE).json()
    assert any("'☃'" in warning for warning in reply["warnings"])


@pytest.mark.parametrize(
    "fields, status, message",
    [
        ({"api_key": None}, 400, "API key"),
        ({"api_key": "wrông"}, 403, "API key"),
        ({"api_key": [KEY]}, 403, "API key"),
        ({"q": ""}, 400, "q must be a text"),
        ({"q": []}, 400, "q must be a text"),
        ({"q": [HOUSE, 5]}, 400, "q must be a text"),
        ({"q": "a\ud800"}, 400, "q must be a text|surrogate"),
        ({"q": "a" + "\u0301" * 300}, 400, "combining marks"),
        ({"q": ["a"] * 21}, 400, "takes 20 at once"),
        ({"q": "The cat. " * 21}, 400, "21 sentences.* --max-inputs"),
        (
            {"q": "<p>The cat.</p>" + "".join(f"<p>Cat {n}.</p>" for n in range(20)), "format": "html"},
            400,
            "21 sent",
        ),
        ({"q": f"{HOUSE} A" + " cat" * 5000}, 400, "Sentence 2: .* at most .* line break.* --truncation.$"),
        ({"q": "a" * (1 << 20)}, 413, "limit of 1,048,576 bytes"),
        ({"source": None}, 400, "source is missing"),
        ({"target": ""}, 400, "target is missing"),
        ({"target": 5}, 400, "target must be a string"),
        ({"target": "es"}, 400, "'es' is not supported. The languages are de, en, fr."),
        ({"target": "auto"}, 400, "'auto' is not supported"),
        ({"source": "klingon"}, 400, "The languages are de, en, fr."),
        ({"target": "fr"}, 400, "No model translates en into fr. en can go into de."),
        ({"model": "french"}, 400, "'de' is not supported. The languages are en, fr."),
        ({"model": "other"}, 404, "This server has 'first'"),
        ({"format": "pdf"}, 400, "format must be text or html"),
        ({"alternatives": "many"}, 400, "alternatives must be an integer"),
        ({"alternatives": 4}, 400, "at most 3"),
    ],
)
def test_an_error_is_one_string_that_names_the_cause(web, fields, status, message):
    reply = web.post("/translate", content=json.dumps({"q": HOUSE, "api_key": KEY} | EN_DE | fields))
    assert reply.status_code == status and re.search(message, reply.json()["error"])


@pytest.mark.parametrize(
    "kind, body, message",
    [
        ("application/json", b"[1]", "JSON object"),
        ("application/json", b"{", "not valid JSON"),
        ("application/x-www-form-urlencoded", b"q=h%E4user", "UTF-8"),
        ("application/x-www-form-urlencoded", b"a=1&" * 300, "256 fields"),
        ("multipart/form-data", b"x", "multipart"),
        ("multipart/form-data; boundary=a", b"no boundary", "multipart"),
    ],
)
def test_a_malformed_body_is_refused(web, kind, body, message):
    reply = web.post("/translate", content=body, headers={"Content-Type": kind})
    assert reply.status_code == 400 and message in reply.json()["error"]


def test_only_what_runs_a_model_needs_the_key(web):
    assert [web.get(path).status_code for path in ("/", "/languages", "/frontend/settings")] == [200] * 3
    assert web.get("/frontend/settings").json()["keyRequired"] is True
    for path in ("/translate", "/detect", "/translate_file"):
        reply = web.post(path, data={"q": HOUSE} | EN_DE, files={"file": ("a.txt", b"a")})
        assert reply.status_code == 400 and "API key" in reply.json()["error"]
    assert web.get("/translate").status_code == 405 and isinstance(web.get("/translate").json()["error"], str)
    assert [web.get(path).status_code for path in ("/v1/models", "/metrics", "/download_file")] == [401] * 3


def test_openapi_describes_the_routes(web):
    described = web.get("/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()
    assert {"/translate", "/detect", "/languages", "/download_file/{token}"} <= described["paths"].keys()
    assert list(described["paths"]["/translate_file"]["post"]["requestBody"]["content"]) == [
        "multipart/form-data"
    ]
    assert "alternatives" in described["components"]["schemas"]["TranslateBody"]["properties"]


def test_a_disconnect_cancels_the_translation(serving):
    flags = ["--languages", "en:de", "--min-new-tokens", 10**6, "--max-new-tokens", 10**6]
    with serving(*flags, "--max-output-tokens", 10**6) as server:
        with closing(server.send({"q": f"{HOUSE} {CAT}"} | EN_DE, "/translate")):
            wait_until(lambda: server.metric("inputs_running") == 2)
        wait_until(lambda: server.metric("inputs_running") + server.metric("requests_in_progress") == 0)
        assert server.metric("requests_total", status="499") == 1


def in_process(loaders, **settings):
    transport = httpx.ASGITransport(create_app(loaders, Config(**settings)))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


def test_a_multilingual_model_is_given_its_own_codes(tmp_path):
    write_tokenizer(tmp_path, "nllb")
    model = copying_model(tmp_path)
    client = in_process({"nllb": lambda: model.runner}, options={"skip_special_tokens": False})
    reply = asyncio.run(client.post("/translate", json={"q": HOUSE, "source": "fr", "target": "zh"})).json()
    assert reply["translatedText"].startswith("zho_Hans")
    assert model.runner.tokenizer.decode(model.runner.engine.batches[0].added[0][:1], False) == "fra_Latn"


@pytest.mark.parametrize("flags", [{"alignments": True}, {"chunk_tokens": 30}])
def test_flags_for_other_routes_do_not_stop_a_translation(flags, pair_models, translate):
    loaders = {"first": lambda: seq2onnx.load(pair_models["first"]).runner}
    client = in_process(loaders, options={"max_new_tokens": 12} | flags)
    reply = asyncio.run(client.post("/translate", json={"q": HOUSE, "format": "html"} | EN_DE)).json()
    assert reply["translatedText"] == translate("first", HOUSE, format="html").text


def test_argos_packages_are_served_as_argos_translates_them(serving, tmp_path):
    english = argos_package(tmp_path / "zt_en", "zt", "en", target_prefix="__de__")
    argos_package(tmp_path / "en_pb.argosmodel", "en", "pb")
    with serving(tmp_path / "en_pb.argosmodel", folder=english) as server:
        assert [each.id for each in server.client.models.list()] == ["zt_en", "en_pb"]
        listed = {each["code"]: each["targets"] for each in json.loads(server.call(None, "/languages")[1])}
        assert listed["zh-Hant"] == ["en", "pt-BR", "zh-Hant"]
        fields = {"q": HOUSE, "source": "zt", "target": "en", "alternatives": 2}
        reply = json.loads(server.call(fields, "/translate")[1])
        expected = [text for text, _ in translate_as_argos(english, [HOUSE], hypotheses=3)[0]]
        assert [reply["translatedText"], *reply["alternatives"]] == expected
        page = {"q": f"<p>{HOUSE}</p>", "format": "html", "target": "pt"}
        assert json.loads(server.call(fields | page, "/translate")[1])["translatedText"].startswith("<p>")


def test_two_legs_take_turns_when_only_one_model_fits(pair_models, translate):
    loaders = {
        name: lambda folder=folder: seq2onnx.load(folder).runner for name, folder in pair_models.items()
    }
    settings = {"languages": {"second": [("fr", "en")]}, "options": {"max_new_tokens": 12}, "max_loaded": 1}
    client = in_process(loaders, **settings)

    async def ask():
        posts = [
            client.post("/translate", json={"q": FRENCH, "source": "fr", "target": "de"}) for _ in range(6)
        ]
        return {
            reply.json()["translatedText"] for reply in await asyncio.wait_for(asyncio.gather(*posts), 120)
        }

    assert asyncio.run(ask()) == {translate("first", translate("second", FRENCH).text).text}


def test_html_keeps_its_tags_and_is_detected_without_them(ask, translate):
    page = f'<p class="{FRENCH}">{HOUSE}</p><ul><li>We see <b>the</b> cat.</ul>'
    expected = translate("first", page, format="html").text
    assert "<b>" in expected and expected != page
    reply = ask([page], format="html", source="auto", alternatives=1)
    assert (reply["translatedText"], reply["alternatives"]) == ([expected], [[]])
    assert reply["detectedLanguage"][0]["language"] == "en"


def upload(client, name, data, **fields):
    return client.post(
        "/translate_file", data={"api_key": KEY} | EN_DE | fields, files={"file": (name, data)}
    )


def test_a_file_comes_back_from_a_link_that_needs_no_key(web, server, translate):
    text = f"# {HOUSE}\n\n{CAT}\n"
    links = [upload(web, "C:\\docs\\Größe.MD", text.encode()).json()["translatedFileUrl"] for _ in range(2)]
    assert links[0] != links[1] and re.fullmatch(rf"{server.url}/download_file/[0-9a-f]{{32}}\.md", links[0])
    file = web.get(links[0])
    assert file.text == translate("first", text, format="markdown").text != text
    assert file.headers["content-disposition"] == "attachment; filename*=UTF-8''Gr%C3%B6%C3%9Fe_de.md"
    missing = web.get(f"/download_file/{'0' * 32}.md")
    assert missing.status_code == 404 and "expired" in missing.json()["error"]


def test_a_catalogue_goes_through_english_and_keeps_its_sources(web, translate):
    catalogue = f'msgid "{FRENCH}"\nmsgstr ""\n'
    link = upload(web, "fr.po", catalogue.encode(), source="auto").json()["translatedFileUrl"]
    entry = read_po(io.StringIO(web.get(link).text))[FRENCH]
    english = translate("second", FRENCH).text
    assert entry.string == translate("first", english, split_sentences=True).text


@pytest.mark.parametrize(
    "name, data, status, message",
    [
        ("a.pdf", b"%PDF", 400, r"\.docx"),
        ("a.docx", b"not a zip", 400, r"a\.docx"),
        ("a.xml", b"<a><b></a>", 400, "Line 1"),
        ("a.txt", ("a" + "\u0301" * 300).encode(), 400, "combining marks"),
        ("a.txt", b"a" * 100_000, 413, "limit of 100,000 bytes"),
        (None, b"a", 400, "file must be an uploaded file"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_upload_is_refused(web, name, data, status, message):
    reply = upload(web, name, data)
    assert reply.status_code == status and re.search(message, reply.json()["error"])


def test_a_link_expires_and_frees_the_room_that_it_took(pair_models, monkeypatch):
    monkeypatch.setattr(downloads, "_MOST_BYTES_KEPT", 1)
    client = in_process({"first": lambda: seq2onnx.load(pair_models["first"]).runner})

    async def use():
        link = (await upload(client, "a.txt", HOUSE.encode())).json()["translatedFileUrl"]
        assert (await upload(client, "a.txt", HOUSE.encode())).status_code == 429
        loop = asyncio.get_running_loop()
        now = loop.time
        for minutes, status in ((25, 200), (31, 404)):
            monkeypatch.setattr(loop, "time", lambda minutes=minutes: now() + 60 * minutes)
            await asyncio.sleep(0.001)
            assert (await client.get(link)).status_code == status
        assert (await upload(client, "a.txt", HOUSE.encode())).status_code == 200

    asyncio.run(use())


@pytest.mark.external
def test_t5_translates_its_presets(serving, exported, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(folder=exported("google-t5/t5-small", precision="int8")) as server:
        client = LibreTranslateAPI(server.url)
        assert [each["code"] for each in client.languages()] == ["de", "en", "fr", "ro"]
        assert client.translate("How old are you? Thanks.", "auto", "de") == "Wie alt sind Sie? Vielen Dank."
        assert client.translate("The house is small.", "en", "fr") == "La maison est petite."


def test_a_files_warnings_go_to_its_client(web):
    page = f"<p>{HOUSE}</p>\n<p>Die Größe der Häuser {'ändert sich ' * 400}</p>".encode("cp1252")
    reply = upload(web, "a.html", page).json()
    assert any("a.html" in warning and "1252" in warning for warning in reply["warnings"])
    assert any(
        "stay in the source language" in warning and "Line 2" in warning for warning in reply["warnings"]
    )
    assert web.get(reply["translatedFileUrl"]).content.endswith(page.partition(b"\n")[2])


def test_a_completion_of_a_document_has_the_same_limit_on_sentences(server):
    page = "".join(f"<p>Cat {number}.</p>" for number in range(21))
    status, body = server.call({"model": "first", "prompt": page, "format": "html"})
    assert status == 400 and "21 sentences" in body
