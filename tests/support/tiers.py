"""Sorts the tests into two tiers, and keeps the first one away from what only the second may use.

The second tier holds the external tests: those that need a download, Node, a browser or Ray.
SEQ2ONNX_TEST_TIER chooses a tier, 1 or 2. Without it, pytest runs both.
"""

import os
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TIER = {"": None, "1": 1, "2": 2}[os.environ.get("SEQ2ONNX_TEST_TIER", "")]
PUBLISHED_MODELS = ("google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base")
REMEDY = "That belongs in the second tier: mark the test `external`. See CONTRIBUTING.md."

hub_requests = []


def tier_of(item):
    """Return 2 if the test has the `external` mark or fixture, or a published model as a parameter."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names_a_model = any(isinstance(value, str) and value in PUBLISHED_MODELS for value in parameters)
    is_marked = item.get_closest_marker("external") or "external" in item.fixturenames
    return 2 if names_a_model or is_marked else 1


def cut_off_external_services():
    """Hide Ray and the package index, and replace the Hub with a server that notes and refuses requests.

    This must run before huggingface_hub is imported, which reads the environment only once.
    """
    hub = ThreadingHTTPServer(("127.0.0.1", 0), _RefusingHandler)
    hub.empty_cache = tempfile.TemporaryDirectory(prefix="seq2onnx-no-hub-")
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    os.environ["HF_HUB_CACHE"] = hub.empty_cache.name
    os.environ.pop("HF_HUB_OFFLINE", None)  # which would hide the requests
    os.environ["PIP_NO_INDEX"] = "1"
    sys.modules["ray"] = None


class _RefusingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub_requests.append(self.path)
        self.send_error(404)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass
