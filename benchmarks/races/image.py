"""From a picture to the first token on SmolVLM-256M, against llama.cpp with the same two files and the same tiles."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from benchmarks.harness import Result, Setup, alternate, seconds
from benchmarks.llama import BATCH, Peer
from ovenbird import Engine
from ovenbird.loading import converted
from ovenbird.loading.sources import locate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILE = "SmolVLM-256M-Q8_0"
SIZE = (2048, 512)  # four tiles and an overview
QUESTION = "What is in this picture?"

_seeds = count()


def run(setup: Setup) -> Iterator[Result]:
    model, projector = _files(setup.folder)
    with setup.open(model, mmproj=projector) as engine, ExitStack() as resources:
        peer = resources.enter_context(Peer(model, setup.threads))
        peers = [_llama_cpp(peer, projector, setup.threads, flash, resources) for flash in (True, False)]
        trials = {side: side() for side in peers}
        fastest = min(trials, key=trials.__getitem__)
        tokens = _two_questions(engine)[2]
        ours, theirs = alternate(setup.rounds, lambda: _two_questions(engine), lambda: (*fastest(), 0))
    first, follow_up, _ = zip(*ours, strict=True)
    note = f"{SIZE[0]} by {SIZE[1]} pixels; {tokens} tokens, and {trials[fastest][1]} in llama.cpp"
    speeds = ([60 / each[0] for each in side] for side in (ours, theirs))
    yield Result("Picture to first token", FILE, "a minute", *speeds, at_least=1.5, note=note)
    yield Result("A follow-up question", FILE, "s", follow_up, first, "the first", at_most=0.1)


def _files(folder: Path) -> tuple[Path, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / f"{FILE}.gguf"
    projector = folder / f"mmproj-{FILE}.gguf"
    for path, write in ((model, converted.write_gguf), (projector, converted.write_projector)):
        if not path.exists():
            write(locate(MODEL), path, "q8_0")
    return model, projector


def _new_picture() -> Image.Image:
    """No side can have seen it before."""
    colours = np.random.default_rng(next(_seeds)).integers(0, 256, (4, 16, 3), np.uint8)
    return Image.fromarray(colours).resize(SIZE)


def _two_questions(engine: Engine) -> tuple[float, float, int]:
    """The seconds to the first token of each answer, and the length of the first prompt."""
    parts = [{"type": "image", "image": _new_picture()}, {"type": "text", "text": QUESTION}]
    with engine.session(max_tokens=1) as session:
        first = seconds(lambda: (session.add_message("user", parts), session.predict()))
        tokens = len(session.tokens) - 1
        return first, seconds(lambda: (session.add_message("user", "And its colours?"), session.predict())), tokens


def _llama_cpp(
    peer: Peer, projector: Path, threads: int, flash: bool, resources: ExitStack
) -> Callable[[], tuple[float, int]]:
    """A function that gives the seconds to the first logits, and the length of the prompt."""
    context = peer.context(2048, flash=flash)
    options = mtmd.mtmd_context_params_default()
    options.n_threads = threads
    options.use_gpu = options.print_timings = options.warmup = False
    options.flash_attn_type = int(flash)
    tower = mtmd.mtmd_init_from_file(bytes(projector), peer.model, options)
    if not tower:
        raise RuntimeError(f"llama.cpp could not load {projector}")
    resources.callback(mtmd.mtmd_free, tower)
    prompt = b"<|im_start|>User:%s%s<end_of_utterance>\nAssistant:" % (mtmd.mtmd_default_marker(), QUESTION.encode())
    text = mtmd.mtmd_input_text(prompt, len(prompt), False, True)

    def first_token() -> tuple[float, int]:
        pixels = _new_picture().tobytes()
        bitmap = mtmd.mtmd_bitmap_init(*SIZE, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        chunks = mtmd.mtmd_input_chunks_init()
        length = llama_cpp.llama_pos()
        context.clear()

        def compute() -> None:
            assert not mtmd.mtmd_tokenize(tower, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
            assert not mtmd.mtmd_helper_eval_chunks(tower, context.handle, chunks, 0, 0, BATCH, True, length)

        elapsed = seconds(compute)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return elapsed, length.value

    return first_token
