"""Stand-ins for a model under a constraint: one that insists on a text, and one that writes at random."""

import numpy as np

from ovenbird.chat.constraints import ConstraintCompiler
from ovenbird.chat.formats.reply_format import PLAIN
from tests.vocabulary.toys import TOY

SIZE = len(TOY)
COMPILER = ConstraintCompiler(TOY, SIZE)
PIECES = {token: TOY.token_bytes(token) for token in range(SIZE) if token not in TOY.end_ids}


def allowed(constraint):
    logits = np.zeros(SIZE, np.float32)
    constraint.mask(logits)
    return np.flatnonzero(logits == 0).tolist()


def accepts(text, **settings):
    """Whether a model may write this text, in the longest tokens that are allowed, and then stop."""
    constraint = COMPILER.compile(PLAIN, **settings)
    rest = text.encode()
    while rest:
        fitting = [token for token in allowed(constraint) if token in PIECES and rest.startswith(PIECES[token])]
        if not fitting:
            return False
        token = max(fitting, key=lambda token: len(PIECES[token]))
        constraint.accept(token)
        rest = rest[len(PIECES[token]) :]
    return TOY.eos in allowed(constraint)


def babble(seed, **settings):
    """The reply of a model that writes at random, and likes to close what is open. None if it goes on too long."""
    constraint = COMPILER.compile(PLAIN, **settings)
    draw = np.random.default_rng(seed)
    weights = np.ones(SIZE)
    weights[[*b'"]}', TOY.eos]] = 12
    weights[list(b" \n\t")] = 0.1
    text = b""
    for _ in range(1500):
        tokens = allowed(constraint)
        token = int(draw.choice(tokens, p=weights[tokens] / weights[tokens].sum()))
        if token in TOY.end_ids:
            return text.decode()
        constraint.accept(token)
        text += PIECES[token]
    return None
