"""What a user of a release might have stored, and how it is made."""

import json
import subprocess
import sys
from pathlib import Path

from ovenbird import Engine
from tests.support import fixture_path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
WITH_A_PICTURE = [release for release in RELEASES if (release / "picture.session").exists()]
WITH_A_PAGE = [release for release in RELEASES if (release / "page-storage.json").exists()]
SESSION_MODELS = {"attention": "llama", "window": "gemma3", "hybrid": "qwen35", "recurrent": "mamba2"}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
QUESTION = "Which bird builds a nest of mud, with a door and a wall inside? " * 2


def open_engine(model):
    return Engine(fixture_path(f"models/{model}/model.gguf"), chat_template=TEMPLATE, context_length=256, threads=1)


def conversation(engine):
    """A session in the middle of a greedy reply."""
    session = engine.session(temperature=0, seed=1, ignore_eos=True, max_tokens=12)
    session.add_message("user", QUESTION)
    session.predict()
    return session


def open_seeing_engine():
    return Engine(fixture_path("vision/gemma3/model.gguf"), threads=1)


def conversation_with_a_picture(engine):
    picture = {"type": "image", "image": str(fixture_path("vision/gemma3/first.png"))}
    session = engine.session(temperature=0, seed=1, ignore_eos=True, max_tokens=12)
    session.add_message("user", [picture, {"type": "text", "text": "What is this?"}])
    session.predict()
    return session


def greedy_reply(model):
    with open_engine(model) as engine:
        return conversation(engine).tokens[-12:]


def batch_lines(count):
    bodies = [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": n} for n in range(count)]
    return [json.dumps({"custom_id": f"r{n}", "url": "/v1/chat/completions", "body": b}) for n, b in enumerate(bodies)]


def run_batch(count, output):
    """Answer the first `count` lines with the `batch` command."""
    source = output.with_name("requests.jsonl")
    source.write_text("\n".join(batch_lines(count)) + "\n")
    model = fixture_path("models/llama/model.gguf")
    command = ["batch", model, source, "--output", output, "--chat-template", TEMPLATE]
    subprocess.run([sys.executable, "-m", "ovenbird", *command], check=True)
    source.unlink()
