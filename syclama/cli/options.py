"""Flags from the table of options, and back. Only what a command line spells in its own way is here."""

import argparse
import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama import options
from syclama.cli import devices, listing
from syclama.cli.console import Instead, bounded, progress, say
from syclama.cli.repeated import Merged, Once, OnceToEnvironment
from syclama.files import open_model_file, read_text, repository_name, text_of
from syclama.layers.network import Network
from syclama.llm import LLM
from syclama.llm.engine import Command
from syclama.model import Model, open_model
from syclama.options import ContextOptions, DraftOptions, GenerationOptions, LLMOptions, ModelOptions, PlacementOptions
from syclama.placement import Placement
from syclama.runtime.sampling_defaults import OPTIONS_BY_KEY
from syclama.runtime.settings import ContextSettings
from syclama.weights.adjusted import adjusted

_FLASH_ATTENTION = "on", "auto", "1", "-1", "true", "enabled"
LONGEST_UNASKED = options.Preferred(32768)  # tokens for a conversation; an agent's first request has a third of that
FITTING = f"as much of {LONGEST_UNASKED} and the training length as fits"


def _bias(text: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"(\d{1,9})([+-](?:\d+\.?\d*|\.\d+)|-inf)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a token and its bias, such as 15043+1 or 15043-inf")
    return int(parts[1]), float(parts[2])


def _overrides(text: str) -> list[tuple[str, Any]]:
    kinds: dict[str, Any] = {"int": int, "float": float, "str": str, "bool": {"true": True, "false": False}.__getitem__}
    pairs = []
    for item in re.split(r",(?=[\w.-]+=\w+:)", text):
        key, _, typed = item.partition("=")
        kind, _, value = typed.partition(":")
        try:
            pairs.append((key, kinds[kind.lower()](value if kind.lower() == "str" else value.lower())))
        except (KeyError, ValueError):
            raise argparse.ArgumentTypeError(f"{item!r} is not KEY=TYPE:VALUE with int, float, bool or str") from None
    return pairs


class _ScaledAdapters(argparse.Action):
    """FILE:SCALE,... or, as llama.cpp had it before, FILE SCALE."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        pairs = [values] if len(values) > 1 else [item.rpartition(":")[::2] for item in values[0].split(",")]
        try:
            setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *((f, float(s)) for f, s in pairs)])
        except ValueError:
            raise argparse.ArgumentError(self, f"{' '.join(values)!r} is not FILE:SCALE") from None


def _layers(text: str) -> float:
    return -1 if text.lower() in ("all", "auto") else bounded(int, -2)(text)


def _token_limit(text: str) -> float | None:
    return limit if (limit := bounded(int, -2)(text)) >= 0 else None


def _context_size(text: str) -> float:
    return options.context_size("", text) if text.strip().lower() == "max" else bounded(int, 0)(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it is not a JSON object")
    return value


def _from_file(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def read(name: str) -> Any:
        try:
            if not (text := read_text(Path(name))).strip():
                raise Error(f"{name} is empty")
            return parse(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def unescaped(text: str) -> str:
    """As llama.cpp's -e has it. A backslash before anything else stays."""

    def meaning(match: re.Match[bytes]) -> bytes:
        return codecs.decode(match[0], "unicode_escape").encode("latin-1")

    escaped = text.encode(errors="surrogatepass")
    return re.sub(rb"\\([nrt'\"\\]|x[0-9a-fA-F]{2})", meaning, escaped).decode(errors="surrogateescape")


_SPELLINGS: dict[str, dict[str, Any]] = {
    "n_ctx": {"type": _context_size, "metavar": "N"},
    "dry_sequence_breakers": {"type": unescaped, "action": "append", "metavar": "TEXT"},
    "stop": {"action": "append", "metavar": "TEXT"},
    "schema": {"type": _json_object, "action": Once, "metavar": "JSON"},
    "grammar": {"action": Once},
    "chat_template_file": {"action": "append"},
    "chat_template_kwargs": {"type": _json_object, "action": Merged, "metavar": "JSON"},
    "embeddings": {"const": True},  # It is on by default only in Python.
    "n_gpu_layers": {"type": _layers},
    "max_tokens": {"type": _token_limit},
    "logit_bias": {"type": _bias, "action": "append", "metavar": "TOKEN+BIAS"},
    "override_kv": {"type": _overrides, "action": "extend", "metavar": "KEY=TYPE:VALUE"},
    "lora": {"type": lambda text: text.split(","), "action": "extend", "metavar": "FILE"},
    "lora_scaled": {"action": _ScaledAdapters, "nargs": "+", "metavar": "FILE:SCALE"},
    "device": {"action": Once, "metavar": "DEVICE"},
}


def add_options(add: Callable[..., object], names: Iterable[str], **defaults: str) -> None:
    """A flag that is not given leaves no value. `defaults` describe those that a command sets in its own way."""
    for name in names:
        option, how = options.table()[name], dict[str, Any]()
        match option.check:
            case options.Range(kind, lowest, highest):
                how = {"type": bounded(kind, lowest, highest), "metavar": "N"}
            case options.OneOf(choices):
                how = {"type": str.lower, "choices": choices, "metavar": option.what.split()[-1].upper()}
            case options.switch:
                how = {"action": "store_const", "const": not option.default}
            case options.path:
                how = {"action": Once, "metavar": "FILE"}
        shown = defaults.get(name, None if option.check is options.switch else option.default)
        about = option.help + ("" if shown is None else f" (default: {shown})")
        add(*option.flags, dest=name, default=argparse.SUPPRESS, help=about, **how | _SPELLINGS.get(name, {}))


def add_source_arguments(add: Callable[..., object]) -> None:
    add("-hff", "--hf-file", action=Once, metavar="FILE", help="the repository's file, in place of :QUANT")
    add("-hft", "--hf-token", action=OnceToEnvironment, dest="HF_TOKEN", metavar="TOKEN", help="for a gated repository")
    add("--offline", action=OnceToEnvironment, dest="HF_HUB_OFFLINE", nargs=0, help="use only what is on disk")
    add("-cl", "--cache-list", action=Instead, const=listing.run, help="list the models on disk, and exit")
    add("--list-devices", action=Instead, const=devices.run, help="list the devices, and exit")


def add_model_arguments(parser: argparse.ArgumentParser, **defaults: str) -> None:
    source = (group := parser.add_argument_group("model")).add_mutually_exclusive_group(required=True)
    source.add_argument("-m", "--model", action=Once, metavar="FILE", help="a GGUF file, or a Hugging Face repository")
    source.add_argument(
        "-hf",
        "-hfr",
        "--hf-repo",
        action=Once,
        metavar="OWNER/MODEL[:QUANT]",
        help="a Hugging Face repository, fetched once",
    )
    add_source_arguments(group.add_argument)
    add_options(group.add_argument, options.table(ModelOptions))
    add_options(parser.add_argument_group("context").add_argument, options.table(ContextOptions), **defaults)
    add_options(add := parser.add_argument_group("device").add_argument, options.table(PlacementOptions))
    about = "accepted: every path is flash attention"
    add("-fa", "--flash-attn", type=str.lower, nargs="?", choices=_FLASH_ATTENTION, metavar="on", help=about)


def add_generating_arguments(parser: argparse.ArgumentParser, chats: bool = False) -> None:
    add = (group := parser.add_argument_group("generation")).add_argument
    defaults = {name: f"the model's, or {options.default(name)}" for name in OPTIONS_BY_KEY.values()}
    defaults["dry_sequence_breakers"] = r'\n, :, " and *'
    names = [name for name in options.table(GenerationOptions) if chats or name != "reasoning_budget"]
    add_options(add, [*names, "stop", "prompt_cache", "prompt_cache_ro"], **defaults)
    add_options(hold := group.add_mutually_exclusive_group().add_argument, ["schema", "grammar"])
    in_file: dict[str, Any] = {"action": Once, "default": argparse.SUPPRESS, "metavar": "FILE"}
    hold("-jf", "--json-schema-file", dest="schema", type=_from_file(_json_object), help="a schema's file", **in_file)
    hold("--grammar-file", dest="grammar", type=_from_file(str), help="a grammar's file", **in_file)
    add("-e", "--escape", action="store_true", help=r"read \n, \t and the like in the prompt, -sys and -r")
    add("--no-escape", dest="escape", action="store_false", help="do not (the default)")
    if chats:
        add_options(add, ["chat_template_file", "chat_template_kwargs"])
        add("-rea", "--reasoning", type=str.lower, choices=("on", "off", "auto"), help="the template's enable_thinking")
        add("--reasoning-effort", metavar="LEVEL", help="its reasoning_effort; none turns thinking off")
        add("--jinja", action="store_true", help="accepted: templates are always Jinja")
    add_explain(add)
    add_draft_arguments(parser)


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    group, sources = parser.add_argument_group("speculative decoding"), ("model_draft",)
    add_options(source := group.add_mutually_exclusive_group().add_argument, sources)
    source(
        "-hfd",
        "-hfrd",
        "--hf-repo-draft",
        "--spec-draft-hf",
        action=Once,
        metavar="OWNER/MODEL[:QUANT]",
        help="a draft model from Hugging Face",
    )
    add_options(group.add_argument, (name for name in options.table(DraftOptions) if name not in sources))


def add_explain(add: Callable[..., object]) -> None:
    add("--explain", action="store_true", help="print the kernels and attention paths that ran, and why")


def _named(arguments: argparse.Namespace) -> tuple[str, bool]:
    if arguments.hf_repo is None:
        if arguments.hf_file:
            arguments.misuse("-hff names a file of the repository that -hf names")
        return arguments.model, False
    return repository_name(arguments.hf_repo, arguments.hf_file), True


def read_given(arguments: argparse.Namespace, text: str | None, file: Path | None) -> str | None:
    """A text that one flag gives, or another's file."""
    text = read_text(file) if file else text
    return unescaped(text) if text and arguments.escape else text


def read_piped() -> str:
    return text_of(sys.stdin.buffer, "standard input") if not sys.stdin.isatty() else ""


def _adjustments(arguments: argparse.Namespace) -> dict[str, Any]:
    given = options.within(ModelOptions, vars(arguments))
    return given | {"override_kv": dict(given.get("override_kv", ()))}


def open_file(arguments: argparse.Namespace) -> GGUFFile:
    with progress() as report:
        return adjusted(open_model_file(*_named(arguments), report), _adjustments(arguments))


def read_placement(arguments: argparse.Namespace) -> Placement:
    return Placement.of(options.within(PlacementOptions, vars(arguments)))


def read_model(arguments: argparse.Namespace) -> Model:
    """No weight is read yet."""
    name, repository = _named(arguments)
    with progress() as report:
        return open_model(name, read_placement(arguments), repository, report, **_adjustments(arguments))


def _given(arguments: argparse.Namespace, network: Network, defaults: dict[str, Any]) -> dict[str, Any]:
    given = defaults | options.within(LLMOptions, vars(arguments))
    return given | ({"n_ctx": network.n_ctx_train} if given.get("n_ctx") == 0 else {})


def read_settings(arguments: argparse.Namespace, model: Model, **defaults: Any) -> ContextSettings:
    given = _given(arguments, model.network, defaults)
    settings = ContextSettings.parse(n_slots=given.get("n_parallel", 0), **options.within(ContextOptions, given))
    return model.plan_memory(settings).settings if isinstance(settings.n_ctx, options.Preferred) else settings


def _reasoning_variables(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the chat template's variables for --reasoning and --reasoning-effort."""
    reasoning = vars(arguments).get("reasoning")
    effort = (vars(arguments).get("reasoning_effort") or "default").strip().lower()
    variables: dict[str, Any] = {}
    if reasoning in ("on", "off"):
        variables["enable_thinking"] = reasoning == "on"
    if effort == "none":
        if reasoning == "on":
            arguments.misuse("--reasoning-effort none turns thinking off, and --reasoning on turns it on; give one")
        variables["enable_thinking"] = False
    if effort != "default":
        variables["reasoning_effort"] = effort
    return variables


def read_options(arguments: argparse.Namespace, network: Network, **defaults: Any) -> dict[str, Any]:
    """The `LLMOptions` that a model which is open already can take."""
    given, settled = _given(arguments, network, defaults), options.table(PlacementOptions) | options.table(ModelOptions)
    given = {name: value for name, value in given.items() if name not in settled}
    given["logit_bias"] = dict(given.get("logit_bias", ()))
    if "none" in (breakers := given.get("dry_sequence_breakers", ())):
        given["dry_sequence_breakers"] = breakers[len(breakers) - breakers[::-1].index("none") :]
    if "stop" in given and arguments.escape:
        given["stop"] = [unescaped(text) for text in given["stop"]]
    given["chat_template_kwargs"] = given.get("chat_template_kwargs", {}) | _reasoning_variables(arguments)
    if "chat_template_file" in given:
        given["chat_template_file"] = given["chat_template_file"][-1]
    if arguments.hf_repo_draft is not None:
        with progress() as report:
            given["model_draft"] = open_model_file(arguments.hf_repo_draft, True, report).path
    return given


def read_llm(arguments: argparse.Namespace, model: Model, command: Command, **defaults: Any) -> LLM:
    given = read_options(arguments, model.network, **defaults)
    llm = LLM(model, _command=replace(command, tell=say, progress=progress), **given)
    if len(set(vars(arguments).get("chat_template_file", ()))) > 1:
        say(f"note: --chat-template-file is given twice, and the last counts: {given['chat_template_file']}")
    return llm
