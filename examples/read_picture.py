"""Ask questions about a picture: python examples/read_picture.py sign.jpg "What does the sign say?" """

import argparse

from ovenbird import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture")
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--image-tokens", type=int, help="fewer are faster, and see less")
arguments = parser.parse_args()

with Engine(arguments.model, quantize="q8_0", image_tokens=arguments.image_tokens) as engine:
    session = engine.session(temperature=0, max_tokens=200)
    picture = [{"type": "image", "image": arguments.picture}]
    for question in arguments.questions:
        session.add_message("user", [*picture, {"type": "text", "text": question}])
        print(session.predict().text.strip())
        picture = []  # the session remembers it, so later questions cost only their own words
