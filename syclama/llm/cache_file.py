"""Decides when `--prompt-cache FILE` is restored and saved. runtime/prompt_cache.py reads and writes the file."""

import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from gguf_io.writer import is_read_only
from sycl_backend import Error
from syclama.notices import note
from syclama.runtime import prompt_cache
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.kv_cache import MIN_CACHED_PREFIX
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation
from syclama.runtime.prompt import common_prefix_length


class CacheFile:
    """A prompt cache's file. It holds one sequence, which `_is_worth_saving` guards against needless replacement."""

    def __init__(self, path: Path, memory_plan: MemoryPlan, read_only: bool, tell: Callable[[str], None]) -> None:
        """Check the file, so that a wrong one is refused before any weight is loaded."""
        require_generation(memory_plan.network)
        if memory_plan.shard.size > 1:
            raise Error("--prompt-cache cannot be combined with several ranks")
        self.path = path
        self.read_only = read_only
        self._tell = tell
        self._saved = prompt_cache.PromptCache(path, memory_plan) if path.exists() else None
        self._keys = self._saved.keys() if self._saved else np.zeros(0, np.int64)
        self._length = self._saved.length if self._saved else 0
        self._n_loaded = 0
        # A quantized cache keeps its last `kv_exact` positions in FP16 too, as its "exact ends". A file that has fewer
        # of those than this context is worth saving again, even with the same tokens.
        n_exact_saved = self._saved.n_exact if self._saved else 0
        self._lacks_exact_ends = memory_plan.has_exact_ends and n_exact_saved < memory_plan.settings.kv_exact
        if not read_only:
            self._check_writable()
        elif not self._saved:
            note(f"the prompt cache {path} does not exist, and --prompt-cache-ro makes none")

    def _check_writable(self) -> None:
        folder = Path(os.path.realpath(self.path)).parent
        if not folder.is_dir():
            raise Error(f"{self.path}: cannot write it: there is no folder {folder}")
        if os.access(folder, os.W_OK) and not is_read_only(self.path):
            return
        if not self._saved:
            raise Error(f"{self.path}: cannot write it: the folder {folder} is read-only")
        note(f"the prompt cache {self.path} is read-only, so it is used and not updated")
        self.read_only = True

    def restore(self, executor: ModelExecutor, seq_id: Hashable, prompt: Sequence[int] | None) -> list[int]:
        """Give the empty `seq_id` what fits of the file, or what `prompt` can use of it. Return the restored keys."""
        if not self._saved:
            return []
        length = min(len(self._keys), executor.memory_plan.settings.n_ctx)
        if prompt is not None:  # The prompt's last token is always evaluated, since its logits are needed.
            length = min(length, common_prefix_length(self._keys, np.array(prompt[:-1])))
        self._saved.load(executor.cache, seq_id, length)
        if prompt is not None:
            n_reusable = executor.cache.reusable_length(length, len(prompt) - 1, seq_id)
            executor.cache.truncate(n_reusable, seq_id)
        self._saved = None  # This closes the file, which would keep its disk space after it is replaced.
        self._n_loaded = executor.cache.length(seq_id)
        return self._keys[: self._n_loaded].tolist()

    def tell_loaded(self) -> None:
        """Say how many of the file's tokens are ready, where no prompt is known yet."""
        if self._length:
            self._tell(f"prompt cache: {self._n_loaded} of its {self._length} tokens are ready for requests to reuse")

    def tell_reuse(self, n_reused: int) -> None:
        """Say how many of the file's tokens the first prompt did not have to evaluate."""
        if self._length:
            self._tell(f"prompt cache: {n_reused} of its {self._length} tokens restored from {self.path}")

    def _n_reusable(self, executor: ModelExecutor, keys: np.ndarray) -> int:
        """Count the first of `keys` that the file, as it was opened, can provide."""
        n_shared = common_prefix_length(self._keys, keys)
        return n_shared if executor.cache.can_restore(self._length, n_shared) else 0

    def save(self, executor: ModelExecutor, seq_id: Hashable, keys: np.ndarray) -> None:
        """Replace the file with `seq_id`, unless it is read-only or holds more of use.

        The `keys` identify the sequence's positions for the prefix cache. For plain text they are its tokens.
        """
        length = executor.cache.length(seq_id)
        keys = keys[:length]
        if self.read_only or not self._is_worth_saving(executor, keys):
            return
        prompt_cache.save_prefix(self.path, executor, seq_id, keys)
        self._tell(f"prompt cache: {length} tokens saved to {self.path}")

    def _is_worth_saving(self, executor: ModelExecutor, keys: np.ndarray) -> bool:
        """A sequence is saved if it adds tokens, unless that would in effect only cut the file short."""
        n_shared = self._n_reusable(executor, keys)
        n_gained = len(keys) - n_shared
        n_lost = self._length - n_shared
        # A request that shares the file's beginning and adds little must not replace the long rest of the file.
        little = min(n_shared, MIN_CACHED_PREFIX)
        if n_gained < little and n_lost >= little:
            return False
        return n_gained > 0 or self._lacks_exact_ends
