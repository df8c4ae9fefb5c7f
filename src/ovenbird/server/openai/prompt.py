"""Chat requests that ask about their prompt, and generate nothing."""

from ovenbird import Engine
from ovenbird.server.generate import render
from ovenbird.server.openai.chat import ChatRequest
from ovenbird.server.served import Served


class PromptRequest(ChatRequest):
    """A chat request that is answered from its rendered prompt alone."""

    @property
    def streams(self) -> bool:
        return False

    async def prompt_tokens(self, served: Served[Engine]) -> list[int]:
        chat = await served.run(self.chat, served.runner)
        return await render(served, chat.messages, self.settings(served.settings))
