"""Tiny engines for tests, and ways to watch them work."""

import random

from ovenbird import Engine
from tests.support import fixture_path

DEVICE = "cpu"
KINDS = ("llama", "gemma3", "qwen35", "mamba2")  # full attention, windows, hybrid, recurrent
ADAPTER = fixture_path("lora/adapter.gguf")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_ORDINARY_TOKENS = range(3, 288)


def tiny_engine(kind="llama", **options):
    defaults = {"device": DEVICE, "threads": 1, "chat_template": TEMPLATE, "context_length": 512, "draft": "off"}
    return Engine(fixture_path(f"models/{kind}/model.gguf"), **defaults | options)


def prompt(length, seed=0):
    return random.Random(seed).choices(_ORDINARY_TOKENS, k=length)


def started(engine, tokens, **settings):
    session = engine.session(**{"seed": 1, "ignore_eos": True, "max_tokens": 12} | settings)
    session.add_query_chunk(tokens)
    return session


def alone(tokens, kind="llama", **settings):
    """The reply of a new engine that does nothing else."""
    with tiny_engine(kind) as engine:
        return started(engine, tokens, **settings).predict()


def record_steps(engine, before_step=lambda: None):
    """A list that gets the (start, stop) of every span of every step."""
    steps, program = [], engine._runner.driver.program
    run = program.run

    def recording(batch, *arguments):
        before_step()
        steps.append([(span.start, span.stop) for span in batch.spans])
        return run(batch, *arguments)

    program.run = recording
    return steps


def computed(steps):
    return sum(stop - start for step in steps for start, stop in step)


def memory_for(kind, tokens):
    """A `cache_memory` that holds about this many tokens."""
    with tiny_engine(kind) as engine:
        groups = engine._runner.driver.program.cache.layout.groups
    return sum(group.page_bytes * (4 if group.recurrent else tokens // 32 + 1) for group in groups)


def stored_pages(cache_dir):
    """The files of the prefix cache on disk, the most recently used first. In one prompt, that is in their order."""
    return sorted(cache_dir.glob("prefixes/*/[!.]*"), key=lambda file: -file.stat().st_mtime_ns)
