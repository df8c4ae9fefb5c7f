"""Tiny models that hear, and clips to play them."""

import base64
import json

import numpy as np

from ovenbird import Engine
from ovenbird.media.audio import AudioEncoder
from tests.support import fixture_path

KINDS = ("gemma4", "qwen3-asr")


def hearing_engine(kind="qwen3-asr", form="model.gguf", **options):
    return Engine(fixture_path(f"audio-models/{kind}/{form}"), **{"device": "cpu", "threads": 1} | options)


def case_of(kind):
    case = json.loads(fixture_path(f"audio-models/{kind}/case.json").read_text("utf-8"))
    sound = case["messages"][0]["content"][1]["input_audio"]
    sound["data"] = base64.b64encode(fixture_path(f"audio-models/{kind}/{sound['data']}").read_bytes()).decode()
    return case


def chirps(seconds, seed=0, rate=16_000):
    """Five gliding tones, which are the same sound at any rate."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    pitch, speed = np.random.default_rng(seed).uniform([[200], [0.3]], [[3000], [3]], (2, 5))
    tones = np.sin(2 * np.pi * pitch * (time + 0.05 * np.sin(speed * time))) * np.sin(speed * time) ** 2
    return (0.1 * tones.sum(axis=1)).astype(np.float32)


def playing(audio, text="What is this?", **keys):
    return [{"role": "user", "content": [{"type": "audio", "audio": audio, **keys}, {"type": "text", "text": text}]}]


def record_windows(monkeypatch):
    """A list that gets the features of each window that a tower is run on."""
    windows, encode = [], AudioEncoder.encode

    def recording(self, clip, span, salt):
        windows.append(encode(self, clip, span, salt))
        return windows[-1]

    monkeypatch.setattr(AudioEncoder, "encode", recording)
    return windows
