"""Intel's NPU compiler accepts every model that we would send it. It needs no device, and nothing is run.

Only OpenVINO's wheel for Windows has the compiler, so `make test-npu` names this file, and pytest does not collect it.
"""

from dataclasses import replace

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.backends.openvino import mode
from ovenbird.backends.openvino.api import core, integers, opset, ov
from ovenbird.backends.openvino.devices import PLUGINS
from tests.support import MODELS, fixture_path

OFFLINE = {"NPU_PLATFORM": "4000", "NPU_COMPILER_TYPE": "PLUGIN"}  # Lunar Lake


@pytest.fixture
def compile_for_npu(monkeypatch, tmp_path):
    """Opens a model as far as a machine without the device can, and gives the compiled models."""
    monkeypatch.setitem(PLUGINS, "NPU", replace(PLUGINS["NPU"], remote=False))
    monkeypatch.setenv("OVENBIRD_CACHE_DIR", str(tmp_path))

    def compile_models(model, **options):
        compiled = []
        monkeypatch.setattr(mode, "InferRequest", compiled.append)
        Engine(model, device="openvino:NPU", device_properties=OFFLINE, **options).close()
        return compiled

    return compile_models


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_compiles_for_prefill_and_decode(compile_for_npu, kind):
    assert len(compile_for_npu(fixture_path(f"models/{kind}/model.gguf"), context_length=128, chunk_size=32)) >= 2


@pytest.mark.parametrize("requantize", [None, "q4_128", "q4_row", "q8_row"])
def test_a_real_model_compiles(compile_for_npu, requantize):
    options = {"quantize": "q4_0", "requantize": requantize, "context_length": 1024}
    assert len(compile_for_npu("HuggingFaceTB/SmolLM2-360M-Instruct", **options)) == 2


def test_the_compiler_is_really_asked():
    x = opset.parameter([4, 4], np.float32)
    beyond_it = ov.Model([opset.multinomial(x, integers(2), "i32", True, False)], [x])
    with pytest.raises(RuntimeError, match="Compilation failed"):
        core().compile_model(beyond_it, "NPU", {**PLUGINS["NPU"].properties, **OFFLINE})
