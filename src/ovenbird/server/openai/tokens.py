"""/tokenize and /detokenize, with llama-server's fields."""

from pydantic import Field

from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.openai.request import Answer, Request, TokenIds


class TokenizeRequest(Request):
    INPUT = "content"

    content: str = Field(max_length=limits.TOKENIZE_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    async def answer(self, catalog: Catalog) -> Answer:
        served = catalog.find(self.model, "tokens")
        tokenizer = served.runner.tokenizer

        def tokenize() -> list[object]:
            ids = tokenizer.encode(self.content, add_bos=self.add_special, parse_special=self.parse_special)
            if not self.with_pieces:
                return ids
            pieces = {token: {"id": token, "piece": tokenizer.decode([token])} for token in set(ids)}
            return [pieces[token] for token in ids]

        with self.naming_fields():
            tokens = await served.run(tokenize)
        yield {"tokens": tokens}


class DetokenizeRequest(Request):
    INPUT = "tokens"

    tokens: TokenIds

    async def answer(self, catalog: Catalog) -> Answer:
        served = catalog.find(self.model, "tokens")
        with self.naming_fields():
            content = await served.run(served.runner.tokenizer.decode, self.tokens)
        yield {"content": content}
