"""Web pages from other origins."""

from contextlib import closing

import pytest

from seq2onnx.cli.serve import _origin
from seq2onnx.errors import OptionError
from tests.consumers.javascript import Worker, find_chromium

TEXT = "the small house is red"


@pytest.mark.external
def test_only_a_page_from_an_allowed_origin_gets_the_text_in_chromium(serving, server, generate):
    request = {"messages": [{"role": "user", "content": TEXT}], "temperature": 0, "max_tokens": 12}
    with closing(Worker(find_chromium())) as chromium:

        def post(target, body, key="secret"):
            url = f"http://127.0.0.1:{target.port}/v1/chat/completions"
            return chromium.ask(name="post", url=url, key=key, body=body)

        blocked = post(server, request)
        assert blocked["error"] == "TypeError"
        with serving("--api-key", "secret", "--allow-origin", blocked["origin"] + "/") as allowing:
            for stream in (False, True):
                assert post(allowing, request | {"stream": stream})["text"] == generate(TEXT).text != ""
            assert post(allowing, request, key="wrong")["status"] == 401
            with closing(allowing.send(None, "/v1/models", Origin="http://127.0.0.1:1")) as connection:
                assert connection.getresponse().getheader("Access-Control-Allow-Origin") is None


def test_an_origin_is_written_as_a_browser_sends_it():
    given = ["HTTP://LocalHost:3000/", "https://a.example:443", "http://[::1]:80", "http://a:8080", "*"]
    sent = ["http://localhost:3000", "https://a.example", "http://[::1]", "http://a:8080", "*"]
    assert list(map(_origin, given)) == sent
    for text in ("localhost:3000", "http://a.example/app", "https://*.example", "null", ""):
        with pytest.raises(OptionError, match="no path"):
            _origin(text)
