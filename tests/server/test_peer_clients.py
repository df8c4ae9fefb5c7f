"""Programs that people use, against SmolLM2. Each runs in a process of its own, with its telemetry off."""

import json
import os
import subprocess
import sys

import pytest

from tests.server.serving import in_process
from tests.support import SMOLLM

pytestmark = pytest.mark.peers

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}


@pytest.fixture(scope="module")
def server():
    with in_process(SMOLLM, "--temperature=0", "--max-tokens=80") as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    """Run Python with these arguments, and return what it prints."""
    own = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused", "NO_PROXY": "127.0.0.1"}
    environment = os.environ | NO_TELEMETRY | own | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}

    def python(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return python


AGENTS = """
import json
from agents import Agent, ModelSettings, Runner, function_tool

agent = Agent(name="Assistant", instructions="You are a helpful assistant")
haiku = Runner.run_sync(agent, "Write a haiku about recursion in programming.").final_output

@function_tool
def weather(sunny: bool) -> str:
    return "It rains."

settings = ModelSettings(tool_choice="required", parallel_tool_calls=False)
items = Runner.run_sync(Agent(name="Forecaster", tools=[weather], model_settings=settings), "Weather?").new_items
print(json.dumps([haiku, [item.type for item in items]]))
"""


def test_the_agents_sdk(server, run):
    haiku, items = json.loads(run("-c", AGENTS))
    messages = [
        {"role": "system", "content": "You are a helpful assistant"},
        {"role": "user", "content": "Write a haiku about recursion in programming."},
    ]
    assert haiku == server.chat(model=SMOLLM, messages=messages, max_tokens=80).choices[0].message.content
    assert items[:2] + items[-1:] == ["tool_call_item", "tool_call_output_item", "message_output_item"]


LANGCHAIN = """
import json
from typing import Literal
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

class Capital(BaseModel):
    city: Literal["Oslo", "Paris"]

model = ChatOpenAI(model="any")
question = "What is the capital of France?"
print(json.dumps([
    model.invoke(question).content,
    "".join(chunk.content for chunk in model.stream(question)),
    model.with_structured_output(Capital).invoke(question).city,
    model.bind_tools([Capital], tool_choice="Capital").invoke(question).tool_calls[0],
]))
"""


def test_langchain(run):
    whole, streamed, city, call = json.loads(run("-c", LANGCHAIN))
    assert "Paris" in whole
    assert (streamed, city) == (whole, "Paris")
    assert (call["name"], list(call["args"])) == ("Capital", ["city"])


QUESTIONS = [
    {"start": "The capital of France is", "endings": ["Paris", "a spoon", "Lima"], "right": 0},
    {"start": "Bees make", "endings": ["bricks", "honey", "café au lait"], "right": 1},
    {"start": "Two plus two equals", "endings": ["北京", "a river", "four"], "right": 2},
    {"start": "Water freezes into", "endings": ["ice", "sand", "music"], "right": 0},
]
TASK = """
task: tiny_choices
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: right
metric_list: [{metric: acc}]
"""


def test_lm_evaluation_harness_scores_as_with_transformers(server, run, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "task.yaml").write_text(TASK)

    def scores(kind, arguments):
        flags = ["--tasks=tiny_choices", "--include_path=.", "--log_samples", f"--output_path={kind}", "--device=cpu"]
        run("-m", "lm_eval", f"--model={kind}", f"--model_args={arguments}", "--batch_size=4", *flags)
        (samples,) = (tmp_path / kind).rglob("samples_*.jsonl")
        rows = [json.loads(line) for line in samples.read_text("utf-8").splitlines()]
        return [float(score) for row in rows for score, _ in row["filtered_resps"]], [row["acc"] for row in rows]

    served = f"base_url={server.url}/v1/completions,model={SMOLLM},tokenizer_backend=huggingface"
    ours, our_marks = scores("local-completions", served)
    theirs, their_marks = scores("hf", f"pretrained={SMOLLM},dtype=float32")
    print(f"largest difference: {max(abs(one - other) for one, other in zip(ours, theirs, strict=True)):.4f}")
    assert ours == pytest.approx(theirs, abs=0.05)
    assert our_marks == their_marks == [1] * len(QUESTIONS)
