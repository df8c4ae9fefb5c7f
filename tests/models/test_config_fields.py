"""Every field of config.json, changed or left out one at a time, gives what transformers gives or is refused."""

import copy
import inspect
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from ovenbird import ModelError
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.convert import check_checkpoint, convert_checkpoint
from ovenbird.models import architectures, build_model
from tests.models import test_variants as variants
from tests.models.running import outputs_of, randomise
from tests.support import expected_logits, fixture_path, relative_error

pytestmark = pytest.mark.peers

WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
ENCODERS = {
    "bert": {},
    "camembert": {},
    "distilbert": {"hidden_dim": 96},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": {},
    "nomic_bert": {},
    "roberta": {},
    "xlm-roberta": {},
}
DECODERS = {model_type: settings for model_type, settings, _ in reversed(variants.VARIANTS.values())} | {
    "ernie4_5_moe": variants.ERNIE_MOE | {"moe_num_experts": 8, "moe_k": 1},  # so that moe_norm_min counts
    "gemma": {"head_dim": 16},
    "gpt2": {"n_inner": 96},
    "granitemoehybrid": variants.GRANITE_H | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": variants.EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lfm3": variants.LFM3,
    "mixtral": {"num_local_experts": 4},
    "nemotron_h": variants.NEMOTRON | {"hybrid_override_pattern": "ME*-"},
    "muse_glimmer_text": {"head_dim": 16, "sliding_window": 8},
    "qwen2_5_vl_text": variants.MROPE,
    "qwen2_vl_text": variants.MROPE,
    "qwen3": WINDOWS | {"head_dim": 16},
    "qwen3_vl_text": variants.MROPE | {"head_dim": 16},
    "qwen3_vl_moe_text": variants.MROPE | variants.EXPERTS,
    "qwen4_exp_text": variants.QWEN4 | {"indexer_kv_heads": 1},
}
FLAT_FORMS = {"qwen2_vl", "qwen2_5_vl"}  # older spellings of the same fields as their text parts have
LINEAR = {"rope_type": "linear", "factor": 4.0}

# Fields that some families have. Published checkpoints of the others often carry them too, to no effect.
BORROWED = {
    "is_causal": False,
    "sliding_window": 4,
    "final_logit_softcapping": 1.0,
    "partial_rotary_factor": 0.5,
    "rope_theta": 50.0,
    "rms_norm_eps": 0.3,
    "hidden_act": "relu",
    "hidden_activation": "relu",
    "attention_bias": False,
    "norm_topk_prob": False,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 3.0,
}
# These concern training, tokenizers, or what a call returns.
INERT = re.compile(r"drop|initializer|^output_(att|hid|rou)|^summary_|_loss_|^(bos|cls|sep)_token|^use_cache|label|^_")
# transformers passes over these, but each says that the model is another than the one that it would run.
NEEDLESSLY_REFUSED = re.compile(
    r"^no |tie_|= (True|0.5)$|relu|partial_rotary_factor|is_causal|scoring_func|split_ngram|per_layer_input"
)


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 4 else value + 1]
    if isinstance(value, float):
        return [0.3 if value < 0.01 else value / 4]
    if isinstance(value, str):
        return ["relu"]
    if isinstance(value, list):
        return [value[::-1], [0.0, 0.05]] if value else [[0]]
    if isinstance(value, dict):
        return [value | {key: other} for key in value for other in other_values(value[key])] + [
            {name: kept for name, kept in value.items() if name != key} for key in value
        ]
    return [True, 4, 0.5]


def fields_read_by_name(config):
    """Those that its class does not declare, but which it or the model looks for."""
    folder = Path(inspect.getfile(type(config))).parent
    code = inspect.getsource(type(config)) + "".join(path.read_text("utf-8") for path in folder.glob("modeling_*.py"))
    return {*re.findall(r'(?:(?:get|has)attr\((?:self\.)?config, |kwargs\.(?:pop|get)\(\s*)"(\w+)"', code)}


def changes(saved, config):
    """Each is a description, and the whole changed configuration."""
    named = fields_read_by_name(config) | config.attribute_map.keys()
    for key in sorted(saved.keys() | named):
        if INERT.search(key) or key in ("model_type", "architectures", "dtype", "transformers_version"):
            continue
        value = saved[key] if key in saved else getattr(config, key, None) if key in config.attribute_map else None
        for other in other_values(value):
            if other != value:
                yield f"{key} = {other}", saved | {key: other}
        if key in saved:
            yield f"no {key}", {name: kept for name, kept in saved.items() if name != key}
    for key, value in BORROWED.items():
        if saved.get(key) is None:
            yield f"{key} = {value}", saved | {key: value}
    if "rope_theta" in (rope := saved.get("rope_parameters") or {}):  # as version 4 spells it
        older = {"rope_parameters": None, "rope_theta": rope["rope_theta"], "rope_scaling": rope | LINEAR}
        yield "rope_scaling", saved | older


class Pair:
    """One set of random weights, which transformers and Ovenbird both run under any configuration."""

    def __init__(self, folder, model_type):
        import torch
        import transformers

        self.folder = folder
        self.tokens = expected_logits("llama")[0][:24]
        self.output = "hidden" if model_type in ENCODERS or "_vl_" in model_type else "logits"
        self.config_class = transformers.CONFIG_MAPPING[model_type]
        loader = transformers.MODEL_MAPPING if self.output == "hidden" else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        module = inspect.getmodule(self.config_class).__package__
        if self.config_class in loader:
            self.model_class = loader[self.config_class]
        else:
            name = self.config_class.__name__.replace("Config", "Model")
            self.model_class = getattr(__import__(module, fromlist=[name]), name)
            self.output = "hidden"
        usual = self.config_class().to_dict()
        settings = {key: value for key, value in variants.SIZES.items() if hasattr(self.config_class(), key)}
        settings |= {key: True for key in ("attention_bias", "mlp_bias", "conv_bias", "norm_bias") if key in usual}
        self.config = self.config_class(**copy.deepcopy(settings | (ENCODERS | DECODERS)[model_type]))
        model = self.model_class(self.config)
        torch.manual_seed(0)
        randomise(model, model_type)
        self.weights = model.state_dict()
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(fixture_path(f"models/llama/checkpoint/{name}"), folder / name)
        if self.output == "hidden":
            (folder / "modules.json").write_text('[{"type": "sentence_transformers.Pooling", "path": "1_Pooling"}]')
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
        self.saved = json.loads((folder / "config.json").read_text("utf-8"))
        self._results = {}

    def theirs(self, values):
        """`None` if transformers cannot run these weights so."""
        import torch
        from transformers.initialization import no_init_weights

        (self.folder / "config.json").write_text(json.dumps(values))
        try:
            config = self.config_class.from_pretrained(self.folder, attn_implementation="eager")
            if config.num_hidden_layers > 8:
                return None
            with no_init_weights():
                model = self.model_class(config).eval()
            if model.load_state_dict(self.weights, strict=False).missing_keys:
                return None
            with torch.no_grad():
                if values.get("is_causal") is False or values.get("use_bidirectional_attention") is True:
                    model = model.base_model  # such a model writes no text
                result = model(input_ids=torch.tensor([self.tokens]), use_cache=False)[0][0]
        except Exception:
            return None
        return result.numpy() if result.isfinite().all() else None

    def ours(self):
        target = self.folder / "model.gguf"
        convert_checkpoint(self.folder, target)
        try:
            check_checkpoint(self.folder)
        except ModelError as error:
            pytest.fail(f"it converts, but would not be downloaded: {error}")
        content = hash(target.read_bytes())
        if content not in self._results:
            file = read_gguf(target)
            output = self.output if build_model(file).causal else "hidden"
            self._results[content] = outputs_of(file, self.tokens, output)
        return self._results[content]


def is_close(result, expected, tolerance):
    return result.shape == expected.shape and relative_error(result, expected) < tolerance


def test_every_model_type_is_tried():
    assert set(architectures.by_model_type()) - FLAT_FORMS == {*ENCODERS, *DECODERS}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", sorted(ENCODERS | DECODERS))
def test_each_field_is_followed_or_refused(model_type, tmp_path):
    pair = Pair(tmp_path, model_type)
    usual = pair.theirs(pair.saved)
    ours = pair.ours()
    assert is_close(ours, usual, 0.005)
    faults = []
    for change, values in changes(pair.saved, pair.config):
        if (expected := pair.theirs(values)) is None:
            continue
        is_harmless = np.array_equal(expected, usual)
        try:
            result = pair.ours()
        except ModelError as error:
            if is_harmless and not NEEDLESSLY_REFUSED.search(change):
                faults.append(f"{change}: {error}")
            continue
        if not is_close(result, ours, 1e-5) if is_harmless else not is_close(result, expected, 0.01):
            faults.append(f"{change}: another result")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("model_type", sorted(ENCODERS | DECODERS))
def test_the_defaults_are_those_of_transformers(model_type):
    import transformers

    theirs = transformers.CONFIG_MAPPING[model_type]().to_dict()
    ours = architectures.by_model_type()[model_type].model_types[model_type]
    shared = [key for key in ours if theirs.get(key) is not None and key != "rope_parameters"]
    assert {key: ours[key] for key in shared} == pytest.approx({key: theirs[key] for key in shared})
