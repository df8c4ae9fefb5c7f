"""A second WGSL compiler, Chromium's, accepts every kernel. It also proves that all threads reach each barrier."""

from contextlib import closing

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.gpu.kernels.kernel import Kernel, write_shader
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.backends.gpu.program import GpuProgram
from ovenbird.backends.gpu.tuning import TILES
from ovenbird.backends.program import Limits
from ovenbird.backends.shared.weights.samples import random_tensor
from tests.backends.gpu.test_weights import KINDS
from tests.backends.op_cases import CASES, per_token
from tests.server.page.browsing import BROWSER, OFFLINE

pytestmark = pytest.mark.peers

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


def shaders_of(outputs, tile, device):
    """Those of every form of each kernel, with subgroups and without."""
    graph = g.Graph(outputs)
    layout = CacheLayout.plan(graph.slots, context=64, chunk=64, memory=1 << 20)
    with closing(GpuProgram(device, tile, graph, layout, Limits(64, 4, 64), [])) as program:
        plan = program._plan(tuple(outputs), 1)
        for _, kernel in plan._setup + plan._steps:
            if isinstance(kernel, Kernel):
                source = write_shader(kernel, program._batch, subgroups=True).source()
                if "subgroup" in source:
                    yield "enable subgroups;\n" + source  # which wgpu's compiler neither needs nor takes
                    source = write_shader(kernel, program._batch, subgroups=False).source()
                yield source


def test_chromium_accepts_the_kernels(device):
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs playwright, as in `make test-peers`")
    assert BROWSER, "this test needs Chromium on the PATH"
    graphs = [build() for name, build in CASES.items() if not name.startswith("weights")]
    for kind in KINDS:
        weight = g.weight(random_tensor(kind, (32, 256), np.random.default_rng(0)))
        graphs.append({"y": g.mul_mat(weight, per_token(256))})
    variants = [(outputs, Tile(packed=packed)) for outputs in graphs for packed in (False, True)]
    variants += [(CASES["weights-experts"](), tile) for tile in TILES]
    sources = sorted({source for variant in variants for source in shaders_of(*variant, device)})
    arguments = [*(each for each in OFFLINE if each != "--disable-gpu"), *SOFTWARE_WEBGPU]
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=arguments).new_page()
        page.route("**", lambda route: route.fulfill(content_type="text/html", body=""))  # WebGPU needs an origin
        page.goto("http://localhost/")
        refusal, *complaints = page.evaluate(COMPLAINTS, ["fn main() { nonsense; }", *sources])
    assert refusal
    assert len(complaints) > 150
    assert set(complaints) == {""}
