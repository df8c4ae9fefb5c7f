import io
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import ModelError
from ovenbird.chat.template.chat_template import template_source
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.sources import locate
from ovenbird.vocabulary.importers.tokenizer_files import (
    metadata_from_folder,
    metadata_from_json,
    metadata_from_token_bytes,
)
from ovenbird.vocabulary.pretokenizers import FAMILIES
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.support import ROOT, SMOLLM, fixture_path

TEXTS = ["Hello, world!", "The quick  brown fox\n\njumps 1234567 times", "naïve 你好 🦙", "x  "]
PROSE = (ROOT / "LICENSE").read_text("utf-8").splitlines()


@pytest.fixture
def folder(tmp_path):
    for path in fixture_path("models/llama/checkpoint").glob("*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    return tmp_path


def toy_description(**changes):
    return json.loads(fixture_path("models/llama/checkpoint/tokenizer.json").read_text("utf-8")) | changes


def test_equals_what_llama_cpp_converts(folder):
    expected = read_gguf(fixture_path("models/llama/model.gguf")).metadata
    ours = metadata_from_folder(folder, len(expected["tokenizer.ggml.tokens"]))
    for key in (key for key in expected if key.startswith("tokenizer.")):
        np.testing.assert_array_equal(ours[key], expected[key], key)


def test_padding_end_tokens_and_templates(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    metadata = metadata_from_folder(folder, 320)
    vocabulary = Vocabulary.from_metadata(metadata, folder)
    assert (len(vocabulary), vocabulary.token_bytes(319), vocabulary.end_ids) == (320, b"", {2, 7})
    assert template_source(metadata) == {"default": "one\ntwo", "tool_use": "tools"}


@pytest.mark.parametrize(
    "names", [names for names in FAMILIES if FAMILIES[names].byte_level], ids=lambda n: n.split()[0]
)
def test_each_pre_tokenizer_is_told_from_the_others(names):
    family = FAMILIES[names]
    steps = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in family.patterns
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False})
    description = toy_description(pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    description["model"]["ignore_merges"] = family.whole_words
    name = metadata_from_json(json.dumps(description), "x")["tokenizer.ggml.pre"]
    first = names.split()[0]
    same_cuts = {"nemotron-3.5-embed": "tekken", "glm4": "llama-bpe", "bailingmoe": "qwen2"}
    assert name == same_cuts.get(first, first)


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CL100K = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
QWEN35 = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
TEKKEN = O200K.replace(f"{CONTRACTION}?", "").replace("{1,3}", "")


@pytest.mark.parametrize(
    ("pattern", "behavior", "whole_words", "name"),
    [
        pytest.param(O200K, "Isolated", False, "gpt-4o", id="gpt-oss, Muse Glimmer"),
        pytest.param(O200K, "Isolated", True, "granite-embed-multi-97m", id="Inkling 2"),
        pytest.param(QWEN35, "Isolated", False, "qwen35", id="Qwen4"),
        pytest.param(TEKKEN, "Isolated", True, "tekken", id="Nemotron"),
        pytest.param(CL100K, "Removed", False, "dbrx", id="Granite 4"),
        pytest.param(CL100K, "Isolated", True, "llama-bpe", id="GLM"),
    ],
)
def test_published_patterns_are_recognised_and_add_no_bos(pattern, behavior, whole_words, name, folder):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": behavior == "Removed"}
    spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    description = toy_description(pre_tokenizer={"type": "Sequence", "pretokenizers": [split, spell]})
    description["model"]["ignore_merges"] = whole_words
    description["post_processor"] = spell
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    metadata = metadata_from_folder(folder)
    vocabulary = Vocabulary.from_metadata(metadata, folder)
    assert metadata["tokenizer.ggml.pre"] == name
    assert (vocabulary.bos is None, vocabulary.add_bos) == (False, False)


def in_sequence(*stages):
    return {"type": "Sequence", "pretokenizers": list(stages)}


def split_at(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


SPELL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
DIGITS = {"type": "Digits", "individual_digits": True}
PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}


@pytest.mark.parametrize(
    "stages",
    [
        (split_at(O200K), PUNCTUATION, DIGITS, SPELL),
        (PUNCTUATION, SPELL | {"use_regex": True}, DIGITS),  # which cuts inside characters, as some bytes spell "²"
        (split_at(r"\p{L}{1,3}|\s\S"), SPELL),
        (split_at(r"[^.]+"), SPELL),  # whose words run across spaces, so a long text cannot be cut at one
    ],
)
def test_an_unknown_pre_tokenizer_gives_the_tokens_of_the_library(stages):
    from tokenizers import Tokenizer

    description = json.loads((locate(SMOLLM).path / "tokenizer.json").read_text("utf-8"))
    text = json.dumps(description | {"pre_tokenizer": in_sequence(*stages)})
    metadata = metadata_from_json(text, "x")
    assert "tokenizer.ggml.pre_tokenizer_json" in metadata
    vocabulary, original = Vocabulary.from_metadata(metadata, "x"), Tokenizer.from_str(text)
    for sample in (*TEXTS, "x² ½ ü¹ 你好，世界12。 it's 3.14!!", " ".join(PROSE) * 3):
        assert vocabulary.encode(sample) == original.encode(sample).ids


@pytest.mark.parametrize("pattern", ["(a+)+b", r"(a)\1", "a*a*a*a*b", "(?:a|aa){2,}b"])
def test_a_pattern_that_could_backtrack_without_end_is_refused_from_a_gguf_file_too(pattern):
    rules = in_sequence(split_at(pattern + "|."), SPELL)
    with pytest.raises(ModelError, match="repeats a group"):
        metadata_from_json(json.dumps(toy_description(pre_tokenizer=rules)), "x")
    metadata = metadata_from_json(json.dumps(toy_description()), "x")
    with pytest.raises(ModelError, match="repeats a group"):
        Vocabulary.from_metadata(metadata | {"tokenizer.ggml.pre_tokenizer_json": json.dumps(rules)}, "x")


def test_a_plain_pattern_that_still_backtracks_too_much_is_an_error():
    rules = in_sequence(split_at("(?:a|a)" * 40 + "[bc]|."), SPELL)
    vocabulary = Vocabulary.from_metadata(
        metadata_from_json(json.dumps(toy_description(pre_tokenizer=rules)), "x"), "x"
    )
    with pytest.raises(ModelError, match="takes too long"):
        vocabulary.encode("a" * 50)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}}, "pre-tokenizer"),
        ({"normalizer": {"type": "NFKC"}}, "normaliser NFKC"),
        ({"model": {"type": "WordLevel"}}, "WordLevel"),
        ({"model": {"type": "BPE", "vocab": {"a": 1 << 40}}}, "2,097,152 tokens"),
    ],
)
def test_what_we_cannot_reproduce_is_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        metadata_from_json(json.dumps(toy_description(**changes)), "x")


@pytest.mark.parametrize(("content", "cause"), [("{", "JSONDecodeError"), ("version https://git-lfs", "Git LFS")])
def test_a_damaged_file_is_named(folder, content, cause):
    (folder / "tokenizer.json").write_text(content)
    with pytest.raises(ModelError, match=f"tokenizer.json.*{cause}"):
        metadata_from_folder(folder)


def test_sentencepiece_model_equals_the_library(tmp_path):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<start_of_turn>"],
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "added_tokens.json").write_text('{"<|end|>": 400}')
    vocabulary = Vocabulary.from_metadata(metadata_from_folder(tmp_path), "x")
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert [vocabulary.encode(text) for text in TEXTS + PROSE] == library.encode(TEXTS + PROSE)
    assert vocabulary.is_control(vocabulary.find("<start_of_turn>"))
    assert (vocabulary.add_bos, vocabulary.end_ids) == (True, {2, 400})
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue()[:1001])
    with pytest.raises(ModelError, match=r"tokenizer\.model cannot be read"):
        metadata_from_folder(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_character_bpe_equals_the_library(kind):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    library = Tokenizer(models.BPE(byte_fallback=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if kind == "llama" else "never", split=False
    )
    library.train_from_iterator(PROSE, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    if kind == "gemma4":
        library.pre_tokenizer, library.normalizer = (
            pre_tokenizers.Split(" ", "merged_with_previous"),
            normalizers.Replace(" ", "▁"),
        )
    description = json.loads(library.to_str())
    vocab = description["model"]["vocab"]
    for spelling in [f"<0x{byte:02X}>" for byte in range(256)] + ["<|turn>"]:
        vocab[spelling] = len(vocab)
    library = Tokenizer.from_str(json.dumps(description))
    metadata = metadata_from_json(json.dumps(description), "x")
    vocabulary = Vocabulary.from_metadata(metadata, "x")
    assert metadata["tokenizer.ggml.model"] == kind
    assert metadata["tokenizer.ggml.token_type"][vocab["<0x00>"]] == TokenType.BYTE
    assert [vocabulary.encode(text) for text in TEXTS + PROSE] == [library.encode(text).ids for text in TEXTS + PROSE]


def test_files_that_are_older_than_tokenizer_json(folder):
    whole, model = Vocabulary.from_metadata(metadata_from_folder(folder), "x"), toy_description()["model"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        metadata_from_folder(folder)
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, model["merges"])]), "utf-8")
    assert Vocabulary.from_metadata(metadata_from_folder(folder), "x").encode(TEXTS[1]) == whole.encode(TEXTS[1])
    (folder / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\nbird\n##s\n")
    (folder / "config.json").write_text("{}")
    bert = Vocabulary.from_metadata(metadata_from_folder(folder), "x")
    assert bert.frame(bert.encode("Birds fly")) == [1, 3, 4, 0, 2]


def test_token_bytes_in_merge_order_need_no_merges():
    gpt2 = Vocabulary.from_metadata(read_gguf(fixture_path("vocab/ggml-vocab-gpt-2.gguf")).metadata, "x")
    metadata = metadata_from_token_bytes([gpt2.spell_out(token) for token in range(50256)], ["<|endoftext|>"])
    vocabulary = Vocabulary.from_metadata(metadata, "x")
    assert [vocabulary.encode(text) for text in TEXTS + PROSE] == [gpt2.encode(text) for text in TEXTS + PROSE]
    assert vocabulary.end_ids == {50256}


JSON = st.recursive(
    st.none() | st.integers(-9, 999) | st.sampled_from(["", "BPE", "WordPiece", "Sequence", "ByteLevel", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id", "content"]), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.data(), JSON)
def test_any_tokenizer_json_works_or_is_refused(data, value):
    description = toy_description()
    part = data.draw(st.sampled_from([description, description["model"], description["added_tokens"][0]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    with suppress(ModelError):
        vocabulary = Vocabulary.from_metadata(metadata_from_json(json.dumps(description), "x"), "x")
        assert all(0 <= token < len(vocabulary) for token in vocabulary.encode(TEXTS[1]))
