"""The peer: llama.cpp on the CPU, through the C API of `llama-cpp-python`, which pip compiles for this machine."""

import ctypes
import weakref
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from bench.speed.contender import FILL_BLOCK, Contender, Test
from dequant.centred import CENTRED_FORMATS
from sycl_backend import Error


@cache
def library(verbose: bool) -> Any:
    import llama_cpp

    if not verbose:
        llama_cpp.quiet = llama_cpp.llama_log_callback(lambda *_: None)  # kept, so that it outlives this call
        llama_cpp.llama_log_set(llama_cpp.quiet, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


class PeerSetting(NamedTuple):
    type_k: str
    type_v: str
    flash: bool


def settings_for(type_k: str, type_v: str) -> list[PeerSetting]:
    """Flash attention on and off, of which the faster counts. A quantized V needs it on."""
    for name in {type_k, type_v} & CENTRED_FORMATS.keys():
        raise Error(f"llama.cpp has no {name} cache; measure it without --peer, beside q4_0")
    modes = (True, False) if type_v in ("f32", "f16", "bf16") else (True,)
    return [PeerSetting(type_k, type_v, flash) for flash in modes]


class PeerModel:
    def __init__(self, path: Path, rewinds: bool, verbose: bool) -> None:
        """A model with windows or recurrent states neither `rewinds` nor takes copies of a block. Its deep caches are
        evaluated in full, once, and restored."""
        self.llama, self.rewinds = library(verbose), rewinds
        self.filled: dict[tuple[PeerSetting, int], Any] = {}
        self.handle = self.llama.llama_model_load_from_file(bytes(path), self.llama.llama_model_default_params())
        if not self.handle:
            raise Error(f"llama.cpp cannot load {path}; -v shows its log")
        weakref.finalize(self, self.llama.llama_model_free, self.handle)


class Peer(Contender):
    def __init__(
        self,
        test: Test,
        model: PeerModel,
        n_vocab: int,
        setting: PeerSetting,
        threads: int,
        n_batch: int,
        n_ubatch: int,
    ) -> None:
        super().__init__(test, n_vocab)
        self.setting, self._model, self._n_batch, llama = setting, model, n_batch, model.llama
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = test.n_ctx, n_batch, n_ubatch
        options.n_threads = options.n_threads_batch = threads
        options.type_k, options.type_v = (gguf.GGMLQuantizationType[name.upper()] for name in setting[:2])
        options.flash_attn_type = int(setting.flash)
        options.swa_full = False  # as in llama-bench
        if model.rewinds and test.n_depth >= 2 * FILL_BLOCK:  # copies pass through a second sequence
            options.n_seq_max, options.kv_unified = 2, True
        self._context = llama.llama_init_from_model(model.handle, options)
        if not self._context:
            raise Error(
                f"llama.cpp cannot make a context with a {setting.type_k}/{setting.type_v} cache; -v shows its log"
            )
        weakref.finalize(self, llama.llama_free, self._context)
        self._memory = llama.llama_get_memory(self._context)

    def evaluate(self, tokens: list[int]) -> None:
        llama = self._model.llama
        for first in range(0, len(tokens), self._n_batch):
            part = tokens[first : first + self._n_batch]
            array = (llama.llama_token * len(part))(*part)
            if status := llama.llama_decode(self._context, llama.llama_batch_get_one(array, len(part))):
                raise Error(f"llama.cpp failed to decode, with status {status}; -v shows its log")
        llama.llama_synchronize(self._context)

    def truncate(self, length: int) -> None:
        llama = self._model.llama
        llama.llama_memory_seq_rm(self._memory, 0, length if self._model.rewinds else -1, -1)
        if length and not self._model.rewinds:
            self._restore(self._model.filled[self.setting, length], 0)
        if (held := llama.llama_memory_seq_pos_max(self._memory, 0) + 1) != length:
            raise Error(f"llama.cpp's cache holds {held} positions, where the test needs {length}")

    def _save(self) -> Any:
        llama = self._model.llama
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, 0))()
        llama.llama_state_seq_get_data(self._context, state, len(state), 0)
        return state

    def _restore(self, state: Any, seq: int) -> None:
        if not self._model.llama.llama_state_seq_set_data(self._context, state, len(state), seq):
            raise Error("llama.cpp could not copy its cache; -v shows its log")

    def fill(self) -> None:
        model, depth = self._model, self.test.n_depth
        if model.rewinds or not depth:
            return super().fill()
        if (self.setting, depth) not in model.filled:
            self.evaluate([self._tokens[index % FILL_BLOCK] for index in range(depth)])
            model.filled[self.setting, depth] = self._save()
        self.truncate(depth)

    def repeat_block(self, copies: int) -> None:
        llama, state = self._model.llama, self._save()
        for copy in range(1, copies + 1):
            self._restore(state, 1)
            llama.llama_memory_seq_add(self._memory, 1, -1, -1, copy * FILL_BLOCK)
            llama.llama_memory_seq_cp(self._memory, 1, 0, -1, -1)
            llama.llama_memory_seq_rm(self._memory, 1, -1, -1)
