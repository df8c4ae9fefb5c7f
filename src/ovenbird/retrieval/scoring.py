"""How likely a language model finds each of several continuations of one prompt.

the prompt        [The review is]                 one job; its last row scores every first token
continuations                    [ good]          needs nothing more
                                 [ very][ bad]    a job on the prompt's pages, which computes " very"
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import InputError
from ovenbird.base.tokens import common_prefix
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.messages import Message
from ovenbird.generation.drawing import log_normaliser
from ovenbird.media.inputs import MediaInputs
from ovenbird.retrieval.pooling import JOBS_AT_ONCE
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Errand, Readout
from ovenbird.runtime.sequence import Namespace
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import check_text

Text = str | Iterable[int]
Target = list[int]  # the tokens that count as right at one position; their probabilities add up
NewMedia = Callable[[], MediaInputs | None]


@dataclass(frozen=True)
class Question:
    """A prompt, and the tokens of each continuation. With `ends`, one of those tokens must follow each."""

    prompt: list[int]
    continuations: list[list[int]]
    ends: Sequence[int] = ()

    def targets(self, tokens: list[int]) -> list[Target]:
        return [[token] for token in tokens] + ([list(self.ends)] if self.ends else [])


def raw_question(editor: ConversationEditor, prompt: Text, continuations: Iterable[Text], special: bool) -> Question:
    """Spaces at the end of a prompt move to the continuations, since tokenizers join a space to the word after it."""
    vocabulary = editor.vocabulary

    def encode(text: Text, *, is_first: bool, continues: bool) -> list[int]:
        if isinstance(text, bytes):
            raise InputError("score takes text or token ids, not bytes; decode them first")
        if not isinstance(text, str):
            return vocabulary.check_ids(text)
        editor.check_not_huge(text)
        return vocabulary.encode(text, add_bos=is_first, parse_special=special, continues=continues)

    given = _listed(continuations, "continuations")
    if isinstance(prompt, str) and prompt.strip(" ") and all(isinstance(text, str) for text in given):
        spaces = prompt[len(prompt.rstrip(" ")) :]
        prompt = prompt.removesuffix(spaces)
        given = [text and spaces + text for text in given]
    tokens = encode(prompt, is_first=True, continues=False)
    if not tokens:
        raise InputError("the prompt is empty, and this model has no start token to score from", field="prompt")
    editor.check_length(len(tokens), "the prompt")
    encoded = [encode(text, is_first=False, continues=tokens != [vocabulary.bos]) for text in given]
    for index, continuation in enumerate(encoded):
        editor.check_length(len(tokens) + len(continuation), f"the prompt with continuation {index}")
    return Question(tokens, encoded)


def checked_choices(choices: Iterable[str]) -> list[str]:
    listed = _listed(choices, "choices")
    for choice in listed:
        check_text(choice)
    if not listed or len(set(listed)) < len(listed):
        raise InputError("choices must be one or more strings, with none given twice", field="choices")
    return listed


def chat_question(editor: ConversationEditor, asked: Conversation, choices: list[str], settings: Settings) -> Question:
    """Each choice is written as the template writes an answer: after empty reasoning, say, or in the final channel."""
    if not asked.messages:
        raise InputError("there is nothing to reply to: the messages are empty", field="messages")
    *earlier, last = asked.messages
    if not (last.role == "assistant" and (last.prefix or settings.continue_final_message)):
        earlier.append(last)
        last = Message("assistant")
    answered = []
    for index, choice in enumerate(choices):
        checkpoint()
        editor.check_not_huge(choice, f"choice {index}")
        answered.append(editor.render(asked, [*earlier, replace(last, content=last.text + choice)], is_open=True))
        editor.check_length(len(answered[-1]), f"the messages with choice {index}")
    # What all have in common scales every probability alike, so it can count as the prompt.
    shared = min(common_prefix(answered[0], tokens) for tokens in answered)
    if not shared:
        raise InputError("the chat template writes nothing before the answer", field="messages")
    return Question(answered[0][:shared], [tokens[shared:] for tokens in answered], sorted(editor.vocabulary.end_ids))


def score(driver: Driver, namespace: Namespace, question: Question, new_media: NewMedia = lambda: None) -> np.ndarray:
    """Each continuation's summed log-probability, in float64. The prompt stays in the prefix cache."""
    targets = [question.targets(tokens) for tokens in question.continuations]
    totals = np.zeros(len(targets))
    begun = [index for index, wanted in enumerate(targets) if wanted]
    longer = [index for index in begun if len(targets[index]) > 1]
    if not begun:
        return totals

    prompt = _Scoring(driver, namespace, question.prompt, [[targets[index][0] for index in begun]], new_media())
    prompt.cached = True
    prompt.sequence.prompt_ends.add(len(question.prompt))
    try:
        driver.run([prompt])
        totals[begun] = prompt.result[0]
        for start in range(0, len(longer), JOBS_AT_ONCE):
            jobs = {}
            try:
                for index in longer[start : start + JOBS_AT_ONCE]:
                    rest = targets[index][1:]
                    tokens = question.prompt + question.continuations[index][: len(rest)]
                    jobs[index] = _Scoring(driver, namespace, tokens, [[target] for target in rest], new_media())
                    driver.clone(prompt.sequence, jobs[index].sequence, tokens)
                driver.run(jobs.values())
            finally:
                for job in jobs.values():
                    driver.retire(job.sequence)
            for index, job in jobs.items():
                totals[index] += job.result.sum(dtype=np.float64)
    finally:
        driver.retire(prompt.sequence)
    return totals


class _Scoring(Readout):
    """The job that keeps, for each of its last positions, the log-probabilities of some targets."""

    def __init__(
        self,
        driver: Driver,
        namespace: Namespace,
        tokens: list[int],
        targets: list[list[Target]],
        media: MediaInputs | None,
    ) -> None:
        rows = range(len(tokens) - len(targets), len(tokens))
        super().__init__(driver.new_sequence(namespace, tokens), "logits", len(targets[0]), rows)
        self._targets = targets
        self._media = media

    def prepare(self, positions: range) -> Errand | None:
        return self._media.prepare(positions) if self._media else None

    def fill_inputs(self, span: Span, inputs: Arrays) -> None:
        if self._media:
            self._media.fill(span, inputs)

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        scores = np.empty((len(rows["logits"]), len(self._targets[0])), np.float32)
        for index, logits in enumerate(rows["logits"]):
            targets = self._targets[self.first_output - self.rows.start + index]
            scores[index] = [np.logaddexp.reduce(logits[target]) for target in targets]
            scores[index] -= log_normaliser(logits)
        return super().receive(span, {"logits": scores}, seconds)


def _listed(texts: Iterable[Text], name: str) -> list:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a list; put a single one in a list", field=name)
    return list(texts)
