"""/tokenize and /detokenize, with llama-server's fields."""

from pydantic import Field

from ovenbird import Engine
from ovenbird.server import limits
from ovenbird.server.request import Answer, Request, TokenIds
from ovenbird.server.served import Served


class TokenizeRequest(Request):
    """A request for a text's token ids."""

    JOB = "tokens"
    INPUT = "content"

    content: str = Field(max_length=limits.TOKENIZE_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    async def respond(self, served: Served[Engine]) -> Answer:
        tokenizer = served.runner.tokenizer

        def tokenize() -> list[object]:
            ids = tokenizer.encode(self.content, add_bos=self.add_special, parse_special=self.parse_special)
            if not self.with_pieces:
                return list(ids)
            pieces = {token: {"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in set(ids)}
            return [pieces[token] for token in ids]

        yield {"tokens": await served.run(tokenize)}


class DetokenizeRequest(Request):
    """A request for the text that token ids spell."""

    JOB = "tokens"
    INPUT = "tokens"

    tokens: TokenIds

    async def respond(self, served: Served[Engine]) -> Answer:
        yield {"content": await served.run(served.runner.tokenizer.decode, self.tokens)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # It is a part of a character.
        return list(piece)
