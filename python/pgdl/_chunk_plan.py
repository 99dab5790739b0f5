"""The parameters and the lock that the tasks of a Dask array share."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from . import _native
from ._denoising import DenoiseSettings
from ._images import ArrayInfo, FloatArray, PackedArray, pack_array, unpack_array

# The network's default memory budget is this fraction of the worker's limit, up to the maximum.
NETWORK_MEMORY_FRACTION = 0.25
MAX_NETWORK_MEMORY_MIB = 1024
# One job already uses every core or the GPU, so concurrent jobs would only use more memory.
JOB_LOCK = threading.Lock()

Block: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class ChunkPlan:
    """The parameters that all tasks share. `halo` and `excerpt` have one entry per axis."""

    full_info: ArrayInfo
    settings: DenoiseSettings
    # The per-voxel maps that accompany the image: "mask", "noise_map", both or neither.
    map_names: list[str]
    # The halo width in voxels. It is 0 for a non-spatial axis.
    halo: list[int]
    # A chunk with its halo must start and end on multiples of this, except at the array's edges.
    alignment: int
    # The indices that the excerpt samples, or None for a non-spatial axis.
    excerpt: list[list[int] | None]

    @property
    def overlap_depth(self) -> list[int]:
        """The overlap per axis that covers the aligned halo, wherever a chunk starts."""
        return [
            min(halo and halo + self.alignment - 1, length)
            for halo, length in zip(self.halo, self.full_info.shape, strict=True)
        ]

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis, halo in enumerate(self.halo) if halo]

    def pack_blocks(
        self, image: Block, maps: Sequence[Block]
    ) -> tuple[PackedArray, PackedArray | None, PackedArray | None]:
        """Return the packed image, mask and noise map. `maps` is in the order of `map_names`."""
        packed_maps = {
            name: pack_array(name, block, self.full_info)
            for name, block in zip(self.map_names, maps, strict=True)
        }
        packed_image = pack_array("image", image, self.full_info)
        return packed_image, packed_maps.get("mask"), packed_maps.get("noise_map")

    def get_worker_settings(self) -> DenoiseSettings:
        """Return `settings`, with `memory` defaulting to a fraction of this worker's limit."""
        if self.settings.memory is not None:
            return self.settings
        try:
            from distributed import get_worker

            limit_bytes = get_worker().memory_manager.memory_limit
        except (ImportError, ValueError):
            limit_bytes = None
        if not limit_bytes:
            return self.settings
        budget_mib = int(NETWORK_MEMORY_FRACTION * limit_bytes) >> 20
        return self.settings._replace(memory=min(budget_mib, MAX_NETWORK_MEMORY_MIB))


def denoise_frames(image: Block, *maps: Block, plan: ChunkPlan) -> FloatArray:
    """Denoise a block that consists of whole frames."""
    with JOB_LOCK:
        arrays, settings = plan.pack_blocks(image, maps), plan.get_worker_settings()
        result = _native.denoise(
            *arrays, settings, adapt=False, save_noise_map=None, complex_part=None
        )
    return unpack_array(result)
