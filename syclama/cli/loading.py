"""From a command's parsed arguments to its options, its model and its engine."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gguf_io import GGUFFile
from syclama.cli.console import say
from syclama.cli.progress import progress
from syclama.cli.values import unescaped
from syclama.files import inspect_model_file, open_model_file, read_text, repository_name, repository_of, text_of
from syclama.fitting import Together, alone
from syclama.layers.network import Network
from syclama.options import ContextOptions, LLMOptions, ModelOptions, PlacementOptions
from syclama.placement import Placement
from syclama.runtime.settings import ContextSettings
from syclama.weights.adjusted import adjusted

# These are slow to import, and `syclama plan` needs none of them.
if TYPE_CHECKING:
    from syclama.llm.engine import Engine
    from syclama.llm.input_processor import InputProcessor
    from syclama.model import Model


def read_given(arguments: argparse.Namespace, text: str | None, file: Path | None) -> str | None:
    """Return the text that one flag gives directly, or another flag in a file. With -e its escapes are read."""
    if file:
        text = read_text(file)
    return unescaped(text) if text and arguments.escape else text


def read_piped() -> str:
    """Return standard input, unless it is a terminal."""
    return "" if sys.stdin.isatty() else text_of(sys.stdin.buffer, "standard input")


def read_placement(arguments: argparse.Namespace) -> Placement:
    return Placement.from_options(PlacementOptions(**PlacementOptions.known_keywords(vars(arguments))))


def inspect_files(arguments: argparse.Namespace) -> tuple[GGUFFile, GGUFFile | None]:
    """Open the files of the model and of its draft model, to plan them. Nothing is downloaded, and no device opened."""
    file = adjusted(inspect_model_file(*_model_name(arguments)), _model_options(arguments), inspect_model_file)
    if arguments.hf_repo_draft is not None:
        return file, inspect_model_file(arguments.hf_repo_draft, repository=True)
    draft_name = vars(arguments).get("model_draft")
    return file, inspect_model_file(draft_name) if draft_name else None


def read_repository(arguments: argparse.Namespace) -> str | None:
    """Return the model's name if that is a repository's."""
    return repository_of(*_model_name(arguments))


def read_model(arguments: argparse.Namespace) -> "Model":
    """Open the model and its devices. No weight is read yet."""
    from syclama.model import open_model

    name, is_repository = _model_name(arguments)
    with progress() as report:
        return open_model(name, read_placement(arguments), _model_options(arguments), is_repository, report)


def read_settings(
    arguments: argparse.Namespace, model: "Model", together: Together = alone, **defaults: Any
) -> ContextSettings:
    """Return the settings of a plain context, with `-c max` resolved, and fit the model for it.

    The flags overrule the command's `defaults`.
    """
    keywords = _keywords(arguments, model.network, defaults)
    settings = ContextSettings.parse(**ContextOptions.known_keywords(keywords))
    # These commands hold a whole batch's logits on the host, and may open several contexts, so the batch stays small.
    settings = replace(settings, n_ubatch_limit=None)
    # Nor do they decode, which is all that a cache of experts is for.
    settings = model.fit(replace(settings, moe_cache_mib=settings.moe_cache_mib or 0), together)
    return model.plan_memory(settings).settings if settings.n_ctx_limit == "memory" else settings


def read_options(arguments: argparse.Namespace, network: Network, **defaults: Any) -> LLMOptions:
    """Return the options of the flags, which overrule the command's `defaults`."""
    keywords = _keywords(arguments, network, defaults)
    keywords["logit_bias"] = dict(keywords.get("logit_bias", ()))
    keywords["override_kv"] = dict(keywords.get("override_kv", ()))
    keywords["chat_template_kwargs"] = keywords.get("chat_template_kwargs", {}) | _reasoning_variables(arguments)
    breakers = keywords.get("dry_sequence_breakers", [])
    while "none" in breakers:  # As in llama.cpp, "none" clears those that came before it.
        breakers = breakers[breakers.index("none") + 1 :]
        keywords["dry_sequence_breakers"] = breakers
    if "stop" in keywords and arguments.escape:
        keywords["stop"] = [unescaped(text) for text in keywords["stop"]]
    if "chat_template_file" in keywords:
        keywords["chat_template_file"] = keywords["chat_template_file"][-1]
    return LLMOptions.from_keywords(keywords)


def start_engine(
    arguments: argparse.Namespace,
    model: "Model",
    check_model: Callable[["InputProcessor"], object] = lambda input_processor: None,
    only_prompt: Sequence[int] | None = None,
    **defaults: Any,
) -> "Engine":
    """Load the model, and allocate its cache. The flags overrule the command's `defaults`.

    `check_model` may refuse the model before any weight is read. If a command knows its `only_prompt`, no memory is set
    aside for other sequences.
    """
    from syclama.llm.engine import Engine, Frontend

    if arguments.hf_repo_draft is not None:
        with progress() as report:
            defaults["model_draft"] = open_model_file(arguments.hf_repo_draft, True, report).path
    options = read_options(arguments, model.network, **model.sampling_defaults, **defaults)
    engine = Engine(model, options, Frontend(say, progress, check_model), only_prompt)
    if len(set(vars(arguments).get("chat_template_file", ()))) > 1:
        say(f"note: --chat-template-file is given twice, and the last counts: {options.chat_template_file}")
    return engine


def _model_name(arguments: argparse.Namespace) -> tuple[str, bool]:
    """Return the model's name, and whether it can only be a repository."""
    if arguments.hf_repo is not None:
        return repository_name(arguments.hf_repo, arguments.hf_file), True
    if arguments.hf_file:
        arguments.usage_error("-hff names a file of the repository that -hf names")
    return arguments.model, False


def _model_options(arguments: argparse.Namespace) -> ModelOptions:
    keywords = ModelOptions.known_keywords(vars(arguments))
    keywords["override_kv"] = dict(keywords.get("override_kv", ()))
    return ModelOptions(**keywords)


def _keywords(arguments: argparse.Namespace, network: Network, defaults: dict[str, Any]) -> dict[str, Any]:
    keywords = defaults | LLMOptions.known_keywords(vars(arguments))
    if keywords.get("n_ctx") == 0:
        keywords["n_ctx"] = network.n_ctx_train
    return keywords


def _reasoning_variables(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the chat template's variables for --reasoning and --reasoning-effort."""
    reasoning = vars(arguments).get("reasoning")
    effort = (vars(arguments).get("reasoning_effort") or "default").strip().lower()
    variables: dict[str, Any] = {}
    if reasoning in ("on", "off"):
        variables["enable_thinking"] = reasoning == "on"
    if effort == "none":
        if reasoning == "on":
            arguments.usage_error(
                "--reasoning-effort none turns thinking off, and --reasoning on turns it on; give one"
            )
        variables["enable_thinking"] = False
    if effort != "default":
        variables["reasoning_effort"] = effort
    return variables
