"""/props and /apply-template"""

import ovenbird
from ovenbird import Engine
from ovenbird.server.catalog import Catalog
from ovenbird.server.openai.prompt import PromptRequest
from ovenbird.server.request import Answer, Json
from ovenbird.server.sampling import SETTING_OF
from ovenbird.server.served import Served
from ovenbird.settings import SETTINGS

# The settings that a request may give and that always have a number.
_SAMPLING = [name for name, one in SETTINGS.items() if name in SETTING_OF and type(one.default) in (int, float)]


async def properties(catalog: Catalog, name: str) -> Json:
    served: Served[Engine] = await catalog.find(name, "tokens")
    async with served.in_use():
        engine = served.runner
        tokenizer = engine.tokenizer
        settings = engine.defaults.updated(served.settings)
        limit = -1 if settings.max_tokens is None else settings.max_tokens
        parameters = {setting: getattr(settings, setting) for setting in _SAMPLING}
        return {
            "default_generation_settings": {
                "n_ctx": engine.context_length,
                "params": parameters | {"n_predict": limit, "max_tokens": limit},
            },
            "total_slots": 1,  # Every request may use the whole context.
            "model_alias": served.name,
            "model_path": served.name,
            "chat_template": served.card.template,
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id]),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id]),
            "modalities": {name: name in served.card.abilities for name in ("vision", "audio")},
            "build_info": f"ovenbird {ovenbird.__version__}",
        }


class ApplyTemplateRequest(PromptRequest):
    """A request for a conversation's prompt, as the chat template renders it."""

    async def respond(self, served: Served[Engine]) -> Answer:
        tokens = await self.prompt_tokens(served)
        yield {"prompt": await served.run(served.runner.tokenizer.decode, tokens)}
