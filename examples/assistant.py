"""Talk to a language model: arecord -q -t raw -f S16_LE -r 16000 | python examples/assistant.py

Any recorder will do that writes 16-bit mono samples, such as `rec -q -t s16 -c 1 -r 16000 -` from SoX.
"""

import argparse
import sys

import numpy as np

from ovenbird import Engine, OvenbirdError, Session, Transcriber

PAUSE = 0.8  # seconds of silence that end your turn
SYSTEM = "You are a voice assistant. Answer in one or two short sentences."


def converse(transcriber: Transcriber, session: Session, rate: int) -> None:
    listener = transcriber.listener(sample_rate=rate)
    heard = []
    is_open = True
    while is_open:
        data = sys.stdin.buffer.read(rate // 5 * 2)  # a fifth of a second
        is_open = len(data) > 1
        for segment in listener.feed(np.frombuffer(data, "<i2", len(data) // 2)) if is_open else listener.finish():
            print(segment.text if heard else f"You:{segment.text}", end="", flush=True)
            heard.append(segment)
        if heard and not listener.pending_speech and (not is_open or listener.seconds - heard[-1].end > PAUSE):
            answer(session, "".join(segment.text for segment in heard).strip())
            heard.clear()


def answer(session: Session, question: str) -> None:
    session.add_message("user", question)
    print("\nAssistant: ", end="")
    for chunk in session.stream():
        print(chunk.text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speech-model", default="openai/whisper-base")
    parser.add_argument("--sample-rate", type=int, default=16_000)
    arguments = parser.parse_args()
    try:
        with Transcriber(arguments.speech_model, quantize="q8_0") as transcriber, Engine(arguments.model) as engine:
            session = engine.session(temperature=0, max_tokens=100, overflow="drop_oldest")
            session.add_message("system", SYSTEM)
            print("Listening. Ctrl-C stops.", file=sys.stderr)
            converse(transcriber, session, arguments.sample_rate)
    except OvenbirdError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print()


if __name__ == "__main__":
    main()
