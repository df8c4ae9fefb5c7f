"""`ovenbird batch`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ovenbird.base.errors import InputError
from ovenbird.cli.flags import ENGINE, ModelArgument, with_flags
from ovenbird.cli.serve import DEFAULTS, MODELS
from ovenbird.cli.terminal import new_progress, note
from ovenbird.server.config import Models


@with_flags(others=MODELS, options=ENGINE, defaults=DEFAULTS)
def batch(
    model: ModelArgument,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request per line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it exists.")],
    concurrency: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="Requests to run at once.")] = 32,
    *,
    others: dict[str, Any],
    options: dict[str, Any],
    defaults: dict[str, Any],
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from ovenbird.server.batch.run import run_batch
    from ovenbird.server.batch.work import Work
    from ovenbird.server.catalog import Catalog

    if not source.is_file():
        raise InputError(f"cannot read {source}: name a file that exists, as a pipe cannot be resumed")
    models = Models(model=model, options=options, defaults=defaults, single_client=True, **others)
    with Catalog(models) as catalog, _progress_bar() as progress:
        first, *_ = catalog.served.values()
        work = Work.of(models, first.card.context_length)
        results = run_batch(catalog, source, output, work=work, concurrency=concurrency, progress=progress)
    errors = results.errors
    answered = len(results.ids) - len(errors)
    if not answered:
        raise InputError(f"no request of {source} could be answered; {errors[0]}")
    note(f"{output}: {answered:,} answered" + (f", {len(errors):,} failed; {errors[0]}" if errors else ""))


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich import progress

    with new_progress(progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()) as bar:
        task = bar.add_task("requests", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
