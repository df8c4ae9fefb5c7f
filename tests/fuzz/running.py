"""What the targets do with a model's file."""

from contextlib import suppress

from ovenbird import Engine, OvenbirdError
from tests.support import unmap_dropped_files


def written(path, content):
    unmap_dropped_files()
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(content)
    return path


def use_model(path, **options):
    with Engine(path, threads=1, **options) as engine:
        yield "loaded"
        assert isinstance(engine.tokenizer.decode(engine.tokenizer.encode("We planted é 🦙<s>\n\n")), str)
        with suppress(OvenbirdError):
            engine.chat([{"role": "user", "content": "Hi"}], max_tokens=1, seed=1)
        if engine.can_generate:
            with engine.session(seed=1, max_tokens=2) as session:
                session.add_query_chunk("We planted")
                session.predict()
        else:
            engine.embed(["We planted"])
        yield "ran"
