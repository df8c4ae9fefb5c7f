"""Our quantised files against `llama-quantize`'s, at no larger a size. llama.cpp runs both, and does the measuring.

Both sides calibrate on one text and are judged on another, each 4,096 tokens of the manual that comes with Python.
The time in a note is that of one conversion, with no peer.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics

from benchmarks.harness import Result, Setup, seconds
from benchmarks.llama_tools import LlamaTools
from ovenbird import Tokenizer
from ovenbird.conversion import convert

TOKENS = 4096
TEXTS = {"calibration": ("specialnames",), "judging": ("execmodel", "debugger")}
SOURCES = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "GPT-2": "openai-community/gpt2",
}
TYPES = (("SmolLM2-135M", "Q4_0"), ("GPT-2", "Q4_K_M"), ("GPT-2", "Q3_K_M"))
SMALL_MODEL = "SmolLM2-135M"
SIZED_RIVALS = ("IQ4_NL", "IQ4_XS", "Q4_0", "Q3_K_M", "IQ3_M", "Q4_K_S")  # the first sets the size
WITH_MATRIX = "llama.cpp with an importance matrix"


def run(setup: Setup) -> Iterator[Result]:
    for model, kind in TYPES:
        yield uncalibrated(tools_for(setup, model), kind)
        yield calibrated(tools_for(setup, model), kind)
    yield self_calibrated(tools_for(setup, SMALL_MODEL), "Q4_0")
    yield sized(tools_for(setup, SMALL_MODEL))


def tools_for(setup: Setup, model: str) -> LlamaTools:
    if setup.llama_tools is None:
        raise SystemExit("this race needs --llama-tools, the folder with llama-quantize and its siblings")
    folder = setup.folder / "quantisation"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{model}.gguf"
    if not path.exists():
        convert(SOURCES[model], path, quantize="f16")
    tokenizer = Tokenizer.load(path)
    texts = [folder / f"{model}-{use}.txt" for use in TEXTS]
    for file, names in zip(texts, TEXTS.values(), strict=True):
        tokens = tokenizer.encode(" ".join(word for name in names for word in topics[name].split()))
        file.write_text(tokenizer.decode(tokens[: TOKENS + 16]), "utf-8")  # both sides take whole chunks only
    return LlamaTools(setup.llama_tools, path, *texts, setup.threads)


def uncalibrated(tools: LlamaTools, kind: str) -> Result:
    return _race(tools, "uncalibrated", kind, 1.0, quantize=kind)


def calibrated(tools: LlamaTools, kind: str) -> Result:
    return _race(tools, "calibrated", kind, 0.8, quantize=kind, calibration=tools.calibration)


def self_calibrated(tools: LlamaTools, kind: str) -> Result:
    return _race(tools, "on its own text", kind, 1.0, quantize=kind, calibration="self", calibration_tokens=TOKENS)


def sized(tools: LlamaTools) -> Result:
    """Against the best of llama.cpp's files that are at most 1% larger, at that file's size."""
    sizes = {kind: tools.rival(kind, calibrated=True).stat().st_size for kind in SIZED_RIVALS}
    fitting = [kind for kind in SIZED_RIVALS if sizes[kind] <= 1.01 * sizes[SIZED_RIVALS[0]]]
    best = min(fitting, key=lambda kind: tools.rival_divergence(kind, calibrated=True))
    return _race(tools, "by `--size`", best, 0.8, size=sizes[best], calibration=tools.calibration)


def _race(tools: LlamaTools, how: str, kind: str, target: float, **options: object) -> Result:
    with_matrix = "calibration" in options
    ours = tools.model.with_suffix(f".{kind}-{how.split()[-1].strip('`-')}.gguf")
    took = seconds(lambda: convert(tools.model, ours, threads=tools.threads, **options))
    sizes = ours.stat().st_size, tools.rival(kind, calibrated=with_matrix).stat().st_size
    assert sizes[0] <= sizes[1], sizes
    return Result(
        f"Divergence from F16, {how}",
        f"{tools.model.stem}-{kind}",
        "millinats",
        [tools.divergence(ours)],
        [tools.rival_divergence(kind, calibrated=with_matrix)],
        WITH_MATRIX if with_matrix else "llama.cpp",
        at_most=target,
        note=f"{sizes[0] / 2**20:.1f} and {sizes[1] / 2**20:.1f} MiB; made in {took:.0f} s",
    )
