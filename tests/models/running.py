"""Running a model file's graph with nothing around it, and changing such files in memory."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from ovenbird.models import build_model
from tests.support import fixture_path


@cache
def tiny(model):
    return read_gguf(fixture_path(f"models/{model}/model.gguf"))


def edited(file, settings=(), tensors=()):
    """A copy of `file`. Keys leave out the architecture unless they start with "/", and `None` removes a value."""
    prefix = f"{file.metadata['general.architecture']}."
    metadata = {**file.metadata, **{(prefix + key).split("/")[-1]: value for key, value in dict(settings).items()}}
    made = {n: Tensor.from_array(n, t) if isinstance(t, np.ndarray) else t for n, t in dict(tensors).items()}
    return replace(
        file,
        metadata={key: value for key, value in metadata.items() if value is not None},
        tensors={name: tensor for name, tensor in {**file.tensors, **made}.items() if tensor is not None},
    )


@contextmanager
def compiled(file, device="reference", context_length=None, **options):
    """Gives a function from tokens, which continue the one sequence at `start`, to their last `rows` outputs."""
    built = build_model(file, context_length)
    options = Options(device=device, threads=1, cache_memory=64 << 20, **options)
    with closing(compile_graph(built.graph, options, built.context_length)) as program:

        def run(tokens, start=0, output="logits", rows=None):
            span = Span(tokens, start, lone_tables(program.cache.layout, start + len(tokens)), rows or len(tokens))
            return program.run(Batch([span]), outputs=[output])[output].copy()

        yield run


def outputs_of(file, tokens, output="logits", **options):
    with compiled(file, **options) as run:
        return run(tokens, output=output)


def llama_cpp_logits(path, tokens, context_length=256):
    from llama_cpp import Llama

    options = {"n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
    with closing(Llama(str(path), n_ctx=context_length, **options)) as model:
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()


def randomise(model, model_type):
    """Gives one of transformers' models weights under which each of its parts matters."""
    import torch

    with torch.no_grad():
        for name, values in model.state_dict().items():
            if values.is_floating_point() and values.ndim > 1:
                values.normal_(std=values.shape[-1] ** -0.5)
            elif values.is_floating_point():  # or norms and biases would do nothing
                values.add_(0.2 * torch.randn_like(values))
            if name.endswith("q_norm.weight") and "gemma4" in model_type:
                values.mul_(0.25)  # as in training: nothing else scales its scores
    return model.eval()
