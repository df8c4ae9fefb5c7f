"""/api/generate"""

from typing import ClassVar

from pydantic import Field

from ovenbird import Engine, Reply
from ovenbird.server.conversation import Placed, system_prompt
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Chat, Infill, Prompt
from ovenbird.server.ollama.context import fitted_context
from ovenbird.server.ollama.request import OllamaRequest, content_with_images
from ovenbird.server.request import Json, List, TokenIds, filled
from ovenbird.server.served import Served

_BARE_TEMPLATES = ("{{ .Prompt }}", "{{.Prompt}}")


class OllamaGenerateRequest(OllamaRequest):
    """A request for a reply to `prompt`, which is a user's message unless it is `raw` or has a `suffix`."""

    INPUT = "prompt"
    NEUTRAL: ClassVar = {**OllamaRequest.NEUTRAL, "width": 0, "height": 0, "steps": 0}

    prompt: str = Field("", examples=["Why is the sky blue?"])
    suffix: str = ""
    system: str = ""
    template: str = ""
    images: List[str] = Field([])
    context: TokenIds = Field([])
    raw: bool = False

    @property
    def has_input(self) -> bool:
        return bool(self.prompt or self.suffix or self.images)

    def placed_messages(self) -> list[Placed]:
        question = {"role": "user", "content": content_with_images(self.prompt, self.images)}
        return [*system_prompt(self.system), Placed(question)]

    async def prompt_for(self, served: Served[Engine]) -> Prompt:
        if self.template and self.template not in _BARE_TEMPLATES:
            raise ApiError("a request cannot bring a template; apply it yourself, and set raw", field="template")
        if not (self.raw or self.template or self.suffix):
            return await served.run(self._after_context, served.runner, self.settings(served.settings))
        for field in ("system", "images", "context"):
            if getattr(self, field):
                raise ApiError("this needs the chat template, so it cannot go with raw or suffix", field=field)
        return Infill(self.prompt, self.suffix) if self.suffix else self.prompt

    def content(self, text: str = "", reasoning: str = "", reply: Reply | None = None) -> Json:
        return {"response": text, **filled(thinking=reasoning)}

    def closing_fields(self, prompt_tokens: list[int], reply: Reply) -> Json:
        return {} if self.raw else {"context": prompt_tokens + reply.tokens}

    def _after_context(self, engine: Engine, settings: Json) -> Chat:
        turn = self.chat(engine).messages
        may_drop = self.context and settings["overflow"] == "drop_oldest"
        return Chat(turn, fitted_context(self.context, turn, engine, settings) if may_drop else self.context)
