"""Pin a release: `python -m tests.release COMMIT`, with that commit and the packages of `make test-peers`."""

import json
import sys
from pathlib import Path

from tests.release.interface import describe, shown_in_the_manual
from tests.release.page import pin_page
from tests.release.stored import (
    SESSION_MODELS,
    conversation,
    conversation_with_a_picture,
    greedy_reply,
    open_engine,
    open_seeing_engine,
    run_batch,
)
from tests.support import MODELS


def write_json(path, sections):
    """One entry to a line, which keeps the file short and its changes readable."""
    blocks = []
    for name, entries in sections.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items())]
        blocks.append(f" {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()
write_json(folder / "interface.json", shown_in_the_manual(describe()))

continuations = {}
for kind, model in SESSION_MODELS.items():
    with open_engine(model) as engine:
        session = conversation(engine)
        session.save(folder / f"{kind}.session")
        continuations[kind] = session.predict().tokens
with open_seeing_engine() as engine:
    session = conversation_with_a_picture(engine)
    session.save(folder / "picture.session")
    continuations["picture"] = session.predict().tokens
write_json(folder / "replies.json", {"sessions": continuations, "greedy": {m: greedy_reply(m) for m in MODELS}})
run_batch(3, folder / "batch.jsonl")
pin_page(folder)
