"""Builds the OpenAPI description that `/openapi.json` serves."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema

from seq2onnx.options.generation import OPTIONS, GenerationOptions
from seq2onnx.server.validation import Body

_REFERENCE = "#/components/schemas/{model}"
_RESPONSES = {"200": {"description": "The reply."}, "default": {"description": "An error."}}


def describe(app: FastAPI, bodies: Mapping[str, type[BaseModel]]) -> dict[str, Any]:
    """Describe the app's GET routes, which FastAPI knows, and a POST route for each of the `bodies`."""
    _, found = models_json_schema([(each, "validation") for each in bodies.values()], ref_template=_REFERENCE)
    schemas, paths = found["$defs"], {}
    types = TypeAdapter(GenerationOptions).json_schema()["properties"]
    for path, body in bodies.items():
        for name, option in body.option_of.items() if issubclass(body, Body) else ():
            described = schemas[body.__name__]["properties"].setdefault(name, dict(types[option]))
            described["description"] = OPTIONS[option].metadata["help"]
            described.pop("default", None)  # the checkpoint and the server's flags decide it
        schema = {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}
        content = dict.fromkeys(getattr(body, "media_types", ["application/json"]), schema)
        request = {"required": True, "content": content}
        paths[path] = {"post": {"summary": body.__doc__, "requestBody": request, "responses": _RESPONSES}}
    own = app.openapi()
    components = {"schemas": own["components"]["schemas"] | schemas}
    return own | {"paths": paths | own["paths"], "components": components}
