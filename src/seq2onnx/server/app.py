"""Defines the server's routes, and guards them with the API key and the allowed origins."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.endpoint import Endpoint
from seq2onnx.server.loaded import MODEL_ROUTES
from seq2onnx.server.models import Loaders, Models
from seq2onnx.server.openapi import describe
from seq2onnx.server.responses import error_response, json_response, plain_error_response
from seq2onnx.server.translation.api import TRANSLATION_ROUTES, TranslationEndpoint
from seq2onnx.server.translation.downloads import DOWNLOAD_ROUTE
from seq2onnx.server.validation import bearer_key
from seq2onnx.version import __version__

_ROUTES = "POST /v1/completions, /v1/chat/completions and /translate, and others that GET /openapi.json lists"
_OPEN_ROUTES = ("/", "/languages", "/frontend/settings")


def create_app(loaders: Loaders, config: Config) -> FastAPI:
    """Load the models, and build the ASGI application that serves them."""
    models = Models(loaders, config)
    card = {"object": "model", "created": int(time.time()), "owned_by": "seq2onnx"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        # Off the event loop, which may still be telling clients that the server is stopping.
        await asyncio.to_thread(models.close)

    app = FastAPI(title="seq2onnx", version=__version__, lifespan=lifespan, openapi_url=None)
    endpoint = Endpoint(models, config)
    app.router.routes += [Route(path, endpoint, methods=["POST"]) for path in MODEL_ROUTES]
    translation = TranslationEndpoint(models, config)
    app.router.routes += [Route(path, translation, methods=["POST"]) for path in TRANSLATION_ROUTES]
    app.add_exception_handler(HTTPException, _explain)
    app.add_exception_handler(ApiError, _explain)
    if config.api_key:
        app.add_middleware(_RequireKey, config=config)
    if config.allowed_origins:  # outside the key check, because a preflight request has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    @app.get("/", response_class=HTMLResponse)
    def show_page() -> bytes:
        return Path(__file__).with_name("page.html").read_bytes()

    @app.get("/languages")
    def list_languages() -> Response:
        return json_response(translation.languages())

    @app.get("/frontend/settings")
    async def describe_settings() -> Response:
        return json_response(translation.settings())

    @app.get(DOWNLOAD_ROUTE + "{token}")
    async def download_file(token: str) -> Response:
        return translation.downloads.response(token)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [{"id": name} | card for name in models.served]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response({"id": models.find(name).name} | card)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(generate_latest(models.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    def describe_routes() -> Response:
        return json_response(describe(app, MODEL_ROUTES | TRANSLATION_ROUTES))

    return app


async def _explain(request: Request, error: Exception) -> Response:
    """Turn an error, such as an unknown route, into a response in the shape of the route's API."""
    respond = plain_error_response if _is_libretranslates(request.scope["path"]) else error_response
    if isinstance(error, ApiError):
        return respond(error)
    assert isinstance(error, HTTPException)
    message = f"There is no {request.method} {request.scope['path'][:100]}. This server has {_ROUTES}."
    response = respond(ApiError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


class _RequireKey:
    """A middleware that refuses requests without the API key, except on LibreTranslate's routes.

    `/health` stays open too, because a load balancer's probe has no key.
    """

    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope.get("path", "")
        is_guarded = scope["type"] == "http" and path != "/health" and not _is_libretranslates(path)
        if is_guarded and not self._config.admits(bearer_key(scope)):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            app = error_response(ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


def _is_libretranslates(path: str) -> bool:
    """Tell whether a route is LibreTranslate's. Each of those is open, or else checks the key itself."""
    return path in _OPEN_ROUTES or path in TRANSLATION_ROUTES or path.startswith(DOWNLOAD_ROUTE)
