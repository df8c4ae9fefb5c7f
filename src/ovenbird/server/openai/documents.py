"""/extract and /v1/chat/completions/input_tokens: what a file holds, and how much of the context a message takes."""

from ovenbird import Engine, InputError
from ovenbird.server.attachments import FileReader, file_part
from ovenbird.server.catalog import Catalog
from ovenbird.server.openai.prompt import PromptRequest
from ovenbird.server.request import Answer, Request
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS


class ExtractRequest(Request):
    """A request for a file's content as the parts of a message, which a client can then send in the file's place."""

    INPUT = "file_data"

    file_data: str
    filename: str | None = None

    async def answer(self, catalog: Catalog) -> Answer:
        """No model is needed."""

        def extract() -> object:
            return FileReader(self.client_salt, can_see=True).parts_of(file_part(self.file_data, self.filename))

        try:
            content = await WORKERS.run(extract)
        except InputError as error:
            raise self.blame(error) from None
        yield {"content": content}


class InputTokensRequest(PromptRequest):
    """A request for the length of a conversation's prompt, as llama-server takes it."""

    async def respond(self, served: Served[Engine]) -> Answer:
        tokens = await self.prompt_tokens(served)
        yield {"object": "response.input_tokens", "input_tokens": len(tokens)}
