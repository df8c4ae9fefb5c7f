"""Checkpoints that a library has quantised, as ordinary named matrices which keep their values and their size.

Each format's module has a function that checks its settings and returns a `Scheme`. Settings say little about any one
matrix, since layers may be left out or have widths of their own. So a scheme goes by the tensors that it finds.
Settings for rounding activations or the KV cache are ignored: that only approximates what the weights compute.
"""

from collections.abc import Callable, Collection
from pathlib import Path

from ovenbird.formats.checkpoint import as_tensors, read_entries, read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.quantised import gptq, mlx, scaled
from ovenbird.formats.quantised.matrices import ADVICE, Scheme
from ovenbird.formats.tensor import Tensor

# Files that have the settings where config.json does not, with the method that each implies.
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}

_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "awq": gptq.awq,
    "compressed-tensors": scaled.compressed_tensors,
    "fbgemm_fp8": scaled.fp8,
    "fp8": scaled.fp8,
    "gptq": gptq.gptq,
    "modelopt": scaled.modelopt,
    "modelopt_mixed": scaled.modelopt,
}


def read_weights(folder: Path, integers: tuple[str, ...] = (), own_methods: Collection[str] = ()) -> dict[str, Tensor]:
    """As `read_checkpoint`, but each quantised matrix is one tensor, under the name that it had before."""
    scheme = read_scheme(folder, own_methods)
    entries = read_entries(folder)
    matrices = scheme(entries) if scheme else {}
    return dict(sorted((as_tensors(entries, integers) | matrices).items()))


def read_scheme(folder: Path, own_methods: Collection[str] = ()) -> Scheme | None:
    """How the checkpoint is quantised, unless by a method that its architecture reads itself. It needs no weights."""
    config = Fields(folder / "config.json", read_json(folder / "config.json"))
    if "quantization" in config and "bits" in config.section("quantization"):
        return mlx.mlx(config)
    for holder in (config, config.section("text_config")):
        if "quantization_config" in holder:
            return _scheme_of(holder.section("quantization_config"), "another tool", own_methods)
    for name, method in SETTINGS_FILES.items():
        if (folder / name).exists():
            return _scheme_of(Fields(folder / name, read_json(folder / name)), method, own_methods)
    return None


def _scheme_of(settings: Fields, usual_method: str, own_methods: Collection[str]) -> Scheme | None:
    given = dict(settings.items())
    is_modelopt = "quant_algo" in given or "quantization" in given
    method = str(given.get("quant_method", "modelopt" if is_modelopt else usual_method)).lower()
    if method in own_methods:
        return None
    if method not in _METHODS:
        raise settings.unsupported(f"a checkpoint quantised by {method:.40}", ADVICE)
    return _METHODS[method](settings)
