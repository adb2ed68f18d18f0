"""The flags of the commands that generate: sampling, drafts and the prompt cache, and the scheduler that they make."""

import argparse
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sycl_backend import Device, Error
from syclama import prompt_cache
from syclama.cli import options
from syclama.cli.console import bounded, say
from syclama.context import warn_if_untrained
from syclama.generation import Job, Scheduler
from syclama.generation.drafts import ModelDrafter, NgramDrafter, check_same_vocabulary
from syclama.generation.job import new_sequence
from syclama.generation.prefixes import common_length
from syclama.generation.scheduler import Drafter
from syclama.models import describe
from syclama.placement import Devices
from syclama.runtime.engine import Engine
from syclama.runtime.fit import layout_for
from syclama.runtime.layout import Layout
from syclama.sampling import Sampler

_PENALTIES = "repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"


def _bias(text: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"(\d{1,9})([+-](?:\d+\.?\d*|\.\d+)|-inf)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a token and its bias, such as 15043+1 or 15043-inf")
    return int(parts[1]), float(parts[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument

    def number(*flags: str, range: tuple[Any, ...], default: float, about: str) -> None:
        add(*flags, type=bounded(*range), default=default, metavar="N", help=f"{about} (default: {default})")

    number("-n", "--predict", "--n-predict", range=(int, -2), default=-1, about="tokens to generate; -1 is to the end")
    number("--temp", "--temperature", range=(float, 0), default=0.8, about="0 is greedy")
    number("--top-k", range=(int, 0), default=40, about="0 is off")
    number("--top-p", range=(float, 0, 1), default=0.95, about="1 is off")
    number("--min-p", range=(float, 0, 1), default=0.05, about="0 is off")
    number("-s", "--seed", range=(int, -1), default=-1, about="-1 is random")
    number("--repeat-penalty", range=(float, 0), default=1.0, about="divides the logits of recent tokens")
    number("--presence-penalty", range=(float, -100, 100), default=0.0, about="is taken from them")
    number("--frequency-penalty", range=(float, -100, 100), default=0.0, about="is taken once for each occurrence")
    number("--repeat-last-n", range=(int, -1), default=64, about="how many tokens are recent; -1 is all")
    add(
        "-l",
        "--logit-bias",
        type=_bias,
        action="append",
        default=[],
        metavar="TOKEN+BIAS",
        help="or TOKEN-BIAS, TOKEN-inf",
    )
    add("--ignore-eos", action="store_true", help="never generate an end token")
    add("--prompt-cache", type=Path, metavar="FILE", help="reuse the prompt that this file holds, and save the new one")

    group = parser.add_argument_group("speculative decoding")
    add, source = group.add_argument, group.add_mutually_exclusive_group().add_argument
    source("-md", "--model-draft", metavar="FILE", help="a smaller model with the same vocabulary, to guess ahead")
    source("-hfd", "--hf-repo-draft", metavar="OWNER/MODEL[:QUANT]", help="the same, from Hugging Face")
    source("--spec-type", type=str.lower, choices=("none", "ngram"), help="ngram guesses from the text so far")
    number("--draft-max", "--draft", "--draft-n", range=(int, 0, 255), default=15, about="the most tokens to guess")
    number("--draft-p-min", range=(float, 0, 1), default=0.5, about="how sure a draft model must be to go on")


def add_template_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template-file", type=Path, metavar="FILE", help="a Jinja template in place of the model's"
    )
    parser.add_argument("--jinja", action="store_true", help="accepted: templates are always Jinja")


def template_source(arguments: argparse.Namespace) -> str | None:
    if not (path := arguments.chat_template_file):
        return None
    if not (source := options.read_text(path)).strip():
        raise Error(f"the chat template {path} is empty")
    return source


def sampling(arguments: argparse.Namespace, end_ids: frozenset[int]) -> dict[str, Any]:
    """A sampler's arguments."""
    biases = dict(arguments.logit_bias) | dict.fromkeys(end_ids if arguments.ignore_eos else (), -math.inf)
    named = {name: getattr(arguments, name) for name in ("top_k", "top_p", "min_p", "seed", *_PENALTIES)}
    return named | {"temperature": arguments.temp, "logit_bias": biases}


def make_sampler(arguments: argparse.Namespace, end_ids: frozenset[int], n_vocab: int) -> Sampler:
    sampler = Sampler(**sampling(arguments, end_ids))
    sampler.check_vocabulary(n_vocab)
    return sampler


def token_limit(arguments: argparse.Namespace) -> int | None:
    return arguments.predict if arguments.predict >= 0 else None


def _drafter(arguments: argparse.Namespace, device: Device, layout: Layout) -> Drafter | None:
    """A draft model runs whole on rank 0's device."""
    if arguments.model_draft is None and arguments.hf_repo_draft is None:
        return NgramDrafter(arguments.draft_max) if arguments.spec_type == "ngram" and arguments.draft_max else None
    network = describe(options.open_named(arguments.model_draft, arguments.hf_repo_draft), device.facts)
    check_same_vocabulary(layout.network.weights.file, network.weights.file)
    own = layout_for(device, network, replace(layout.settings, n_slots=max(layout.settings.n_slots, 1)))
    network.weights.upload(device)
    return ModelDrafter(Engine(device, own), layout.network.n_vocab, arguments.draft_max, arguments.draft_p_min)


def load_scheduler(
    arguments: argparse.Namespace, devices: Devices, layout: Layout, job: Job | None = None
) -> Scheduler:
    """With what the prompt cache holds, or as much of it as `job` can use. A bad file is refused before loading."""
    path, saved = arguments.prompt_cache, None
    if path and layout.part.size > 1:
        raise Error("--prompt-cache cannot be combined with several ranks")
    if path and path.exists():
        saved = prompt_cache.Saved(path, layout)
    elif path and not path.parent.is_dir():
        raise Error(f"{path}: cannot write it: there is no folder {path.parent}")
    drafter = _drafter(arguments, devices.device, layout)
    scheduler = Scheduler(devices.load(layout), drafter)
    warn_if_untrained(layout)
    if saved:
        length = min(common_length(saved.positions, np.arange(saved.length)), layout.settings.n_ctx)
        length = min(length, common_length(saved.tokens, np.array(job.tokens[:-1]))) if job else length
        saved.load(scheduler.engine, seq := job.seq if job else new_sequence(), length)
        say(f"prompt cache: {scheduler.engine.length(seq)} of its {saved.length} tokens restored from {path}")
        if not job:
            scheduler.prefixes.keep(seq, saved.tokens.tolist())
    say(f"device: {devices}")
    return scheduler


def save_prompt(path: Path, engine: Engine, seq: Hashable, tokens: Sequence[int]) -> None:
    length = engine.length(seq)
    prompt_cache.save(path, engine, seq, tokens[:length], range(length))
    say(f"prompt cache: {length} tokens saved to {path}")


def save_latest(path: Path | None, scheduler: Scheduler) -> None:
    if path and scheduler.prefixes.kept:
        seq, tokens = list(scheduler.prefixes.kept.items())[-1]
        save_prompt(path, scheduler.engine, seq, tokens.tolist())


def acceptance(drafted: int, accepted: int) -> str:
    return f"draft: {accepted} of {drafted} tokens accepted" + (f" ({accepted / drafted:.0%})" if drafted else "")


def speculates(arguments: argparse.Namespace) -> bool:
    return bool(arguments.model_draft or arguments.hf_repo_draft or arguments.spec_type == "ngram")
