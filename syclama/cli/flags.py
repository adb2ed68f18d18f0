"""Adding the flags that the commands share. Most are built from the option declarations in `syclama.options`."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from syclama.cli import devices, listing, values
from syclama.cli.console import RunInstead, bounded
from syclama.cli.repeated import Merged, Once, OnceToEnvironment
from syclama.options import (
    DEFAULT_KV_EXACT,
    DEFAULT_N_CTX,
    DEFAULT_N_PARALLEL,
    ContextOptions,
    DraftOptions,
    GenerationOptions,
    ImageOptions,
    LLMOptions,
    ModelOptions,
    Option,
    PlacementOptions,
    UpTo,
    checks,
)
from syclama.runtime.sampling_defaults import OPTIONS_BY_KEY

AddArgument = Callable[..., object]  # This is the `add_argument` method of a parser or of a group.

# By default, `chat` and `serve` take as much of this context as fits. A coding agent's first request fills a third.
CONVERSATION_N_CTX = UpTo(32768)
CONVERSATION_N_CTX_HELP = f"as much of {CONVERSATION_N_CTX.most} and the training length as fits"
SERVER_CACHE_RAM = UpTo(8192)  # In MiB.

_FLASH_ATTENTION_ON = ("on", "auto", "1", "-1", "true", "enabled")
# These options are declared with a default of None, so the help shows the value that they usually get.
_AUTOMATIC_DEFAULTS = {"n_ctx": DEFAULT_N_CTX, "kv_exact": DEFAULT_KV_EXACT, "n_parallel": DEFAULT_N_PARALLEL}
# These are argparse's keywords for the options that a command line spells in its own way.
_SPELLINGS: dict[str, dict[str, Any]] = {
    "n_ctx": {"type": values.context_size, "metavar": "N"},
    "cache_ram": {"type": bounded(int, -1), "metavar": "N"},
    "prompt_cache": {"metavar": "PATH"},
    "prompt_cache_size": {"metavar": "MiB"},
    "dry_sequence_breakers": {"type": values.unescaped, "action": "append", "metavar": "TEXT"},
    "stop": {"action": "append", "metavar": "TEXT"},
    "schema": {"type": values.json_object, "action": Once, "metavar": "JSON"},
    "grammar": {"action": Once},
    "chat_template_file": {"action": "append"},
    "chat_template_kwargs": {"type": values.json_object, "action": Merged, "metavar": "JSON"},
    "embeddings": {"const": True},  # Its default is True only in Python, so the flag must not invert that.
    "n_gpu_layers": {"type": values.gpu_layers, "metavar": "N"},
    "fit": {"type": values.on_or_off, "nargs": "?", "const": True, "metavar": "on|off"},
    "fit_target": {"type": values.margins, "metavar": "MiB"},
    "max_tokens": {"type": values.token_limit},
    "logit_bias": {"type": values.logit_bias, "action": "append", "metavar": "TOKEN+BIAS"},
    "override_kv": {"type": values.metadata_overrides, "action": "extend", "metavar": "KEY=TYPE:VALUE"},
    "override_tensor": {"action": "append", "metavar": "PATTERN=CPU,..."},
    "lora": {"type": lambda text: text.split(","), "action": "extend", "metavar": "FILE"},
    "lora_scaled": {"action": values.ScaledAdapters, "nargs": "+", "metavar": "FILE:SCALE"},
    "tensor_split": {"metavar": "N0,N1,..."},
    "device": {"action": Once, "metavar": "DEVICE"},
}


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """Return how argparse reads an option, judged by its check."""
    match option.check:
        case checks.Range(kind, lowest, highest):
            return {"type": bounded(kind, lowest, highest), "metavar": "N"}
        case checks.OneOf(choices):
            return {"type": str.lower, "choices": choices, "metavar": option.label.split()[-1].upper()}
        case checks.switch:
            return {"action": "store_const", "const": not option.default}
        case checks.path:
            return {"action": Once, "metavar": "FILE"}
    return {}


def add_options(add: AddArgument, names: Iterable[str], **default_help: str) -> None:
    """Add the flags of the named options. A flag that is not given leaves no value in the parsed arguments.

    `default_help` describes the defaults that this command sets in its own way.
    """
    declarations = LLMOptions.declarations()
    for name in names:
        option = declarations[name]
        default = default_help.get(name, _AUTOMATIC_DEFAULTS.get(name, option.default))
        about = option.help
        if default is not None and option.check is not checks.switch:
            about += f" (default: {default})"
        keywords = _argparse_keywords(option) | _SPELLINGS.get(name, {})
        add(*option.flags, dest=name, default=argparse.SUPPRESS, help=about, **keywords)


def add_source_arguments(add: AddArgument) -> None:
    """Add the flags that say how a model is fetched, and those that list models or devices."""
    add("-hff", "--hf-file", action=Once, metavar="FILE", help="the repository's file, in place of :QUANT")
    add("-hft", "--hf-token", action=OnceToEnvironment, dest="HF_TOKEN", metavar="TOKEN", help="for a gated repository")
    add("--offline", action=OnceToEnvironment, dest="HF_HUB_OFFLINE", nargs=0, help="use only what is on disk")
    add("-cl", "--cache-list", action=RunInstead, const=listing.run, help="list the models on disk, and exit")
    add("--list-devices", action=RunInstead, const=devices.run, help="list the devices, and exit")


def add_model_arguments(parser: argparse.ArgumentParser, needs_model: bool = True, **default_help: str) -> None:
    """Add the flags that name a model, and those of its context and its devices."""
    model = parser.add_argument_group("model")
    add_source = model.add_mutually_exclusive_group(required=needs_model).add_argument
    add_source("-m", "--model", action=Once, metavar="FILE", help="a GGUF file, or a Hugging Face repository")
    about = "a Hugging Face repository, fetched once"
    add_source("-hf", "-hfr", "--hf-repo", action=Once, metavar="OWNER/MODEL[:QUANT]", help=about)
    add_source_arguments(model.add_argument)
    add_options(model.add_argument, ModelOptions.declarations())

    context = parser.add_argument_group("context")
    add_options(context.add_argument, ContextOptions.declarations(), **default_help)

    add = parser.add_argument_group("device").add_argument
    add_options(add, PlacementOptions.declarations(), fit="on")
    about = "accepted: every path is flash attention"
    add("-fa", "--flash-attn", type=str.lower, nargs="?", choices=_FLASH_ATTENTION_ON, metavar="on", help=about)


def add_generating_arguments(parser: argparse.ArgumentParser, chats: bool = False) -> None:
    """Add the flags of sampling, formats and drafts. A command that `chats` also gets templates and images."""
    group = parser.add_argument_group("generation")
    add = group.add_argument
    default_help = {name: f"the model's, or {getattr(GenerationOptions, name)}" for name in OPTIONS_BY_KEY.values()}
    default_help["dry_sequence_breakers"] = r'\n, :, " and *'
    names = [name for name in GenerationOptions.declarations() if chats or name != "reasoning_budget"]
    add_options(add, [*names, "stop", "prompt_cache", "prompt_cache_size", "prompt_cache_ro"], **default_help)

    add_format = group.add_mutually_exclusive_group().add_argument
    add_options(add_format, ["schema", "grammar"])
    in_file: dict[str, Any] = {"action": Once, "default": argparse.SUPPRESS, "metavar": "FILE"}
    read_schema = values.from_file(values.json_object)
    add_format("-jf", "--json-schema-file", dest="schema", type=read_schema, help="a schema's file", **in_file)
    add_format("--grammar-file", dest="grammar", type=values.from_file(str), help="a grammar's file", **in_file)

    add("-e", "--escape", action="store_true", help=r"read \n, \t and the like in the prompt, -sys and -r")
    add("--no-escape", dest="escape", action="store_false", help="leave backslashes as they are (the default)")
    if chats:
        add_options(add, ["chat_template_file", "chat_template_kwargs"])
        add("-rea", "--reasoning", type=str.lower, choices=("on", "off", "auto"), help="the template's enable_thinking")
        add("--reasoning-effort", metavar="LEVEL", help="the template's reasoning_effort; none turns thinking off")
        add("--jinja", action="store_true", help="accepted: templates are always Jinja")
    add_explain(add)
    add_draft_arguments(parser)
    if chats:
        add_image_arguments(parser)


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument_group("images").add_argument, ImageOptions.declarations())


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculative decoding")
    add_source = group.add_mutually_exclusive_group().add_argument
    add_options(add_source, ["model_draft"])
    repository_flags = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
    add_source(*repository_flags, action=Once, metavar="OWNER/MODEL[:QUANT]", help="a draft model from Hugging Face")
    add_options(group.add_argument, [name for name in DraftOptions.declarations() if name != "model_draft"])


def add_explain(add: AddArgument) -> None:
    add("--explain", action="store_true", help="print the kernels and attention paths that ran, and why")
