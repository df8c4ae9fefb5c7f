"""A second WGSL compiler, Chromium's, accepts every kernel. It also proves that all threads reach each barrier."""

from contextlib import closing
from typing import get_args

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.gpu.kernels.kernel import Kernel, write_shader
from ovenbird.backends.gpu.kernels.rounding import Arithmetic
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.backends.gpu.program import GpuProgram
from ovenbird.backends.gpu.tuning import TILES
from ovenbird.backends.gpu.wgsl.shader import OPTIONAL_FEATURES
from ovenbird.backends.program import Limits
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.models import build_model
from tests.backends.gpu.test_weights import KINDS
from tests.backends.op_cases import CASES, per_token
from tests.models.running import tiny
from tests.server.page.browsing import CHROMIUM, OFFLINE

pytestmark = pytest.mark.peers

ARITHMETICS = get_args(Arithmetic)
MERGING_MODELS = ("qwen35moe", "gemma4")
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
COMPLAINTS = """async sources => {
    const adapter = await navigator.gpu.requestAdapter();
    const device = await adapter.requestDevice({requiredFeatures: ["subgroups"]});
    const complaints = [];
    for (const code of sources) {
        const {messages} = await device.createShaderModule({code}).getCompilationInfo();
        complaints.push(messages.map(each => `${each.message}: ${code.split("\\n")[each.lineNum - 1]}`).join("; "));
    }
    return complaints;
}"""


def shaders_of(device, outputs, tuning, quantised_cache=False):
    """Those of every form of each kernel, with subgroups and without."""
    graph = g.Graph(outputs)
    layout = CacheLayout.plan(graph.slots, context=64, chunk=64, memory=1 << 20)
    program = GpuProgram(device, tuning, graph, layout, Limits(64, 4, 64), [], quantised_cache=quantised_cache)
    with closing(program):
        plan = program._plan(tuple(outputs), 1)
        for _, kernel in plan._setup + plan._steps:
            if isinstance(kernel, Kernel):
                source = write_shader(kernel, program._batch, OPTIONAL_FEATURES).source()
                if "subgroup" in source:
                    yield "enable subgroups;\n" + source  # which wgpu's compiler neither needs nor takes
                    source = write_shader(kernel, program._batch, frozenset()).source()
                yield source


def test_chromium_accepts_the_kernels(device):
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs playwright, as in `make test-peers`")
    assert CHROMIUM, "this test needs Chromium on the PATH"
    graphs = [build() for name, build in CASES.items() if not name.startswith("weights")]
    for kind in KINDS:
        weight = g.weight(random_tensor(kind, (32, 256), np.random.default_rng(0)))
        graphs.append({"y": g.mul_mat(weight, per_token(256))})
    variants = [(outputs, Tuning(prompts=each, decoding=each)) for outputs in graphs for each in ARITHMETICS]
    variants += [(CASES["weights-experts"](), Tuning(tile, each)) for tile in TILES for each in ARITHMETICS]
    variants += [(build(), Tuning(), True) for name, build in CASES.items() if "attention" in name]
    variants += [(build_model(tiny(model)).graph.outputs, Tuning()) for model in MERGING_MODELS]
    sources = sorted({source for variant in variants for source in shaders_of(device, *variant)})
    # Chromium's software adapter has no float16, so those kernels are given float32 under that name.
    sources = [source.replace("enable f16;", "alias f16 = f32;") for source in sources]
    arguments = [*OFFLINE, *SOFTWARE_WEBGPU]
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments).new_page()
        page.route("**", lambda route: route.fulfill(content_type="text/html", body=""))  # WebGPU needs an origin
        page.goto("http://localhost/")
        refusal, *complaints = page.evaluate(COMPLAINTS, ["fn main() { nonsense; }", *sources])
    assert refusal
    assert len(complaints) > 150
    assert set(complaints) == {""}
