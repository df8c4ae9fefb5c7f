"""The alignment heads of a Whisper: those of its cross-attention that follow the sound, as (layer, head)."""

from ovenbird.models.reader import Reader

# whisper.cpp's files do not name them. These are OpenAI's, by layers, heads and the size of the vocabulary.
# large-v1 has the sizes of large-v2, and is taken for it.
_PUBLISHED = {
    (4, 6, 51864): "1.0 2.0 2.5 3.0 3.1 3.2 3.3 3.4",
    (4, 6, 51865): "2.2 3.0 3.2 3.3 3.4 3.5",
    (6, 8, 51864): "3.3 4.7 5.1 5.5 5.7",
    (6, 8, 51865): "3.1 4.2 4.3 4.7 5.1 5.2 5.4 5.6",
    (12, 12, 51864): "6.6 7.0 7.3 7.8 8.2 8.5 8.7 9.0 9.4 9.8 9.10 10.0 10.1 10.2 10.3 10.6 10.11 11.2 11.4",
    (12, 12, 51865): "5.3 5.9 8.0 8.4 8.7 8.8 9.0 9.7 9.9 10.5",
    (24, 16, 51864): "11.4 14.1 14.12 14.14 15.4 16.0 16.4 16.9 17.12 17.14 18.7 18.10 18.15 20.0 20.3 20.9 20.14 "
    "21.12",
    (24, 16, 51865): "13.15 15.4 15.15 16.1 20.0 23.4",
    (32, 20, 51865): "10.12 13.17 16.11 16.12 16.13 17.15 17.16 18.4 18.11 18.19 19.11 21.2 21.3 22.3 22.9 22.12 23.5 "
    "23.7 23.13 25.5 26.1 26.12 27.15",
    (32, 20, 51866): "7.0 10.17 12.18 13.12 16.1 17.14 19.11 21.4 24.1 25.6",
    (4, 20, 51866): "2.4 2.11 3.3 3.6 3.11 3.14",
}


def alignment_heads(model: Reader) -> list[tuple[int, int]]:
    """Those that the model names, or else those of the published model of its size, or else all of its later half."""
    layers = model.layers
    heads = model.count("head_count")
    everything = [(layer, head) for layer in range(layers) for head in range(heads)]
    published = _PUBLISHED.get((layers, heads, model.count("vocab_size")), "").replace(".", " ")
    named = model.counts("alignment_heads") or [int(number) for number in published.split()]
    pairs = set(zip(named[::2], named[1::2], strict=False))
    # A distilled model may still name its teacher's, which it does not have.
    return sorted(pairs) if pairs and pairs <= set(everything) else everything[layers // 2 * heads :]
