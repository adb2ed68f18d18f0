"""Serves /v1/models. OpenAI's and Anthropic's clients use the same path, so an entry has the fields of both."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from syclama.server.bodies import Json
from syclama.server.errors import HttpError
from syclama.server.json_output import json_response
from syclama.server.service import Service


def _model_entry(service: Service) -> Json:
    n_ctx = service.input_processor.n_ctx
    for_openai = {"object": "model", "created": service.started, "owned_by": "syclama", "max_model_len": n_ctx}
    for_anthropic = {
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.started, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": n_ctx,
        "max_tokens": n_ctx,
    }
    inputs = ["text", "image"] if service.input_processor.sees_images else ["text"]
    for_llama_cpp = {"architecture": {"input_modalities": inputs, "output_modalities": ["text"]}}
    return {"id": service.name} | for_openai | for_anthropic | for_llama_cpp


async def list_models(service: Service, request: Request) -> Response:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    # llama.cpp tells its clients to look for "multimodal" in this second list.
    capabilities = ["completion", "multimodal"] if service.input_processor.sees_images else ["completion"]
    models = [{"name": service.name, "model": service.name, "capabilities": capabilities}]
    return json_response({"object": "list", "data": [_model_entry(service)], "models": models} | page)


async def get_model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        raise HttpError(404, f"the only model here is {service.name}", "model", "model_not_found")
    return json_response(_model_entry(service))


GETS = {"/v1/models": list_models, "/models": list_models, "/v1/models/{name:path}": get_model}
