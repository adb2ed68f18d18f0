"""Describes a loaded model in the fields of llama.cpp's /props."""

from syclama.llm.engine import Engine
from syclama.server.bodies import Json


def properties_of(engine: Engine) -> Json:
    """Return what stays the same while the model is loaded, and so still describes it while it sleeps."""
    input_processor = engine.input_processor
    settings = engine.memory_plan.settings
    defaults = {name: value for name, value in vars(input_processor.defaults).items() if name != "logit_bias"}
    limit = defaults["max_tokens"]
    return {
        "default_generation_settings": {
            "n_ctx": input_processor.n_ctx,
            "params": defaults | {"n_predict": -1 if limit is None else limit},
        },
        "total_slots": settings.n_slots,
        "chat_template": input_processor.template.source if input_processor.has_template else "",
        "device": str(engine.model.devices),
        "cache": {"type_k": settings.type_k.name, "type_v": settings.type_v.name},
    }
