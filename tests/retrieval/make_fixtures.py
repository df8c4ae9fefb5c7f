"""Make tests/fixtures/retrieval: python -m tests.retrieval.make_fixtures PATH_OF_LLAMA_CPP

The weights are random. The expected values come from sentence-transformers and transformers, and the GGUF files from
llama.cpp's converter, so nothing here depends on Ovenbird's own reading of a model.
"""

import io
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import sentencepiece
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.retrieval.cases import LONG_QUERY, QUERY, SHORT_TEXTS, TEXTS, WITH_GGUF
from tests.support import ROOT

FOLDER = ROOT / "tests/fixtures/retrieval"
WIDTH = 32
MAX_SEQ_LENGTH = 200  # longer than MPNet's farthest bucket, and shorter than the context
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ROBERTA = SIZES | {"max_position_embeddings": 258, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
BERT = SIZES | {"max_position_embeddings": 256}
DISTILBERT = {"dim": WIDTH, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 256}
MODERNBERT = BERT | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
GEMMA = DECODER | {
    "num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16, "use_bidirectional_attention": True,
}  # fmt: skip
PROMPTS = {"query": "task: search | query: ", "document": "text: "}

# From the card of Qwen3-Reranker.
QWEN_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
QWEN_PAIR = "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}"  # noqa: E501
QWEN_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CORPUS = [*SHORT_TEXTS[:3], LONG_QUERY, QUERY, *PROMPTS.values(), QWEN_PREFIX, QWEN_PAIR, "ABC", *["yes", "no"] * 50]
ROLES = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
ROBERTA_FRAME = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
BERT_FRAME = processors.BertProcessing(("</s>", 2), ("<s>", 0))


def wrapped(tokenizer, frame, inputs=("input_ids", "attention_mask"), **roles):
    tokenizer.post_processor = frame
    roles = roles or ROLES | {"cls_token": "<s>", "sep_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=list(inputs), **roles)


def train_sentencepiece():
    """With a few of NFKC's rules, as all of them would be larger than the model."""
    written = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text("FF21\t41\nFF22\t42\nFF23\t43\nFB01\t66 69\n9\t20\nA\t20\n")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=written, vocab_size=200, hard_vocab_limit=False,
            character_coverage=1.0, normalization_rule_tsv=str(rules), minloglevel=2,
        )  # fmt: skip
    model = ModelProto.FromString(written.getvalue())
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return model


def unigram(model):
    pieces = [(name, 0.0) for name in ROLES.values()] + [(piece.piece, piece.score) for piece in model.pieces[3:]]
    tokenizer = Tokenizer(models.Unigram([*pieces, ("<mask>", 0.0)], unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.add_special_tokens([*ROLES.values(), "<mask>"])
    return wrapped(tokenizer, ROBERTA_FRAME)


def wordpiece(frame, *, lowercase=True, **options):
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator(CORPUS, trainers.WordPieceTrainer(vocab_size=250, special_tokens=[*ROLES.values()]))
    return wrapped(tokenizer, frame, **options)


def byte_level(special, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def qwen_tokenizer(*, appends_end):
    """As in Qwen3-Embedding, the token that is appended is not the one that the configuration calls EOS."""
    split = pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated")
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], steps)
    tokenizer.add_tokens(["<think>", "</think>"])
    frame = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    frame = frame if appends_end else processors.ByteLevel()
    return wrapped(tokenizer, frame, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def save_model(folder, loader, model_type, settings, tokenizer):
    torch.manual_seed(0)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **ids, **settings)
    model = loader.from_config(config)
    randomize(model)
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def randomize(model):
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim > 1:
                values.normal_(std=1 if "relative_attention" in name else values.shape[-1] ** -0.5)
            else:  # or norms and biases would do nothing
                values.add_(0.2 * torch.randn_like(values))


def embedder(kind, model_type, settings, tokenizer, *chain, lowercase=False, **options):
    checkpoint = FOLDER / kind / "checkpoint"
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, transformers.AutoModel, model_type, settings, tokenizer)
        body = modules.Transformer(folder, max_seq_length=MAX_SEQ_LENGTH)
        for module in chain:
            randomize(module)
        SentenceTransformer(modules=[body, *chain], **options).save(str(checkpoint), create_model_card=False)
    if lowercase:  # as older releases saved it
        settings = {"max_seq_length": MAX_SEQ_LENGTH, "do_lower_case": True}
        (checkpoint / "sentence_bert_config.json").write_text(json.dumps(settings))

    model = SentenceTransformer(str(checkpoint), model_kwargs={"dtype": torch.float32, "attn_implementation": "eager"})
    results = {"vectors": model.encode(TEXTS, batch_size=1)}
    if "prompts" in options:
        results["queries"] = model.encode(TEXTS, batch_size=1, prompt_name="query")
    np.savez(FOLDER / kind / "expected.npz", **results)


def cross_encoder(kind, model_type, settings, tokenizer):
    checkpoint = FOLDER / kind / "checkpoint"
    tokenizer.model_max_length = MAX_SEQ_LENGTH
    loader = transformers.AutoModelForSequenceClassification
    save_model(checkpoint, loader, model_type, settings | {"num_labels": 1}, tokenizer)
    model = CrossEncoder(str(checkpoint), activation_fn=torch.nn.Identity(), model_kwargs={"dtype": torch.float32})
    queries = {"scores": QUERY, "long_query_scores": LONG_QUERY}
    results = {name: model.predict([(query, text) for text in TEXTS]) for name, query in queries.items()}
    np.savez(FOLDER / kind / "expected.npz", **results)


def qwen_reranker(kind):
    checkpoint = FOLDER / kind / "checkpoint"
    tokenizer = qwen_tokenizer(appends_end=False)
    settings = DECODER | {"tie_word_embeddings": True}
    save_model(checkpoint, transformers.AutoModelForCausalLM, "qwen3", settings, tokenizer)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    prefix = tokenizer.encode(QWEN_PREFIX)
    suffix = tokenizer.encode(QWEN_SUFFIX)
    room = DECODER["max_position_embeddings"] - len(prefix) - len(suffix)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    scores = []
    for text in TEXTS:
        pair = tokenizer.encode(QWEN_PAIR.format(QUERY, text), truncation=True, max_length=room)
        logits = model(torch.tensor([prefix + pair + suffix])).logits[0, -1]
        scores.append((logits[yes] - logits[no]).item())
    np.savez(FOLDER / kind / "expected.npz", scores=np.float32(scores))


def convert_with_llama_cpp(llama_cpp, kind, sentencepiece_model):
    """The converter knows a pre-tokenizer by a hash of the real vocabulary, so it is told which this one is."""
    sys.path[:0] = [str(llama_cpp)]
    from conversion.base import TextModel

    pre_tokenizer = "qwen2" if "qwen" in kind else "gpt-2"
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(FOLDER / kind / "checkpoint", Path(temporary, kind))
        if "xlm" in kind:
            (folder / "sentencepiece.bpe.model").write_bytes(sentencepiece_model.SerializeToString())
        if "gemma" in kind:  # as the published model says
            settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
            settings |= {"add_bos_token": True, "add_eos_token": True}
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        arguments = [str(folder), "--outtype", "f16", "--outfile", str(FOLDER / kind / "model.gguf")]
        sys.argv[1:] = [*arguments, "--sentence-transformers-dense-modules"]
        with mock.patch.object(TextModel, "get_vocab_base_pre", return_value=pre_tokenizer):
            runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def main(llama_cpp):
    shutil.rmtree(FOLDER, ignore_errors=True)
    pieces = train_sentencepiece()
    unit = modules.Normalize()
    mean = modules.Pooling(WIDTH, "mean")
    first = modules.Pooling(WIDTH, "cls")
    last = modules.Pooling(WIDTH, "lasttoken")
    after_prompt = modules.Pooling(WIDTH, "mean", include_prompt=False)
    linear = {"bias": False, "activation_function": torch.nn.Identity()}
    projections = [modules.Dense(WIDTH, 96, **linear), modules.Dense(96, WIDTH, **linear)]

    def bytes_in(frame):
        return wrapped(byte_level([*ROLES.values()]), frame)

    embedder("xlm-roberta", "xlm-roberta", ROBERTA, unigram(pieces), first, unit, prompts=PROMPTS)
    embedder("roberta", "roberta", ROBERTA, bytes_in(ROBERTA_FRAME), after_prompt, prompts=PROMPTS)
    cased = wordpiece(BERT_FRAME, lowercase=False)
    with_default = {"prompts": PROMPTS, "default_prompt_name": "document"}
    embedder(
        "distilbert", "distilbert", DISTILBERT, cased, mean, modules.Dense(WIDTH, 24), lowercase=True, **with_default
    )
    embedder("mpnet", "mpnet", SIZES | {"max_position_embeddings": 258}, wordpiece(ROBERTA_FRAME), mean, unit)
    embedder("modernbert", "modernbert", MODERNBERT, bytes_in(BERT_FRAME), mean, unit)
    embedder("embedding-gemma", "gemma3_text", GEMMA, bytes_in(BERT_FRAME), mean, *projections, unit, prompts=PROMPTS)
    embedder("qwen3-embedding", "qwen3", DECODER, qwen_tokenizer(appends_end=True), last, unit, prompts=PROMPTS)

    with_types = wordpiece(BERT_FRAME, inputs=("input_ids", "token_type_ids", "attention_mask"))
    cross_encoder("bert-reranker", "bert", BERT, with_types)
    cross_encoder("xlm-roberta-reranker", "xlm-roberta", ROBERTA, unigram(pieces))
    cross_encoder(
        "modernbert-reranker", "modernbert", MODERNBERT | {"classifier_pooling": "mean"}, bytes_in(BERT_FRAME)
    )
    qwen_reranker("qwen3-reranker")

    for kind in WITH_GGUF:
        convert_with_llama_cpp(llama_cpp, kind, pieces)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
