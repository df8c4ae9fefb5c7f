"""Take one conversation in two directions, without computing its start twice: python examples/branch.py"""

import argparse

from ovenbird import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")

with Engine(parser.parse_args().model) as engine:
    trunk = engine.session(temperature=0, max_tokens=40)
    trunk.add_message("user", "What is the capital of France?")
    print(trunk.predict().text)

    for question in ("Which river runs through it?", "Name one museum there."):
        with trunk.clone() as branch:
            branch.add_message("user", question)
            reply = branch.predict()
            print(f"\n> {question}\n{reply.text}")
            print(f"({reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens were shared)")
