"""Serves the routes that list, describe, load and unload models. None that describes a model wakes it.

OpenAI's and Anthropic's clients both ask for /v1/models, so an entry there has the fields of both.
"""

from datetime import UTC, datetime
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response

from syclama.generation import Sequence
from syclama.pool import PooledModel
from syclama.server.bodies import Body, Json, name_set
from syclama.server.errors import HttpError
from syclama.server.hosting import Hosting, Runner
from syclama.server.json_output import json_response
from syclama.server.llama_cpp import MEDIA_MARKER
from syclama.server.service import Service

_NO_PAGES = {"active": 0, "cached": 0, "free": 0}


class _NamedModel(Body):
    """The body of /models/load and /models/unload."""

    IGNORED_FIELDS = name_set("model")


def _capabilities(hosting: Hosting, model: PooledModel[Runner]) -> list[str]:
    info = hosting.records[model.name].info
    return [info.kind, "multimodal"] if info.sees_images else [info.kind]


def _model_entry(hosting: Hosting, model: PooledModel[Runner]) -> Json:
    info = hosting.records[model.name].info
    for_openai = {"object": "model", "created": hosting.started, "owned_by": "syclama", "max_model_len": info.n_ctx}
    for_anthropic = {
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(hosting.started, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": info.n_ctx,
        "max_tokens": info.n_ctx,
    }
    inputs = ["text", "image"] if info.sees_images else ["text"]
    status: Json = {"value": model.status}
    if model.failure:
        status |= {"failed": True, "error": model.failure}
    for_llama_cpp = {
        "aliases": list(model.spec.aliases),
        "status": status,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
    }
    return {"id": model.name, "kind": info.kind} | for_openai | for_anthropic | for_llama_cpp


async def list_models(service: Service, request: Request) -> Response:
    hosting = service.hosting
    models = hosting.pool.models
    page = {"has_more": False, "first_id": models[0].name, "last_id": models[-1].name}
    entries = [_model_entry(hosting, model) for model in models]
    # llama.cpp tells its clients to look for "multimodal" in this second list.
    brief = [{"name": each.name, "model": each.name, "capabilities": _capabilities(hosting, each)} for each in models]
    return json_response({"object": "list", "data": entries, "models": brief} | page)


async def get_model(service: Service, request: Request) -> Response:
    name = request.path_params["name"]
    model = service.hosting.find(name)
    if not service.hosting.options.routes_by_name and name != model.name:
        raise HttpError(404, f"the only model here is {model.name}", "model", "model_not_found")
    return json_response(_model_entry(service.hosting, model))


async def load(service: Service, request: Request) -> Response:
    body = await service.parse_body(request, _NamedModel)
    await service.use_model(request, service.named_model(request, body), may_load=True)
    return json_response({"success": True})


async def unload(service: Service, request: Request) -> Response:
    body = await service.parse_body(request, _NamedModel)
    await service.hosting.unload(service.named_model(request, body), request)
    return json_response({"success": True})


async def props(service: Service, request: Request) -> Response:
    hosting = service.hosting
    options = hosting.options
    of_server = {"media_marker": MEDIA_MARKER, "build_info": f"syclama {version('syclama')}"}
    if options.routes_by_name and not request.query_params.get("model"):
        router = {"role": "router", "max_instances": options.max_loaded, "models_autoload": options.autoloads}
        return json_response(router | of_server)
    model = service.named_model(request)
    record = hosting.records[model.name]
    runner = record.runner
    properties = {
        "model_alias": model.name,
        "model_path": record.info.file_name,
        "modalities": {"vision": record.info.sees_images, "audio": False},
        "is_sleeping": model.status == "sleeping",
        "default_generation_settings": {"n_ctx": record.info.n_ctx, "params": {}},
    }
    properties |= record.properties
    if record.properties:
        pages = runner.worker.pages if runner else _NO_PAGES
        ram_bytes = runner.engine.stats().host_cache_bytes if runner else 0
        properties["cache"] = record.properties["cache"] | {"pages": pages, "ram_bytes": ram_bytes}
    return json_response(properties | of_server)


def _slot_progress(sequence: Sequence) -> Json:
    return {
        "n_prompt_tokens": sequence.n_prompt,
        "n_prompt_tokens_cache": sequence.n_cached or 0,
        "n_prompt_tokens_processed": min(sequence.n_evaluated, sequence.n_prompt),
        "next_token": [{"has_next_token": True, "n_decoded": sequence.n_generated}],
    }


async def slots(service: Service, request: Request) -> Response:
    """List the slots. They all share one pool of cache pages, so a request's place in this list may change."""
    runner = service.hosting.records[service.named_model(request).name].runner
    if not runner:
        return json_response([])
    running = runner.engine.stats().running
    settings = runner.engine.memory_plan.settings
    entries = []
    for slot in range(settings.n_slots):
        is_processing = slot < len(running)
        entry = {
            "id": slot,
            "is_processing": is_processing,
            "n_ctx": settings.n_ctx,
            "speculative": bool(runner.engine.draft_source),
        }
        if is_processing:
            entry |= _slot_progress(running[slot])
        entries.append(entry)
    return json_response(entries)


POSTS = {"/models/load": load, "/models/unload": unload}
GETS = {
    "/v1/models": list_models,
    "/models": list_models,
    "/v1/models/{name:path}": get_model,
    "/props": props,
    "/slots": slots,
}
