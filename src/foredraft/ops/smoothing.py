"""Before quantising, part of an RMSNorm's weights is moved into the matrix that it feeds, as in SmoothQuant."""

import numpy as np

from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import Norm


class SmoothedMatrix:
    """What the matrices of the back ends that quantise have in common."""

    input_scales: Floats | None = None
    """What each input's weights are multiplied by before they are quantised."""

    def fold_norm_scales(self, norm: Norm) -> None:
        """Take over the square root of the weights of the norm that feeds the matrix, before it is quantised.

        Inputs that the norm makes large then get finer weights, and crowd out their neighbours less when the inputs
        are quantised in turn. `linear` takes as much out of the norm, so the layer computes what it did.
        These scales are computed again for cached weights, so any change to them needs a new kPackingVersion.
        """
        sizes = np.abs(norm.weight)
        lower_median = np.sort(sizes)[(len(sizes) - 1) // 2]
        self.input_scales = np.sqrt(np.clip(sizes / max(lower_median, np.float32(1e-12)), 0.05, 20))

    def unfolded(self, norm: Norm) -> Norm:
        """The norm that feeds the matrix, without the part that the matrix has taken over."""
        return norm if self.input_scales is None else Norm(norm.weight / self.input_scales, norm.eps)
