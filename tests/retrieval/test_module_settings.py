"""What a sentence-transformers folder says about its texts and vectors is followed or refused."""

import json
import shutil

import numpy as np
import pytest

from ovenbird import Engine, ModelError
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.models import build_model
from tests.models.running import edited
from tests.retrieval.cases import EMBEDDERS, QUERY, SHORT_TEXTS, expected, retrieval_engine
from tests.support import fixture_path, relative_error

MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
TEXTS = ["The OVENBIRD builds İts Nest", "ΟΔΟΣ Größere VÖGEL"]


def changed(kind, tmp_path, files):
    folder = shutil.copytree(fixture_path(f"retrieval/{kind}/checkpoint"), tmp_path / kind)
    for name, values in files.items():
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | values if path.exists() else values))
    return folder


def engine_of(folder):
    return Engine(folder, device="reference", cache_dir=folder.parent / "cache")


def test_lower_case_spares_the_control_tokens_of_a_prompt(tmp_path):
    prompts = {"prompts": {"query": "<TASK>Find: "}, "default_prompt_name": "query"}
    folder = changed("modernbert", tmp_path, {MODEL: prompts, TRANSFORMER: {"do_lower_case": True}})
    for path in folder.glob("tokenizer*.json"):
        path.write_bytes(path.read_bytes().replace(b"<pad>", b"<TASK>"))
    with engine_of(folder) as engine:
        ids = engine.embedding_tokens("ΟΔΟΣ Clay")
        assert ids[1:-1] == engine.tokenizer.encode("<TASK>find: οδοσ clay", parse_special=True, add_bos=False)


def test_a_cross_encoder_puts_its_default_prompt_before_the_query(tmp_path):
    prompts = {"prompts": {"ask": QUERY[:8]}, "default_prompt_name": "ask"}
    with engine_of(changed("bert-reranker", tmp_path, {MODEL: prompts})) as engine:
        scores = engine.rerank(QUERY[8:], SHORT_TEXTS)
    np.testing.assert_allclose(scores, expected("bert-reranker", "scores")[:-1], atol=0.003)


def test_a_question_has_the_default_prompt_as_its_instruction(tmp_path):
    modules = [{"type": f"sentence_transformers.{kind}", "path": ""} for kind in ("Transformer", "LogitScore")]
    prompts = {"prompts": {"code": "Find the code"}, "default_prompt_name": "code"}
    with engine_of(changed("qwen3-reranker", tmp_path, {MODEL: prompts, "modules.json": modules})) as engine:
        assert "<Instruct>: Find the code\n<Query>: a" in engine.tokenizer.decode(engine.reranking_tokens("a", "b"))


def test_truncate_dim_shortens_every_vector(tmp_path):
    with engine_of(changed("roberta", tmp_path, {MODEL: {"truncate_dim": 8}})) as engine:
        assert relative_error(engine.embed(SHORT_TEXTS), expected("roberta", "vectors")[:-1, :8]) < 0.002


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (MODEL, {"default_prompt_name": "lost"}, "default_prompt_name = 'lost'"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "config_args.is_causal"),
        (TRANSFORMER, {"query_length": 32}, "query_length"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "through a chat template"),
    ],
)
def test_other_settings_are_refused(name, values, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        engine_of(changed("qwen3-embedding", tmp_path, {name: values}))


def test_a_module_of_the_publishers_own_is_refused(tmp_path):
    folder = changed("roberta", tmp_path, {})
    (folder / "modules.json").write_text('[{"type": "custom_st.Transformer", "path": ""}]')
    with pytest.raises(ModelError, match=r"module custom_st\.Transformer"):
        engine_of(folder)


def test_a_cross_encoders_gguf_without_its_pooler_is_refused(tmp_path):
    convert_checkpoint(fixture_path("retrieval/bert-reranker/checkpoint"), tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"without its pooler.*Open the checkpoint"):
        build_model(edited(read_gguf(tmp_path / "model.gguf"), tensors={"cls.weight": None, "cls.bias": None}))


@pytest.mark.peers
@pytest.mark.parametrize("kind", EMBEDDERS)
def test_a_default_prompt_and_lower_case_match_sentence_transformers(kind, tmp_path):
    from sentence_transformers import SentenceTransformer

    prompts = {"prompts": {"query": "Find THIS: "}, "default_prompt_name": "query"}
    folder = changed(kind, tmp_path, {MODEL: prompts, TRANSFORMER: {"do_lower_case": True}})
    theirs = SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"}).encode(TEXTS)
    with engine_of(folder) as engine, retrieval_engine(kind) as plain:
        assert relative_error(engine.embed(TEXTS), theirs) < 0.002 < relative_error(plain.embed(TEXTS), theirs)
