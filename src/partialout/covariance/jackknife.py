"""CR3: the cluster jackknife, computed without refitting."""

from partialout.covariance.bell_mccaffrey import CR2
from partialout.covariance.cluster_blocks import ClusterHatData
from partialout.execution.blocks import FloatArray


class CR3(CR2):
    """The leave-one-cluster-out jackknife estimator, computed without refitting.

    Multiplying by (I − H_gg)⁻¹, where H_gg is a cluster's block of the hat matrix, turns the
    cluster's score into the change in the estimate when that cluster is omitted.
    """

    name = "CR3"
    cluster_dimensions = (1,)
    uses_hotelling_test = False
    adjustment_power = 1.0

    def compute_correction(self, rank: int) -> float:
        return 1 - 1 / self.independent_unit_count

    def compute_adjusted_df(self, blocks: ClusterHatData, adjusted_direction: FloatArray) -> float:
        return self.compute_df(blocks.estimates.rank)
