import math

import numpy as np
import pytest

from ovenbird import OptionError
from tests.engines import started


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (-1, 1.5, "3", True)],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf, "hot")],
        *[("logit_bias", value) for value in ([1], {"x": 1}, {-1: 1}, {1: math.nan}, {1: math.inf}, {288: 1})],
        *[("stop", value) for value in ("", [""], [1], 5, ["x"] * 1000)],
        ("logit_bias", {1: -(10**400)}),
        ("top_k", -1),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repeat_penalty", 0),
        ("presence_penalty", math.nan),
        ("seed", 1.0),
        ("ignore_eos", "no"),
        ("logprobs", True),
        ("json_schema", {"type": object()}),
        ("json_schema", {"type": "nonsense"}),
        ("regex", "("),
        ("grammar", 5),
        ("tools", [{"name": "raw_sessions_have_none"}]),
        ("tool_choice", "required"),
        ("template_options", ["x"]),
        ("overflow", "truncate"),
        ("lora", "only/for/a/session"),
        ("temprature", 1),
    ],
)
def test_an_invalid_setting_is_refused_by_name_and_changes_nothing(engine, name, value):
    session = started(engine, [5, 6, 7])
    with pytest.raises(OptionError, match=name):
        session.predict(**{name: value})
    assert session.tokens == [5, 6, 7]
    assert len(session.predict().tokens) == 12


def test_values_come_in_the_forms_that_callers_have(engine):
    settings = engine.session(top_k=np.int64(4), temperature=1, stop="x", logit_bias={"7": -100}, top_p=None).settings
    assert (settings.top_k, settings.stop, settings.logit_bias, settings.top_p) == (4, ("x",), {7: -100}, 1)


def test_a_call_s_settings_last_for_that_call(engine):
    session = started(engine, [5, 6, 7], max_tokens=4)
    assert session.predict(max_tokens=2, logit_bias={9: 1000}).tokens == [9, 9]
    second = session.predict()
    assert len(second.tokens) == 4 and second.tokens != [9] * 4
