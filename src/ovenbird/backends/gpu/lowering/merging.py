"""Finds the steps that can be one `Merged` dispatch."""

from collections.abc import Sequence

from ovenbird.backends.gpu.adapters import MAX_BINDINGS
from ovenbird.backends.gpu.kernels.kernel import storages_of
from ovenbird.backends.gpu.kernels.merged import Merged, TokenWise
from ovenbird.backends.gpu.lowering.context import Step

_MAX_TOKEN_VALUES = 16384  # for one workgroup


def merge_steps(steps: Sequence[Step]) -> list[Step]:
    """Token-wise steps are held back until some other step needs one of their results, and then go together.

    Other steps may overtake them, as no step changes what an earlier one has read: memory is shared out only later.
    """
    merged: list[Step] = []
    held: list[tuple[str, TokenWise]] = []

    def release() -> None:
        if held:
            labels, kernels = zip(*held, strict=True)
            merged.append(Step(", ".join(dict.fromkeys(labels)), Merged(kernels) if len(held) > 1 else kernels[0]))
            held.clear()

    for label, action in steps:
        kernels = [kernel for _, kernel in held]
        if isinstance(action, TokenWise) and action.extent.axis and action.extent.rows <= _MAX_TOKEN_VALUES:
            if not _fit_together([*kernels, action]):
                release()
            held.append((label, action))
        else:
            if not {kernel.out.storage for kernel in kernels}.isdisjoint(storages_of(action)):
                release()
            merged.append(Step(label, action))
    release()
    return merged


def _fit_together(kernels: list[TokenWise]) -> bool:
    """One binding is the batch's."""
    return kernels[0].extent.axis is kernels[-1].extent.axis and len(storages_of(tuple(kernels))) < MAX_BINDINGS
