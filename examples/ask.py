"""Answer questions from the text files in a folder: python examples/ask.py letters/ "Where was the parcel sent?" """

import argparse
from pathlib import Path

from ovenbird import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", help="such as cross-encoder/ms-marco-MiniLM-L6-v2")
arguments = parser.parse_args()

passages = [
    (path.name, paragraph.strip())
    for path in sorted(arguments.folder.glob("*.txt"))
    for paragraph in path.read_text("utf-8-sig").split("\n\n")
    if paragraph.strip()
]
texts = [text for _, text in passages]
with Engine(arguments.embedder) as embedder:
    likeness = embedder.embed(arguments.questions, truncate=True) @ embedder.embed(texts, truncate=True).T
shortlists = (-likeness).argsort(axis=1)[:, :20]
chosen = shortlists[:, 0]

if arguments.reranker:  # It reads each passage together with the question, which is slower and more accurate.
    with Engine(arguments.reranker) as reranker:
        chosen = [
            shortlist[reranker.rerank(question, [texts[index] for index in shortlist], truncate=True).argmax()]
            for question, shortlist in zip(arguments.questions, shortlists, strict=True)
        ]

instructions = {
    "role": "system",
    "content": "Answer in one sentence. Use only the passage that comes with the question.",
}
with Engine(arguments.model) as engine:
    for question, best in zip(arguments.questions, chosen, strict=True):
        name, passage = passages[best]
        # Every prompt starts with the same instructions, and the engine computes them only once.
        messages = [instructions, {"role": "user", "content": f"{passage}\n\n{question}"}]
        reply = engine.chat(messages, temperature=0, max_tokens=50)
        print(f"{question}\n  {reply.text}\n  from {name}; {reply.usage.cached_tokens} tokens were reused")
