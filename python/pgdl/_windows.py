"""Joint denoising of the series in a Dask array, with one task per window of each series.

A series of several windows takes two passes, because its first window determines its noise model.
"""

from collections.abc import Sequence

import dask.array as da
import numpy as np
from dask.array.core import Array
from numpy.typing import NDArray

from . import _native
from ._chunk_plan import JOB_LOCK, Block, ChunkPlan, denoise_frames
from ._images import FloatArray, unpack_array


def denoise_windows(
    arrays: Sequence[Array], plan: ChunkPlan, axis: int, lengths: Sequence[int]
) -> Array:
    """Denoise `arrays[0]`, which its maps follow, in windows of `lengths` along `axis`."""
    chunks = {index: -1 if index in plan.spatial_axes else 1 for index in range(arrays[0].ndim)}
    windows = [array.rechunk({**chunks, axis: tuple(lengths)}) for array in arrays]
    meta = np.empty((0,) * arrays[0].ndim, np.float32)
    result: Array
    if len(lengths) == 1:
        result = da.map_blocks(denoise_frames, *windows, plan=plan, meta=meta)
        return result
    first_windows = [array[(slice(None),) * axis + (slice(lengths[0]),)] for array in windows]
    model_chunks = tuple((1,) * len(sizes) for sizes in first_windows[0].chunks)
    models = da.map_blocks(
        estimate_model, *first_windows, plan=plan, chunks=model_chunks, meta=meta.astype(object)
    )
    result = da.map_blocks(
        denoise_window,
        models,
        *windows,
        plan=plan,
        series_axis=axis,
        chunks=windows[0].chunks,
        meta=meta,
    )
    return result


def estimate_model(image: Block, *maps: Block, plan: ChunkPlan) -> NDArray[np.object_]:
    """Return the encoded noise model of a series, as a block with a single element."""
    model = np.empty((1,) * image.ndim, object)
    with JOB_LOCK:
        arrays, settings = plan.pack_blocks(image, maps), plan.get_worker_settings()
        model.flat[0] = _native.estimate_series_model(*arrays, settings)
    return model


def denoise_window(
    model: NDArray[np.object_],
    image: Block,
    *maps: Block,
    plan: ChunkPlan,
    series_axis: int,
    block_id: Sequence[int] = (),
) -> FloatArray:
    """Denoise one window with the `model` of its series. Dask supplies `block_id`."""
    if block_id[series_axis] == 0:
        return denoise_frames(image, *maps, plan=plan)
    with JOB_LOCK:
        arrays, settings = plan.pack_blocks(image, maps), plan.get_worker_settings()
        return unpack_array(_native.denoise_later_window(*arrays, settings, model.item()))
