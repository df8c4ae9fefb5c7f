"""A conversion that looks at a text: its steps, and the folder that lets it resume after any of them."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ovenbird.base.code import code_digest
from ovenbird.base.disk_cache import FOLDER_SUFFIX, cache_key
from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.files import atomic_path
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.conversion.own_text import write_sequences
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.gguf_writer import header_of
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import FLOAT_TYPES, WEIGHT_TYPES
from ovenbird.formats.tensor import TensorType
from ovenbird.graph import Graph
from ovenbird.loading.convert_output import FilePlan
from ovenbird.loading.model import model_from_file
from ovenbird.loading.ollama.variants import respell
from ovenbird.models import build_model
from ovenbird.models.convert.conversion import Planned
from ovenbird.quantise import sizing, texts
from ovenbird.quantise.calibration import calibrate
from ovenbird.quantise.grids import GRIDS
from ovenbird.quantise.journal import Journal
from ovenbird.quantise.mixes import MIXES, Mix
from ovenbird.tokenizer import Tokenizer

_ORIGINAL = "original.gguf"


@dataclass(frozen=True)
class Recipe:
    """A `mix` or a `size` in bytes, to be reached with at most so many `tokens` of a `text` or of the model's own."""

    mix: Mix | None
    size: int | None
    text: str | None
    tokens: int | None


def write_calibrated(plan: FilePlan, stored: Path | None, target: Path, recipe: Recipe, options: Options) -> None:
    """`stored` is a GGUF file that holds the plan's weights as they are, if there is one."""
    with _work_folder(target, options) as folder:
        types = plan.types(None)
        widened = {
            name: TensorType.F16 for name, kind in types.items() if kind in WEIGHT_TYPES and kind not in FLOAT_TYPES
        }
        if stored is None or widened:  # a product with quantised weights would round its inputs too
            stored = folder / _ORIGINAL
            plan.write(stored, types | widened, None, options, reporter("Reading the original"))
        _Run(plan, respell(read_gguf(stored)), folder, recipe, options).write(target)


@contextmanager
def _work_folder(target: Path, options: Options) -> Iterator[Path]:
    """The target's own folder in the cache. It outlasts an interruption, but not success or a refusal."""
    folder = options.cache_folder / "calibrations" / f"{cache_key(str(target.resolve()))}{FOLDER_SUFFIX}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir(0o700, exist_ok=True)  # it holds the user's text
        try:
            yield folder
        except (InputError, ModelError, OptionError):
            shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


class _Run:
    def __init__(self, plan: FilePlan, original: ModelFile, folder: Path, recipe: Recipe, options: Options) -> None:
        self._plan = plan
        self._original = original
        self._folder = folder
        self._recipe = recipe
        self._options = options
        self._model = model_from_file("the model", original, options)
        if not self._model.can_generate and (recipe.size or recipe.text is None):
            raise OptionError("this model writes no text, so calibrate it on a file, with quantize and not size")
        self._length = min(texts.SEQUENCE_TOKENS, self._model.trained_context)
        outputs = build_model(original, self._length).graph.outputs
        key = "logits" if self._model.can_generate else "hidden"
        self._graph = Graph({key: outputs[key]})

    def write(self, target: Path) -> None:
        plan = self._plan
        recipe = self._recipe
        self._forget_other_work()
        types = self._sized_types(recipe.size) if recipe.size else plan.types(recipe.mix, calibrated=True)
        entries = {
            name: entry
            for name, entry in plan.entries(types).items()
            if entry.type in GRIDS and entry.type != plan.tensors[name].type
        }
        journal = Journal(self._folder, entries)
        rounded = calibrate(self._graph, self._sequences(), entries, journal, self._options, reporter("Calibrating"))
        tensors = {**plan.tensors, **{name: Planned.of(tensor) for name, tensor in rounded.items()}}
        replace(plan, tensors=tensors).write(target, types, recipe.mix, self._options, reporter(f"Writing {target}"))

    def _forget_other_work(self) -> None:
        """What the folder holds is of use only to the same code, for the same model and recipe."""
        recipe = self._recipe
        code = code_digest("ovenbird.quantise", "ovenbird.models", "ovenbird.graph")
        asked = (recipe.mix and recipe.mix.name, recipe.size, recipe.text, recipe.tokens)
        mark = self._folder / cache_key(code, self._original.digest(), asked)
        if not mark.exists():
            for path in self._folder.iterdir():
                if path.name != _ORIGINAL:
                    path.unlink()
            mark.touch()

    def _remembered(self, name: str, make: Callable[[], Any]) -> Any:
        path = self._folder / f"{name}.json"
        if not path.exists():
            with atomic_path(path) as partial:
                partial.write_text(json.dumps(make()), "ascii")
        return json.loads(path.read_bytes())

    def _sequences(self) -> np.ndarray:
        make = self._own_sequences if self._recipe.text is None else self._text_sequences
        return np.array(self._remembered("tokens", lambda: make().tolist()), np.int32)

    def _text_sequences(self) -> np.ndarray:
        assert self._recipe.text is not None
        tokenizer = Tokenizer(self._model.vocabulary)
        most = self._recipe.tokens or texts.TEXT_TOKENS
        tokens = tokenizer.encode(texts.thinned(self._recipe.text, most))
        return texts.sequences_of(tokens, tokenizer.encode("", add_bos=True), self._length, most)

    def _own_sequences(self) -> np.ndarray:
        """A quantised copy writes them, as the original may not fit in memory."""
        writer = self._folder / "writer.gguf"
        mix = MIXES["q4_k_m"]
        self._plan.write(writer, self._plan.types(mix), mix, self._options, reporter("Making a first copy"))
        tokens = self._recipe.tokens or texts.OWN_TOKENS
        length = min(self._length, tokens)
        return write_sequences(writer, tokens // length, length, self._options)

    def _sized_types(self, size: int) -> dict[str, TensorType]:
        """What the model's predictions do not depend on, such as its drafter, gets a usual type."""
        plan = self._plan
        types = plan.types(MIXES["iq4_nl"], calibrated=True)
        entries = plan.entries(types)
        names = sizing.measurable(self._graph, [name for name, kind in types.items() if kind in GRIDS])
        shapes = {name: entries[name].shape for name in names}
        fixed = len(header_of(plan.header_values(entries, None), entries))
        fixed += sum(entry.padded_bytes for name, entry in entries.items() if name not in names)
        least = fixed + sum(min(sizing.choices(shape).values()) for shape in shapes.values())
        if size < least:
            message = f"size must be at least {least:,} bytes ({least / 2**20:.1f}M) for this model, not {size:,}"
            raise OptionError(message, field="size")

        def choose() -> dict[str, TensorType]:
            sequences = self._sequences()
            progress = reporter("Measuring each matrix's harm")
            harms = sizing.measure_harms(self._graph, sequences, names, self._folder, self._options, progress)
            return sizing.allot(harms, shapes, size - fixed)

        return types | {name: TensorType(kind) for name, kind in self._remembered("types", choose).items()}
