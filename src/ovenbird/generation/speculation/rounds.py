"""Draft, verify, accept."""

import logging
from collections.abc import Callable, Generator, Iterable

import numpy as np

from ovenbird.base.errors import ModelChangedError
from ovenbird.generation.speculation.drafter import Drafter
from ovenbird.generation.speculation.planner import Plan, Planner
from ovenbird.runtime.job import Job

log = logging.getLogger(__name__)

_MARGIN = 1.03  # estimates err, so a draft must promise a little more than a plain step

Choose = Callable[[np.ndarray], tuple[int, bool]]  # from logits to the reply's next token, and whether it is the last
Round = Generator[list[int], np.ndarray, None]


class Speculation:
    """One reply's speculative decoding: its drafters, cheapest first, and the count of their tokens."""

    def __init__(self, drafters: Iterable[Drafter]) -> None:
        self.drafted = 0
        self.accepted = 0
        self._planners = [Planner(drafter) for drafter in drafters]
        self.writes_cache = any(planner.drafter.writes_cache for planner in self._planners)

    def round(self, job: Job, costs: list[float], choose: Choose) -> Round:
        """Add one token or more to the job's sequence, in one step of the model. With k drafted it takes `costs[k]`.

        The step serves other replies too. So this yields its draft to the scheduler, and is sent the logits.
        """
        # Draft. Each drafter may improve on the best plan so far, and the first plan is to have no draft.
        best = Plan(_MARGIN / costs[0], [])
        for planner in self._planners.copy():
            try:
                plan = planner.plan(job, costs, best.speed)
            except ModelChangedError:  # of a draft model that the user named, who must open it again
                raise
            except Exception as error:
                log.warning("a drafter failed, and the reply goes on without it: %s", error)
                self._planners.remove(planner)
                planner.drafter.close()
            else:
                best = max(best, plan)
        draft = best.draft

        # Verify. The model runs the newest token and the draft together, and gives the logits after each.
        rows = yield draft

        # Accept. Every token is chosen as it would be with no draft, so a draft decides nothing. Where it was
        # right, the logits for the next token are already here. After a wrong token, they are of no use.
        chosen = []
        for logits, drafted in zip(rows, [*draft, None], strict=False):
            token, is_last = choose(logits)
            chosen.append(token)
            if is_last or token != drafted:
                break
        accepted = len(chosen) - 1
        job.sequence.keep_draft(accepted)
        job.sequence.append(chosen[-1])

        # Learn, for the length of the next draft.
        self.drafted += len(draft)
        self.accepted += accepted
        for planner in self._planners:
            planner.learn(chosen)

    def close(self) -> None:
        for planner in self._planners:
            planner.drafter.close()
