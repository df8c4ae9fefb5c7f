"""How long a draft should be: as long as writes the most tokens a second, by what has been measured so far.

If each guess is right with the chance p1, p2, ... given those before it, a step that verifies k of them writes
1 + p1 + p1 p2 + ... tokens. It takes the time of a step with 1 + k tokens, and that of making the guesses.
"""

import time
from collections import deque
from typing import NamedTuple

from ovenbird.generation.speculation.drafter import Drafter, Guess
from ovenbird.runtime.job import Job

_USUAL_CHANCE = 0.7
_WEIGHT_OF_PRIOR = 3  # in guesses
_MEMORY = 0.98  # what is left of the evidence after each further guess
_IDLE_MEMORY = 0.99  # and after each step without one, so that a drafter that was given up is tried again
_NEGLIGIBLE = 0.05


class Plan(NamedTuple):
    """A draft, and the tokens a second that it promises."""

    speed: float
    draft: list[int]


class _Acceptance:
    """The share of recent guesses that were right."""

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._prior = prior
        self._right = 0.0
        self._made = 0.0

    def update(self, memory: float, *, made: int = 0, right: int = 0) -> None:
        self._made = memory * self._made + made
        self._right = memory * self._right + right
        self.chance = (self._right + _WEIGHT_OF_PRIOR * self._prior) / (self._made + _WEIGHT_OF_PRIOR)


class Planner:
    """One drafter in one reply, with a record of how often it is right and how long it takes."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._kinds = [_Acceptance(chance) for chance in drafter.chances]
        self._overall = _Acceptance(_USUAL_CHANCE)
        self._seconds = deque([0.0], 5)  # of the latest guesses. The least counts: others compiled, or read the prompt
        self._guesses: list[Guess] = []

    def plan(self, job: Job, costs: list[float], to_beat: float) -> Plan:
        """Guess for as long as that may beat the speed `to_beat`. A step with k guesses takes `costs[k]` seconds."""
        free = self.drafter.free
        price = 0.0 if free else min(self._seconds)
        guesses = self.drafter.guesses(job)
        self._guesses = []
        written = [1.0]  # the tokens to expect from a step with 0, 1, ... guesses
        all_right = 1.0
        while len(written) < len(costs) and all_right > _NEGLIGIBLE:
            if not (free or self._may_beat(to_beat, written, all_right, costs, price)):
                break
            started = time.perf_counter()
            if (guess := next(guesses, None)) is None:
                break
            self._seconds.append(time.perf_counter() - started)
            self._guesses.append(guess)
            all_right *= self._kinds[guess.kind].chance
            written.append(written[-1] + all_right)
            length = len(self._guesses)
            to_beat = max(to_beat, written[length] / (costs[length] + length * price))

        spent = price * len(self._guesses)
        speeds = [tokens / (cost + spent) for tokens, cost in zip(written, costs, strict=False)]
        length = speeds.index(max(speeds))
        return Plan(written[length] / costs[length], [guess.token for guess in self._guesses[:length]])

    def learn(self, tokens: list[int]) -> None:
        """Score the latest guesses against the tokens that followed, whether or not they were in the draft."""
        if not self._guesses:
            self._overall.update(_IDLE_MEMORY)
        for guess, token in zip(self._guesses, tokens, strict=False):
            for acceptance in (self._kinds[guess.kind], self._overall):
                acceptance.update(_MEMORY, made=1, right=guess.token == token)
            if guess.token != token:
                break

    def _may_beat(self, speed: float, written: list[float], all_right: float, costs: list[float], price: float) -> bool:
        """Whether some number of further guesses, of the usual quality, would be faster than `speed`."""
        tokens = written[-1]
        for length in range(len(written), len(costs)):
            all_right *= self._overall.chance
            tokens += all_right
            if tokens > speed * (costs[length] + length * price):
                return True
        return False
