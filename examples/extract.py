"""Print one JSON record for each text file in a folder: python examples/extract.py letters/"""

import argparse
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ovenbird import Engine


class Record(BaseModel):
    topic: str = Field(max_length=40)
    places: list[Annotated[str, Field(max_length=30)]] = Field(max_length=3)
    mood: Literal["happy", "neutral", "unhappy"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()

with Engine(arguments.model) as engine:
    replies = {}
    for path in sorted(arguments.folder.glob("*.txt")):
        session = engine.session(json_schema=Record, temperature=0)
        session.add_message("system", "Give the document's topic, the places that it names and its mood, as JSON.")
        session.add_message("user", path.read_text("utf-8-sig"))
        replies[path.name] = session.predict_async()  # returns at once, so the documents share batches
    for name, reply in replies.items():
        print(json.dumps({"file": name, **json.loads(reply.result().text)}))
