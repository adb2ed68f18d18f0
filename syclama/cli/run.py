"""syclama run"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path

from sycl_backend import Error
from syclama.cli import generating, options
from syclama.cli.console import explain, interruptible, progress, say, write
from syclama.context import check_fits
from syclama.generation import Job, Scheduler
from syclama.tokenizer import Tokenizer

HELP = "continue a prompt"
_DEFAULT_ROOM = 4096  # tokens to generate into, if neither -n nor -c says


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "the prompt and what is generated")
    prompt = parser.add_argument_group("prompt").add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt", help="the text to continue, as it is, with no chat template")
    prompt.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds it")
    generating.add_arguments(parser)
    options.add_explain(parser.add_argument)


def run(arguments: argparse.Namespace) -> None:
    text = arguments.prompt if arguments.file is None else options.read_text(arguments.file)
    network, devices = options.open_network(arguments)
    with interruptible():
        tokenizer = Tokenizer(network.weights.file)
        prompt = tokenizer.encode(text, special=True)
        if not prompt:
            raise Error("the prompt is empty")
        limit = generating.token_limit(arguments)
        job = Job(
            prompt, generating.make_sampler(arguments, tokenizer.end_ids, network.n_vocab), limit, tokenizer.end_ids
        )
        # Unasked, the context stays within the training length, unless the prompt is past it already.
        spare = network.n_ctx_train - len(prompt)
        room = limit if limit is not None else min(spare, _DEFAULT_ROOM) if spare > 0 else _DEFAULT_ROOM
        layout = options.plan_context(arguments, network, devices, len(prompt) + room)
        check_fits(0, len(prompt), layout.settings.n_ctx)
        layout.check_prompt(0, len(prompt))
        _generate(arguments, generating.load_scheduler(arguments, devices, layout, job), tokenizer, job)


def _generate(arguments: argparse.Namespace, scheduler: Scheduler, tokenizer: Tokenizer, job: Job) -> None:
    engine, stream = scheduler.engine, tokenizer.stream()
    restored, saving_seconds = engine.length(job.seq), 0.0
    began = first_token = time.perf_counter()

    def save() -> None:
        nonlocal saving_seconds
        start = time.perf_counter()
        generating.save_prompt(arguments.prompt_cache, engine, job.seq, job.tokens)
        saving_seconds = time.perf_counter() - start

    def show(token: int, logits: object) -> None:
        showing.close()
        write(stream.push(token))

    job.on_token, job.on_prompt = show, save if arguments.prompt_cache and restored < job.n_prompt - 1 else None
    scheduler.waiting.append(job)
    with ExitStack() as showing:
        report = showing.enter_context(progress())
        while not job.n_generated and not job.ending:
            scheduler.step()
            first_token = time.perf_counter()
            if not job.n_generated and not job.ending:
                report(f"prompt of {job.n_prompt} tokens", engine.length(job.seq), job.n_prompt)
    while not job.ending:
        scheduler.step()
    ended = time.perf_counter()
    if job.error:
        raise job.error
    write(stream.flush())

    say("")
    if job.ending == "length" and job.n_generated != generating.token_limit(arguments):
        say(f"warning: generation stopped because the context of {len(job.tokens)} tokens is full; raise -c")
    if arguments.explain:
        explain(engine)
    if generating.speculates(arguments):
        say(generating.acceptance(job.n_drafted, job.n_accepted))
    say(_speed("prompt", job.n_prompt - restored, job.n_prompt - restored, first_token - began - saving_seconds))
    say(_speed("generation", job.n_generated, job.n_generated - (job.ending == "length"), ended - first_token))


def _speed(what: str, count: int, steps: int, seconds: float) -> str:
    """The first generated token comes from the prompt's pass, so generation has a step fewer than tokens."""
    return f"{what}: {count} tokens" + (f" in {seconds:.2f} s, {steps / seconds:.1f} tokens/s" if steps > 0 else "")
