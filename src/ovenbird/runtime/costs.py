"""How much longer a step takes for each further token, as measured on this machine with this model."""

from itertools import accumulate

MAX_TOKENS = 64

# The first few tokens ride on the reading of the weights, and the rest are bound by arithmetic.
_FIRST_GUESS = [1.0, *[0.05] * 3, *[0.15] * (MAX_TOKENS - 4)]
_FIRST_RATE = 0.3  # of learning, which slows as a size is compared more often
_LEAST_RATE = 0.04
_SLOWING = 0.97
_MAX_SURPRISE = 0.6  # one step that the system interrupted must not count for much
_USES_OF_A_REFERENCE = 3
_PLAIN_EVERY = 64  # steps, and more often at first. With no step of another size, there is nothing to compare
_DOUBT_EVERY = 256


class StepCosts:
    """A running estimate of a decoding step's time, by the number of its tokens.

    The machine's speed drifts and the context grows, so only steps that are close in time are compared.
    """

    def __init__(self) -> None:
        self._extra = _FIRST_GUESS.copy()  # what each token adds, as a share of a step with one
        self._relative = [0.0, *accumulate(self._extra)]
        self._rates = [_FIRST_RATE] * MAX_TOKENS
        self._unit = 0.0  # the seconds of a step with one token
        self._latest: tuple[int, float] | None = None
        self._references: list[tuple[int, float]] = []
        self._steps = 0
        self._largest = 0  # since the last doubt

    def shares(self, jobs: int, most: int) -> list[float]:
        """The seconds for each of so many jobs, in a step where all have a draft of 0, 1, ... `most` tokens.

        It is empty when the next step should have no draft, so that one such is measured.
        """
        if self._steps % _PLAIN_EVERY == 0 or self._steps in (4, 8, 16, 32):
            return []
        scale = self._unit / jobs
        return [scale * relative for relative in self._relative[jobs : jobs * (most + 1) + 1 : jobs]]

    def observe(self, tokens: int, seconds: float, *, decoding: bool) -> None:
        if not decoding or tokens > MAX_TOKENS or seconds <= 0:
            self._latest = None
            self._references = []
            return
        if self._latest and self._latest[0] != tokens:
            self._references = [self._latest] * _USES_OF_A_REFERENCE
        self._latest = (tokens, seconds)
        if self._references:
            self._compare(*sorted([self._references.pop(), self._latest]))
        unit = seconds / self._relative[tokens]
        self._unit = min(unit, (1 + _MAX_SURPRISE) * self._unit or unit)
        self._steps += 1
        self._largest = max(self._largest, tokens)
        if self._steps % _DOUBT_EVERY == 0:
            self._doubt()

    def _compare(self, smaller: tuple[int, float], larger: tuple[int, float]) -> None:
        """Spread the error in the ratio of two steps' times over the tokens that only the larger had."""
        few, shorter = smaller
        many, longer = larger
        expected = self._relative[many]
        error = self._relative[few] * longer / shorter - expected
        error = min(max(error, -_MAX_SURPRISE * expected), _MAX_SURPRISE * expected)
        rate = self._rates[few]
        self._rates[few] = max(_LEAST_RATE, rate * _SLOWING)
        for index in range(few, many):
            self._extra[index] = max(0.0, self._extra[index] + rate * error / (many - few))
        self._relative = [0.0, *accumulate(self._extra)]

    def _doubt(self) -> None:
        """A size that seems slow is not tried, so a mistake about it would last for ever."""
        for index in range(self._largest, MAX_TOKENS):
            self._extra[index] -= 0.2 * max(0.0, self._extra[index] - _FIRST_GUESS[index])
        self._largest = 0
        self._relative = [0.0, *accumulate(self._extra)]
