"""Tiny models that see, their conversations, and pictures to show them."""

import base64
import io
import json
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw

from ovenbird import Engine
from ovenbird.media.vision import VisionEncoder
from tests.support import fixture_path, relative_error

KINDS = ("qwen35", "qwen3vl", "gemma4-small", "gemma4-large", "gemma3", "smolvlm", "lfm2-vl")
MADE = ("qwen25vl", "mistral3", "gemma4-unified", "muse-glimmer")  # by make_towers.py
COMMITTED = ("qwen35", "gemma3", "smolvlm")  # three axes and a recurrence, two-way spans, tiles
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8, "logprobs": 0}


def seeing_engine(kind="qwen35", form="model.gguf", **options):
    return Engine(fixture_path(f"vision/{kind}/{form}"), **{"device": "cpu", "threads": 1} | options)


def conversation(kind):
    messages = json.loads(fixture_path(f"vision/{kind}/case.json").read_text("utf-8"))["messages"]
    for message in messages:
        for part in message["content"]:
            if isinstance(part, dict) and part["type"] == "image_url":
                drawing = fixture_path(f"vision/{kind}/{part['image_url']['url']}")
                part["image_url"]["url"] = data_url(drawing.read_bytes())
    return messages


def noise(seed=0, size=(96, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def lettered(size, height, *lines):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).multiline_text((40, 30), "\n".join(lines), "black", font_size=height, spacing=height)
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def blank_png(side, channels=4):
    """A square of zeros, transparent or grey, that is made without holding its pixels."""
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    rows = b"".join(deflater.compress(bytes(1 + channels * side)) for _ in range(side)) + deflater.flush()
    header = struct.pack(">IIBBBBB", side, side, 8, {1: 0, 4: 6}[channels], 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(image, text="What is this?"):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]


def outcome(reply):
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


def check_reply(engine, messages, expected, rows):
    """The ids, the continuation and some logits are those `expected`. `rows` is the fixture of that name."""
    prompt = expected["tokens"].tolist()
    session = engine.session(**GREEDY)
    session.add_messages(messages)
    reply = session.predict()
    assert session.tokens[: reply.usage.prompt_tokens] == prompt
    assert reply.tokens == expected["continuation"].tolist()

    session.rewind(len(prompt))
    rows.clear()
    for back in (0, 1, 5):
        session.rewind(len(prompt) - back)
        session.predict(max_tokens=1)
    actual, wanted = np.array(rows), expected["logits"][[-1, -2, -6]]
    drawable = np.isfinite(actual)
    assert relative_error(actual[drawable], wanted[drawable]) < 0.005


def record_encodings(monkeypatch):
    """A list that gets each tile that a tower is run on."""
    tiles, encode = [], VisionEncoder._encode

    def recording(self, picture, tile):
        tiles.append(tile)
        return encode(self, picture, tile)

    monkeypatch.setattr(VisionEncoder, "_encode", recording)
    return tiles
