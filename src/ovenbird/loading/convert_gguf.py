"""A GGUF file as the plan of another, which is to hold the same model in other types."""

from pathlib import Path

from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.gguf_header import encoded_metadata
from ovenbird.formats.open_file import OpenFile
from ovenbird.loading.convert_output import FilePlan
from ovenbird.loading.model import model_from_file
from ovenbird.loading.ollama.variants import respell
from ovenbird.models.convert.conversion import Planned

# These describe the file, and not the model.
_STALE_KEYS = ("split.", "quantize.", "general.alignment", "general.file_type", "general.quantization_version")


def plan_gguf(path: Path) -> FilePlan:
    """Only a model that Ovenbird runs is taken: of any other, it does not know which matrices must stay exact."""
    stored = read_gguf(path)
    file = respell(stored)
    architecture = model_from_file(path.stem, file, Options()).architecture
    assert architecture
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(_STALE_KEYS)}
    encoded = {
        key: value
        for key, value in encoded_metadata(OpenFile(stored.path)).items()
        if key in metadata and metadata[key] is stored.metadata[key]
    }
    tensors = {name: Planned.of(tensor) for name, tensor in file.tensors.items()}
    return FilePlan(metadata, tensors, architecture.float32_tensors, encoded)
