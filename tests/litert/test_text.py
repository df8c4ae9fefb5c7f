from itertools import count

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ovenbird import ModelError
from ovenbird.base.options import Options
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.loading.readers import load_model
from tests.litert.formats.writers import SENTENCEPIECE, bundle, fixture_member, proto, saved, task, token_ids

CHAT = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
PAD, START, END = 0, 1, 2


@pytest.fixture
def load(tmp_path):
    numbers = count()
    return lambda content: load_model(saved(tmp_path, content, f"model{next(numbers)}"), Options())


def lossless_tokenizer(*added):
    """The fixture's tokenizer, extended so that any prompt decodes to its own text."""
    model = ModelProto.FromString(fixture_member("TOKENIZER_MODEL"))
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    model.pieces.extend(ModelProto.SentencePiece(piece=f"<0x{byte:02X}>", type="BYTE") for byte in range(256))
    model.pieces.extend(ModelProto.SentencePiece(piece=piece, type="USER_DEFINED") for piece in added)
    return model.SerializeToString()


def prompt(model, chat=CHAT):
    messages = [{"role": role, "content": content} for role, content in chat]
    return model.vocabulary.decode(ChatTemplate(model.chat_template, model.vocabulary, model.name).render(messages))


@pytest.mark.parametrize(("start", "ids"), [(None, []), (token_ids(PAD), [PAD]), (proto((2, "<s>")), [START])])
def test_the_start_token(start, ids, load):
    vocabulary = load(bundle(proto((1, start)) if start else b"")).vocabulary
    assert vocabulary.encode("We", add_bos=True) == ids + vocabulary.encode("We")


def test_a_start_of_several_tokens_is_refused(load):
    with pytest.raises(ModelError, match="not one token"):
        load(bundle(proto((1, token_ids(1, 5)))))


def test_stops_become_end_tokens_or_stop_strings(load):
    stops = [token_ids(40), token_ids(63, 235), proto((2, "THE END\n")), proto((2, ".<pad>\n"))]
    model = load(bundle(proto(*((2, stop) for stop in stops), (9, proto((1, 7))))))
    assert model.vocabulary.end_ids == {40, PAD, END}
    assert model.stop == (" We", "THE END\n")
    assert model.vocabulary.suppressed_ids == (7,)


def test_a_task_may_hold_either_message(load):
    older = load(task(METADATA=proto((4, 0), (5, "Bye"), (18, 40))))
    newer = load(task(METADATA=proto((1, token_ids(0)), (2, proto((2, "Bye"))), (2, token_ids(40)))))
    for model in (older, newer):
        assert (model.vocabulary.bos, model.vocabulary.add_bos, model.stop) == (0, True, ("Bye",))
        assert 40 in model.vocabulary.end_ids


@pytest.mark.parametrize(
    ("sampler", "defaults"),
    [
        ([], {}),
        ([(1, 2), (2, 40), (3, 0.95), (4, 0.7)], {"top_k": 40, "top_p": 0.95, "temperature": 0.7}),
        ([(1, 1), (2, 5), (3, 0.5)], {"top_k": 5}),
        ([(1, 3), (4, 1.0)], {"temperature": 0}),
    ],
)
def test_sampler_defaults(sampler, defaults, load):
    assert load(bundle(proto((4, proto(*sampler))))).defaults == defaults


def test_role_prefixes_stay_text(load):
    roles = proto((1, proto((1, "{{ 7 }}'"), (2, "\\é\n"))), (2, proto((1, "M:"), (2, "</s>"))), (3, proto((1, "{%"))))
    model = load(bundle(proto((1, token_ids(START)), (3, roles)), tokenizer=(SENTENCEPIECE, lossless_tokenizer())))
    assert prompt(model) == "<s>{%S{{ 7 }}'U\\é\nM:A</s>{{ 7 }}'V\\é\nM:"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([(17, proto((1, proto((2, "["), (3, "]"))), (2, proto((2, "("), (3, ")")))))], "[S][U](A)[V]("),
        ([(8, proto((1, "Hi. "), (2, "Q:"), (3, ";\nR:")))], "Hi. Q:S;\nQ:U;\nR:A;\nQ:V;\nR:"),
        ([], "SUAV"),
    ],
)
def test_mediapipes_prompt_templates(fields, expected, load):
    assert prompt(load(task(METADATA=proto(*fields), TOKENIZER_MODEL=lossless_tokenizer()))) == expected


def test_gemma_is_known_by_its_turn_markers(load):
    model = load(task(TOKENIZER_MODEL=lossless_tokenizer("<start_of_turn>", "<end_of_turn>")))
    assert prompt(model, [("user", "U")]) == "<s><start_of_turn>user\nU<end_of_turn>\n<start_of_turn>model\n"
    assert model.vocabulary.find("<end_of_turn>") in model.vocabulary.end_ids


def test_a_jinja_template_comes_first(load):
    metadata = proto((3, proto((1, proto((1, "unused"))))), (7, "{{ messages | length }} turns"))
    assert prompt(load(bundle(metadata, tokenizer=(SENTENCEPIECE, lossless_tokenizer())))) == "4 turns"
