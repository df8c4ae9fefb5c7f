"""Several small kernels as one dispatch. While decoding, a dispatch takes longer to start than they take to run."""

from dataclasses import dataclass

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.indexing import Take, TopK
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.kernels.rows import Rows
from ovenbird.backends.gpu.wgsl.control import return_if, storage_barrier, workgroup
from ovenbird.backends.shared.buffers import Extent

TokenWise = Rows | Take | TopK  # what they compute for a token depends on no other token


@dataclass(frozen=True)
class Merged(Kernel):
    """A workgroup takes one token through each of the `kernels` in turn, so it need wait for no other workgroup."""

    kernels: tuple[TokenWise, ...]

    @property
    def threads(self) -> int:
        return 256

    @property
    def tokens(self) -> Extent:
        return Extent(self.kernels[0].extent.axis)

    def workgroups(self, sizes: Sizes) -> int:
        return sizes.length(self.tokens)

    def run(self, batch: BatchWords) -> None:
        return_if(workgroup() >= batch.length(self.tokens))
        for number, kernel in enumerate(self.kernels):
            if number:
                storage_barrier()
            kernel.run_token(batch, workgroup())
