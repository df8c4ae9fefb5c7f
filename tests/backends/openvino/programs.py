"""Programs of the tiny models, driven without the runtime."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.models import build_model
from tests.support import fixture_path

CONTEXT = 128


def model_path(model):
    return fixture_path(f"models/{model}/model.gguf")


@cache
def graph_of(model):
    return build_model(read_gguf(model_path(model)), CONTEXT).graph


def program_of(graph, **options):
    return compile_graph(graph, Options(**{"device": "openvino", "threads": 1} | options), CONTEXT)


def feed(program, tokens, start=0, tables=None):
    """The logits of every token, given in batches as large as the program takes."""
    tables, step = tables or lone_tables(program.cache.layout, CONTEXT), program.limits.tokens
    pieces = ((tokens[first : first + step], start + first) for first in range(0, len(tokens), step))
    return np.concatenate([program.run(Batch([Span(t, at, tables, len(t))]))["logits"].copy() for t, at in pieces])


def plugin_models(program):
    runner = getattr(program, "_model", program)
    return [request.compiled.model for request in runner._requests.values()]


def kernels(program):
    """Each node of the plugin's own graph: its kind, and the types of its inputs."""
    nodes = plugin_models(program)[0].get_runtime_model().get_ordered_ops()
    return [
        (node.get_rt_info()["layerType"].astype(str), [x.get_element_type().get_type_name() for x in node.inputs()])
        for node in nodes
    ]


def process_limited_to(instruction_set):
    """An executor in which the CPU plugin takes the processor for an older one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.putenv, ("OV_CPU_MAX_ISA", instruction_set))
