"""From the flags of `syclama serve` to the models that it offers, each with its own arguments."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import gguf_io
from gguf_io.auxiliary import is_never_a_model
from host_os import available_memory
from sycl_backend import Error
from syclama.cli import flags, loading
from syclama.cli.presets import ALL_MODELS, UNSET, Preset, PresetReader
from syclama.cli.summary import explain
from syclama.devices import Devices
from syclama.llm.cache_folder import names_folder
from syclama.llm.engine import Engine
from syclama.llm.input_processor import InputProcessor
from syclama.model import Model
from syclama.options import DraftOptions, LLMOptions, UpTo
from syclama.placement import RANK_SPLITS
from syclama.pool import ModelInfo, ModelSpec, describe, models_in
from syclama.vision import KINDS

# Beside other models, an embedder or a reranker takes at most this context by default. Its texts are short.
_POOLING_N_CTX = UpTo(8192)
# Where all models are given these, only those that generate text get them. Others would refuse them.
_FOR_GENERATING = {"type_k", "type_v", "schema", "grammar", "hf_repo_draft"}
_FOR_GENERATING |= DraftOptions.declarations().keys()
_OF_ONE_MODEL = {"model": "model", "hf_repo": "hf-repo", "hf_file": "hf-file", "alias": "alias", "mmproj": "mmproj"}

Values = dict[str, Any]  # These are arguments by name.


def only_model(arguments: argparse.Namespace) -> ModelSpec:
    """Return the model of -m or -hf. It is fetched now, if need be."""
    if _sleep_seconds(arguments):
        _refuse_ranks(arguments, "--sleep-idle-seconds")
    # The first load takes the model that is opened here, and any later one opens it again.
    opened = [loading.read_model(arguments)]
    file = opened[0].network.weights.file

    def open_model() -> Model:
        return opened.pop() if opened else loading.read_model(arguments)

    defaults = {"n_ctx": flags.CONVERSATION_N_CTX, "cache_ram": flags.SERVER_CACHE_RAM}
    spec = _spec(arguments.alias or file.path.name, describe(file), arguments, defaults)
    return replace(spec, open=open_model)


def several_models(arguments: argparse.Namespace, reader: PresetReader) -> list[ModelSpec]:
    """Return the models of the caches or of --models-dir, and those that --models-preset adds.

    As in llama.cpp, the command line overrules a model's section, which overrules `[*]`.
    """
    presets = reader.read(arguments.models_preset) if arguments.models_preset else {}
    for_all = presets.pop(ALL_MODELS, Preset(""))
    command_line = reader.given(arguments)
    _refuse_if_for_one_model(command_line, "--")
    _refuse_if_for_one_model(for_all.values, f"{for_all.place}: ")
    own_values = _with_presets(_found_models(arguments.models_dir), presets)
    if not own_values:
        where = f"in {arguments.models_dir}" if arguments.models_dir else "on disk"
        raise Error(f"there is no model {where}; give one with -m or -hf, or fetch some with `syclama pull`")

    models: dict[str, tuple[ModelInfo, argparse.Namespace]] = {}
    for name, own in own_values.items():
        own_arguments = _merged(reader, for_all.values, own, command_line)
        info = _inspect(own_arguments)
        if info.kind != "completion":
            own_arguments = _merged(reader, _for_pooling(for_all.values), own, _for_pooling(command_line))
        _refuse_ranks(own_arguments, "several models")
        Devices(loading.read_placement(own_arguments))  # This refuses a device that does not exist.
        models[name] = (info, own_arguments)
    _refuse_shared_cache_file([own_arguments for _, own_arguments in models.values()])

    n_generating = sum(info.kind == "completion" for info, _ in models.values())
    cache_ram = _share_of_cache_ram(min(n_generating, arguments.models_max or n_generating))
    specs = []
    for name, (info, own_arguments) in models.items():
        defaults = {"n_ctx": _default_n_ctx(info), "cache_ram": cache_ram}
        aliases = tuple(filter(None, map(str.strip, (own_arguments.alias or "").split(","))))
        loads_at_start = vars(own_arguments).get("load_on_startup", False)
        specs.append(
            replace(_spec(name, info, own_arguments, defaults), aliases=aliases, loads_at_start=loads_at_start)
        )
    return specs


def _spec(name: str, info: ModelInfo, arguments: argparse.Namespace, defaults: Values) -> ModelSpec:
    defaults = defaults | {"embeddings": False}  # A chat model's embeddings are poor, so it must be told to give them.

    def options(model: Model) -> LLMOptions:
        return loading.read_options(arguments, model.network, **defaults)

    @contextmanager
    def start(model: Model) -> Iterator[Engine]:
        with loading.start_engine(arguments, model, check_model=_check_model, **defaults) as engine:
            if engine.cache_file:
                engine.cache_file.tell_loaded()
            yield engine
            if arguments.explain:
                explain(engine.executor)

    open_model = partial(loading.read_model, arguments)
    return ModelSpec(name, info, open_model, options, start, sleep_seconds=_sleep_seconds(arguments))


def _check_model(input_processor: InputProcessor) -> object:
    """Refuse at once a file with no tokenizer, or with a template that does not compile."""
    input_processor.tokenizer.encode("")
    return input_processor.has_template and input_processor.template


def _sleep_seconds(arguments: argparse.Namespace) -> float | None:
    seconds: float = arguments.sleep_idle_seconds
    return seconds if seconds > 0 else None


def _default_n_ctx(info: ModelInfo) -> UpTo:
    return flags.CONVERSATION_N_CTX if info.kind == "completion" else _POOLING_N_CTX


def _share_of_cache_ram(n_models: int) -> UpTo:
    """Models that may be loaded together divide the default of --cache-ram between them."""
    total_mib = min(flags.SERVER_CACHE_RAM.most, (available_memory() >> 20) // 4)
    return UpTo(total_mib // max(n_models, 1))


def _found_models(folder: Path | None) -> dict[str, Values]:
    if folder is None:
        return dict(_stored_models())
    found = {}
    for name, files in models_in(folder.expanduser()).items():
        paths = {"model": files.model, "mmproj": files.projector, "model_draft": files.draft}
        found[name] = {key: str(path) for key, path in paths.items() if path}
    return found


def _stored_models() -> Iterator[tuple[str, Values]]:
    for model in gguf_io.stored_models():
        path = model.parts[0]
        if is_never_a_model(path.name):
            continue
        # A repository's name also finds its projector. A file that belongs to none is listed by its own name.
        is_of_repository = "/" in model.name and not Path(model.name).is_absolute()
        yield (model.name, {"hf_repo": model.name}) if is_of_repository else (path.name, {"model": str(path)})


def _with_presets(found: dict[str, Values], presets: dict[str, Preset]) -> dict[str, Values]:
    """A section adds flags to the model that has its name, or else names a model of its own."""
    models = dict(found)
    for section, preset in presets.items():
        matches = [name for name in models if name.casefold() == section.casefold()]
        name = matches[0] if matches and section not in matches else section
        if preset.values.get("model") or preset.values.get("hf_repo"):
            models[name] = preset.values
        elif matches:
            models[name] = models[name] | preset.values
        else:
            raise Error(f"{preset.place}: there is no model {section}; correct its name, or add `model = FILE`")
    return models


def _merged(reader: PresetReader, *layers: Values) -> argparse.Namespace:
    """Return the arguments of one model. Each of `layers` overrules those before it."""
    values: Values = {}
    for layer in layers:
        if layer.get("hf_repo_draft") or layer.get("spec_type") in ("none", "ngram"):
            values.pop("model_draft", None)
        values |= layer
    if values.get("no_mmproj") is True:
        values.pop("mmproj", None)
    values = {name: value for name, value in values.items() if value is not UNSET}
    return argparse.Namespace(**reader.defaults | values | {"usage_error": _raise_error})


def _raise_error(message: str) -> NoReturn:
    raise Error(message)


def _for_pooling(values: Values) -> Values:
    return {name: value for name, value in values.items() if name not in _FOR_GENERATING}


def _inspect(arguments: argparse.Namespace) -> ModelInfo:
    """Describe a model from its header. One that cannot be read is still listed, and its first request says why."""
    info = ModelInfo()
    with suppress(Error, gguf_io.FileError, OSError):
        file, _ = loading.inspect_files(arguments)
        info = describe(file)
        n_ctx = vars(arguments).get("n_ctx", _default_n_ctx(info))
        if isinstance(n_ctx, UpTo):
            n_ctx = min(n_ctx.most, info.n_ctx or n_ctx.most)
        info = info._replace(n_ctx=n_ctx or info.n_ctx, sees_images="mmproj" in arguments)
        repository = loading.read_repository(arguments)
        if repository and not info.sees_images and "no_mmproj" not in arguments:
            projector = gguf_io.inspect_projector(repository, file.path, KINDS)
            info = info._replace(sees_images=bool(projector and gguf_io.projector_type(projector, KINDS)))
    return info


def _refuse_if_for_one_model(values: Values, prefix: str) -> None:
    for name, key in _OF_ONE_MODEL.items():
        if name in values:
            raise Error(f"{prefix}{key} belongs to one model; put it in that model's section of --models-preset")


def _refuse_ranks(arguments: argparse.Namespace, feature: str) -> None:
    split = loading.read_placement(arguments).split
    if split in RANK_SPLITS:
        raise Error(f"-sm {split} cannot be combined with {feature}, since its processes hold one model for good")


def _refuse_shared_cache_file(all_arguments: list[argparse.Namespace]) -> None:
    """A prompt cache that is a single file belongs to one model, and any other would refuse it."""
    seen = set()
    for arguments in all_arguments:
        name = vars(arguments).get("prompt_cache")
        if name and not names_folder(name):
            if Path(name).resolve() in seen:
                raise Error(
                    f"--prompt-cache {name} is a single file, which serves one model; give a folder, as in cache/"
                )
            seen.add(Path(name).resolve())
