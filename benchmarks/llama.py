"""llama.cpp as the peer, driven through its C interface so that none of its Python wrapper is timed."""

import ctypes
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import gguf
import llama_cpp as llama
import numpy as np
from llama_cpp._ggml import libggml

BATCH = 2048  # llama.cpp's default, which it works through 512 tokens at a time

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
llama.llama_backend_init()


def quantize(source: Path, target: Path, kind: str) -> None:
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.allow_requantize = True
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def quantize_blocks(values: np.ndarray, kind: str) -> np.ndarray:
    """The bytes of each row of float32 values, in a type such as Q4_K."""
    number = gguf.GGMLQuantizationType[kind]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, number), np.uint8)
    start_and_shape = map(ctypes.c_int64, (0, *values.shape))
    libggml.ggml_quantize_chunk(int(number), values.ctypes, blocks.ctypes, *start_and_shape, None)
    return blocks


class Peer:
    """A loaded model. Closing it closes its contexts."""

    def __init__(self, path: Path, threads: int) -> None:
        self.model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self._threads = threads
        self._contexts: list[Context] = []

    def context(self, length: int, *, flash: bool, sequences: int = 1) -> "Context":
        """An empty, warmed-up context with room for `length` tokens in each sequence."""
        options = llama.llama_context_default_params()
        options.n_ctx = length * sequences
        options.n_seq_max = sequences
        options.n_batch = BATCH
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options.swa_full = False  # as in llama.cpp's own tools
        context = Context(llama.llama_init_from_model(self.model, options), self.vocabulary_size, flash)
        self._contexts.append(context)
        context.feed(range(8))
        context.clear()
        return context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for context in self._contexts:
            context.close()
        llama.llama_model_free(self.model)


class Context:
    """A llama.cpp context: the cache of some sequences, and a batch to feed them with."""

    def __init__(self, handle: llama.llama_context_p | None, vocabulary_size: int, flash: bool) -> None:
        if not handle:
            raise RuntimeError("llama.cpp could not make a context")
        self.flash = flash
        self.handle = handle
        self._vocabulary_size = vocabulary_size
        self._memory = llama.llama_get_memory(handle)
        self._batch = llama.llama_batch_init(BATCH, 0, 1)

    def decode(self, rows: Iterable[tuple[int, int, int, bool]]) -> None:
        """One `llama_decode` of rows of (token, position, sequence, whether its logits are wanted)."""
        batch = self._batch
        for index, (token, position, sequence, wanted) in enumerate(rows):
            batch.token[index] = token
            batch.pos[index] = position
            batch.logits[index] = wanted
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            batch.n_tokens = index + 1
        if status := llama.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        llama.llama_synchronize(self.handle)

    def feed(self, tokens: Sequence[int], sequence: int = 0, *, outputs: int = 1) -> None:
        """Append up to `BATCH` tokens to a sequence, with logits for the last `outputs` of them."""
        start = llama.llama_memory_seq_pos_max(self._memory, sequence) + 1
        first_wanted = len(tokens) - outputs
        self.decode((token, start + index, sequence, index >= first_wanted) for index, token in enumerate(tokens))

    def logits(self, outputs: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits(self.handle), (outputs, self._vocabulary_size))

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, False)

    def save(self, sequence: int = 0) -> ctypes.Array:
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self.handle, sequence))()
        llama.llama_state_seq_get_data(self.handle, state, len(state), sequence)
        return state

    def restore(self, state: ctypes.Array, sequence: int = 0) -> None:
        if not llama.llama_state_seq_set_data(self.handle, state, len(state), sequence):
            raise RuntimeError("llama.cpp could not restore its state")

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self.handle)
