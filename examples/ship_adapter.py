"""From a PEFT folder to a 4-bit GGUF file, with a measure of what the quantising cost.

    python examples/ship_adapter.py my-adapter/ samples.txt tuned.gguf

`samples.txt` is text of the kind that the model will meet, such as the data that it was trained on.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from ovenbird import Engine, convert

JUDGED_TOKENS = 512


def log_probabilities(engine: Engine, tokens: list[int]) -> np.ndarray:
    logits = engine.logits(tokens)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter", type=Path, help="the folder that PEFT saved")
    parser.add_argument("samples", type=Path, help="a text file")
    parser.add_argument("target", type=Path, help="the GGUF file to write")
    parser.add_argument("--base", help="the base model (default: the one that the adapter names)")
    parser.add_argument("--quantize", default="iq4_nl", help="the type or mix (default: %(default)s)")
    arguments = parser.parse_args()

    # The file is judged on the last tenth, which calibration never sees.
    text = arguments.samples.read_text("utf-8-sig")
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        calibration = Path(folder) / "calibration.txt"
        calibration.write_text(text[:cut], "utf-8")
        exact = Path(folder) / "merged.gguf"
        convert(arguments.adapter, exact, base=arguments.base, quantize="f16")
        convert(exact, arguments.target, quantize=arguments.quantize, calibration=calibration)

        with Engine(exact) as engine:
            tokens = engine.tokenizer.encode(text[cut:], add_bos=True)[: min(JUDGED_TOKENS, engine.context_length)]
            expected = log_probabilities(engine, tokens)
        share = arguments.target.stat().st_size / exact.stat().st_size
    with Engine(arguments.target) as engine:
        found = log_probabilities(engine, tokens)

    divergence = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
    agreement = (expected.argmax(axis=1) == found.argmax(axis=1)).mean()
    print(f"{arguments.target} is {share:.0%} of the merged model's size")
    print(f"over {len(tokens)} new tokens: KL divergence {divergence:.4f}, same top token {agreement:.0%}")


if __name__ == "__main__":
    main()
