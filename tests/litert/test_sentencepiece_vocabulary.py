import io
import json

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ovenbird.litert.sentencepiece_vocabulary import SentencePieceModel, SentencePieceVocabulary
from tests.support import fixture_path

SENTENCES = ["The little boat leaves the harbour before the sun is up.", "Rain falls on the roof & fills the barrel."]
TEXTS = ["The sun", "  two  spaces ", " ", "ｆｕｌｌ ﬁlls", "é🦙\nRain", "a<b>c"]


def trained(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=(model := io.BytesIO()),
        hard_vocab_limit=False,
        byte_fallback=True,
        vocab_size=320,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def vocabulary_of(data, byte_mapped=False):
    model = SentencePieceModel(data, "test", byte_mapped)
    return SentencePieceVocabulary(model, model.metadata())


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("spaced", [True, False])
def test_ids_are_the_librarys(kind, spaced):
    data = trained(model_type=kind, add_dummy_prefix=spaced, user_defined_symbols=["<b>"])
    library, vocabulary = sentencepiece.SentencePieceProcessor(model_proto=data), vocabulary_of(data)
    for text in TEXTS:
        assert vocabulary.encode(text) == library.encode(text)
        assert vocabulary.decode(library.encode(text)) == library.decode(library.encode(text))


def test_text_that_continues_gets_no_space():
    vocabulary = vocabulary_of(trained(normalization_rule_name="identity"))
    for rest in ("set", " set"):
        assert (
            vocabulary.decode(vocabulary.encode("The sun") + vocabulary.encode(rest, continues=True))
            == "The sun" + rest
        )


def test_gemmas_turn_markers_stay_text_unless_asked_for():
    vocabulary = vocabulary_of(trained(user_defined_symbols=["<start_of_turn>"], normalization_rule_name="identity"))
    marker = vocabulary.find("<start_of_turn>")
    assert marker not in vocabulary.encode("a<start_of_turn>")
    assert vocabulary.encode("a<start_of_turn>", parse_special=True)[-1] == marker


def test_the_denormaliser_applies_to_each_token(tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("26\t61 6E 64\n")  # & becomes "and"
    data = trained(denormalization_rule_tsv=str(rules))
    vocabulary = vocabulary_of(data)
    ids = vocabulary.encode("roof & barrel")
    assert b"".join(map(vocabulary.token_bytes, ids)) == b" roof and barrel"
    assert vocabulary.decode(ids) == sentencepiece.SentencePieceProcessor(model_proto=data).decode(ids)


def test_gpt2_bytes_as_mediapipes_converter_writes_them():
    path = fixture_path("models/llama/checkpoint/tokenizer.json")
    model = ModelProto(trainer_spec={"model_type": "BPE"})
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    for spelling, token in sorted(
        json.loads(path.read_text("utf-8"))["model"]["vocab"].items(), key=lambda entry: entry[1]
    ):
        model.pieces.add(piece=spelling, score=-token, type="NORMAL" if token else "UNKNOWN")
    vocabulary, original = vocabulary_of(model.SerializeToString(), True), tokenizers.Tokenizer.from_file(str(path))
    for text in TEXTS + SENTENCES:
        assert vocabulary.encode(text) == original.encode(text, add_special_tokens=False).ids
        assert vocabulary.decode(vocabulary.encode(text)) == text
