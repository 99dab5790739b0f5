"""Denoising of Dask arrays in two passes.

The first pass computes the noise statistics of each frame from an excerpt, which is a subsample of
the frame's voxels. The second pass denoises each chunk with its halo, using those statistics.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.array.overlap import ensure_minimum_chunksize, overlap
from dask.graph_manipulation import bind
from numpy.typing import NDArray

from . import _native
from ._chunk_plan import JOB_LOCK, Block, ChunkPlan, denoise_frames
from ._denoising import DenoiseSettings
from ._images import (
    ArrayInfo,
    FloatArray,
    Image,
    PackedArray,
    get_array_and_affine,
    pack_array,
    unpack_array,
)
from ._windows import denoise_windows

# Chunks with more voxels, including the halo, are split, so that a worker needs a few hundred MB.
MAX_CHUNK_VOXELS = 1 << 24

ChunkSizes: TypeAlias = tuple[tuple[int, ...], ...]


class PackedChunk(NamedTuple):
    """A chunk with its halo, for `_native.denoise_chunk`. Each list has one entry per axis."""

    image: PackedArray
    mask: PackedArray | None
    noise_map: PackedArray | None
    origin: list[int]
    """The index of the first voxel in the full array."""
    output_region: list[tuple[int, int]]
    """The start and end of the region without the halo, relative to `origin`."""


def denoise_dask_array(
    image: Array,
    mask: Image | None,
    noise_map: Image | None,
    full_info: ArrayInfo,
    settings: DenoiseSettings,
) -> Array:
    """Validate the arguments, and build a lazy denoised array with the chunks of `image`."""
    if any(math.isnan(length) for length in image.shape):
        raise ValueError("the array's shape is unknown; call its compute_chunk_sizes() first")
    # Raises TypeError for an unsupported dtype now, instead of in a task.
    pack_array("image", np.empty(0, image.dtype), full_info)
    # Workers may have a different working directory.
    if Path(settings.model).is_file():
        settings = settings._replace(model=Path(settings.model).absolute())
    optional_maps = {"mask": mask, "noise_map": noise_map}
    maps = {name: values for name, values in optional_maps.items() if values is not None}
    layout, windows = _native.compute_chunk_layout(full_info, settings)
    # Without windows, the frames that happen to share a chunk must not be denoised jointly.
    settings = settings._replace(independent_frames=windows is None)
    plan = ChunkPlan(full_info, settings, list(maps), **layout)
    arrays = [image, *(broadcast_map(name, values, plan) for name, values in maps.items())]
    result = denoise_windows(arrays, plan, **windows) if windows else denoise_chunks(arrays, plan)
    denoised: Array = result.rechunk(image.chunks)
    return denoised


def denoise_chunks(arrays: Sequence[Array], plan: ChunkPlan) -> Array:
    """Denoise each frame of the image in `arrays`, which its maps follow, by itself."""
    chunks = choose_chunk_sizes(arrays[0].chunks, plan)
    arrays = [array.rechunk(chunks) for array in arrays]
    meta = np.empty((0,) * len(chunks), np.float32)
    result: Array

    if all(len(chunks[axis]) == 1 for axis in plan.spatial_axes):
        result = da.map_blocks(denoise_frames, *arrays, plan=plan, meta=meta)
    else:
        excerpts = [extract_excerpt(array, plan) for array in arrays]
        statistics_chunks = tuple(
            sizes if indices is None else (1,)
            for sizes, indices in zip(chunks, plan.excerpt, strict=True)
        )
        statistics = da.map_blocks(
            compute_statistics,
            *excerpts,
            plan=plan,
            chunks=statistics_chunks,
            meta=meta.astype(object),
        )
        depth = {
            axis: plan.overlap_depth[axis] * (len(sizes) > 1) for axis, sizes in enumerate(chunks)
        }
        # `bind` reads the chunks again after the first pass, instead of holding them in memory.
        overlapped_arrays = [
            overlap(array, depth, "none", allow_rechunk=False) for array in bind(arrays, statistics)
        ]
        result = da.map_blocks(
            denoise_chunk,
            statistics,
            *overlapped_arrays,
            plan=plan,
            boundaries=[[0, *accumulate(sizes)] for sizes in chunks],
            chunks=chunks,
            meta=meta,
        )
    return result


def broadcast_map(name: str, values: Image, plan: ChunkPlan) -> Array:
    """Broadcast a mask or noise map, with the shape of the image or of one frame, to the image."""
    array = (
        values
        if isinstance(values, Array)
        else da.from_array(get_array_and_affine(name, values)[0])
    )
    image_shape = plan.full_info.shape
    frame_shape = tuple(
        length if axis in plan.spatial_axes else 1 for axis, length in enumerate(image_shape)
    )
    squeezed_shape = [length for length in array.shape if length > 1]
    for shape in image_shape, frame_shape:
        if [length for length in shape if length > 1] == squeezed_shape:
            index = tuple(slice(None) if length > 1 else None for length in shape)
            broadcast: Array = da.broadcast_to(array.squeeze()[index], image_shape)
            return broadcast
    raise ValueError(
        f"the {name} does not match the image: their shapes are {array.shape} and {image_shape}"
    )


def choose_chunk_sizes(input_chunks: ChunkSizes, plan: ChunkPlan) -> ChunkSizes:
    """Merge chunks that are thinner than the overlap, and halve those that exceed the limit."""
    spatial_axes, depth = plan.spatial_axes, plan.overlap_depth
    chunks = [
        tuple(ensure_minimum_chunksize(max(axis_depth, 1), sizes))
        for axis_depth, sizes in zip(depth, input_chunks, strict=True)
    ]

    def get_max_overlapped_size(axis: int) -> int:
        return min(max(chunks[axis]) + 2 * depth[axis], plan.full_info.shape[axis])

    while math.prod(map(get_max_overlapped_size, spatial_axes)) > MAX_CHUNK_VOXELS:
        axis = max(spatial_axes, key=lambda axis: max(chunks[axis]) / depth[axis])
        max_size = max(chunks[axis])
        if max_size < 2 * depth[axis]:
            break
        halves = (max_size // 2, max_size - max_size // 2)
        chunks[axis] = tuple(
            part for size in chunks[axis] for part in (halves if size == max_size else [size])
        )
    # If frames are split, each chunk must belong to a single frame.
    if any(len(chunks[axis]) > 1 for axis in spatial_axes):
        chunks = [
            sizes if axis in spatial_axes else (1,) * sum(sizes)
            for axis, sizes in enumerate(chunks)
        ]
    return tuple(chunks)


def extract_excerpt(array: Array, plan: ChunkPlan) -> Array:
    """Select the voxels of `array` at the indices `plan.excerpt`, with one chunk per frame."""
    # For each axis and each block along it, the selected indices relative to the block.
    block_indices = []
    for sizes, excerpt_indices in zip(array.chunks, plan.excerpt, strict=True):
        indices = np.arange(sum(sizes)) if excerpt_indices is None else np.array(excerpt_indices)
        block_indices.append(
            [
                indices[(end - size <= indices) & (indices < end)] - (end - size)
                for size, end in zip(sizes, np.cumsum(sizes), strict=True)
            ]
        )
    chunks = tuple(tuple(map(len, axis_indices)) for axis_indices in block_indices)
    selected = da.map_blocks(
        select_voxels, array, block_indices=block_indices, chunks=chunks, dtype=array.dtype
    )
    excerpt: Array = selected.rechunk(dict.fromkeys(plan.spatial_axes, -1), method="tasks")
    return excerpt


def select_voxels(
    block: Block, block_indices: Sequence[Sequence[NDArray[np.intp]]], block_id: Sequence[int] = ()
) -> Block:
    """Index `block` with its entries of `block_indices`. Dask supplies `block_id`."""
    indices = (block_indices[axis][position] for axis, position in enumerate(block_id))
    return block[np.ix_(*indices)]


def compute_statistics(excerpt: Block, *maps: Block, plan: ChunkPlan) -> NDArray[np.object_]:
    """Return the encoded noise statistics of one frame, as a block with a single element."""
    statistics = np.empty((1,) * excerpt.ndim, object)
    with JOB_LOCK:
        statistics.flat[0] = _native.compute_excerpt_statistics(
            plan.full_info, *plan.pack_blocks(excerpt, maps), plan.get_worker_settings()
        )
    return statistics


def denoise_chunk(
    statistics: NDArray[np.object_],
    image: Block,
    *maps: Block,
    plan: ChunkPlan,
    boundaries: Sequence[Sequence[int]],
    block_id: Sequence[int] = (),
) -> FloatArray:
    """Denoise the overlapped block `image`, and return the result without the overlap.

    `boundaries` has, for each axis, the index at which each chunk starts and then the axis length.
    """
    input_slices, origin, output_region = [], [], []
    for axis, position in enumerate(block_id):
        (start, end), halo = boundaries[axis][position : position + 2], plan.halo[axis]
        alignment = plan.alignment if halo else 1
        block_start = max(start - plan.overlap_depth[axis], 0)
        input_start = max(start - halo, 0) // alignment * alignment
        input_end = math.ceil((end + halo) / alignment) * alignment
        input_slices.append(slice(input_start - block_start, input_end - block_start))
        origin.append(input_start)
        output_region.append((start - input_start, end - input_start))
    with JOB_LOCK:
        # Casting here skips the check that float32 resolves the values, which a nearly constant
        # chunk would fail. The first pass has already checked the whole frame.
        values = image[tuple(input_slices)].astype(np.float32)
        arrays = plan.pack_blocks(values, [block[tuple(input_slices)] for block in maps])
        chunk = PackedChunk(*arrays, origin, output_region)
        result = _native.denoise_chunk(
            plan.full_info, statistics.item(), chunk, plan.get_worker_settings()
        )
    return unpack_array(result)[tuple(slice(start, end) for start, end in output_region)].copy()
