"""Inpainting, deblurring, and MRI and CT reconstruction."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._images import (
    ArrayInfo,
    FilePath,
    Image,
    Spacing,
    pack_complex_image,
    pack_image,
    pack_optional_image,
    unpack_array,
    wrap_result,
)

OBJECTIVE_KEYWORDS = {"na", "wavelength", "immersion_index"}
BEAM_KEYWORDS = {"beam", "source_distance", "detector_distance", "pitch"}
TASK_KEYWORDS = {
    "inpaint": {"missing"},
    "deblur": {"psf", "fwhm", "confocal", "voxel_size", *OBJECTIVE_KEYWORDS},
    "mri": {"maps", "trajectory", "shape"},
    "ct": {"angles", "shape", "layout", "flats", "darks", "center", *BEAM_KEYWORDS},
}


class ObjectiveSettings(NamedTuple):
    """The keywords of `reconstruct` that describe a microscope, with sizes in x, y, z order."""

    na: float
    wavelength: float
    immersion_index: float
    confocal: bool
    voxel_size: list[float]


class ScanSettings(NamedTuple):
    """The keywords of `reconstruct` that describe the geometry of a CT scan."""

    angles: list[float] | None
    size: Sequence[int] | None
    layout: str | None
    center: float | None
    beam: tuple[str, float, float, float] | None


class SolverSettings(NamedTuple):
    """The keywords of `reconstruct` that all tasks share."""

    method: str
    sigma: float | None
    strength: float
    model: FilePath
    device: str


def reconstruct(
    task: Literal["inpaint", "deblur", "mri", "ct"],
    measured: Image,
    *,
    missing: Image | None = None,
    psf: Image | None = None,
    fwhm: float | Sequence[float] | None = None,
    na: float | None = None,
    wavelength: float | None = None,
    immersion_index: float | None = None,
    confocal: bool | None = None,
    voxel_size: float | Sequence[float] | None = None,
    maps: Image | None = None,
    trajectory: Image | None = None,
    angles: ArrayLike | None = None,
    shape: Sequence[int] | None = None,
    layout: str | None = None,
    flats: Image | None = None,
    darks: Image | None = None,
    center: float | None = None,
    beam: Literal["fan", "cone"] | None = None,
    source_distance: float | None = None,
    detector_distance: float | None = None,
    pitch: float | None = None,
    method: Literal["network", "direct"] = "network",
    sigma: float | None = None,
    strength: float = 1.0,
    model: FilePath = "general",
    axes: str | None = None,
    spacing: Spacing = None,
    device: str = "auto",
) -> Any:  # noqa: ANN401
    """Reconstruct an image from incomplete or indirect measurements.

    Logs the RMS of the data residual, with a warning if it is far above the noise level.

    Args:
        task: "inpaint" estimates the voxels that are NaN. "deblur" deconvolves, and needs `psf`,
            `fwhm` or `na`. "mri" takes complex, orthonormal k-space that is zero where unsampled,
            and returns the magnitude. "ct" takes a sinogram as from scikit-image's `radon`.
        measured: The measurements. See `help(pgdl)`, also for `axes`, `spacing` and `device`.
        missing: For "inpaint": nonzero at further voxels that were not measured.
        psf: For "deblur": the centered point-spread function, or an image of beads.
        fwhm: For "deblur": the full width at half maximum of a Gaussian PSF, in the unit of the
            voxel size. One value, or one per spatial axis in the array's order.
        na: For "deblur": the numerical aperture of a microscope's objective.
        wavelength: With `na`: the emission wavelength in nanometers.
        immersion_index: With `na`: the refractive index of the immersion medium.
        confocal: With `na`: whether the microscope is confocal, with a small pinhole.
        voxel_size: With `na`: the voxel size in micrometers, in the order of `fwhm`.
        maps: For "mri": the complex coil sensitivity maps. By default they are estimated, if
            `axes` names a coil axis C or the k-space of a `trajectory` has one.
        trajectory: For "mri": the position of each non-Cartesian sample in cycles per field of
            view, with (y, x) or (z, y, x) along the last axis.
        angles: For "ct": the projection angles in degrees. By default, evenly spaced in [0, 180),
            or in [0, 360) if the beam diverges or opposite views match.
        shape: For "ct": the (rows, columns) of a slice, for a sinogram from `radon(circle=False)`.
            With `trajectory`: the shape of the image.
        layout: For "ct": the sinogram's axis order, such as "sda" (slices, detectors, angles).
            Counts and cone beams default to "asd".
        flats: For "ct": exposures without the object. `measured` then holds counts.
        darks: For "ct": exposures without the beam.
        center: For "ct": the detector index of the rotation axis. By default it is estimated.
        beam: For "ct": "fan" or "cone", onto a flat detector. By default the beam is parallel.
        source_distance: With `beam`: the distance from the source to the rotation axis.
        detector_distance: With `beam`: the distance from the rotation axis to the detector.
        pitch: With `beam`: the spacing of the detector's pixels, in the unit of the distances.
        method: "network" is plug-and-play ADMM with the denoiser as the prior. "direct" is the
            classical baseline, such as filtered back-projection.
        sigma: The standard deviation of the measurement noise. By default it is estimated.
        strength: Above 1, the result is sharper and noisier; below 1, smoother.
        model: The denoiser: "general", "paper", or a file from `train`.

    Returns:
        A float32 array, or a nibabel image if `measured` is one.

    Raises:
        TypeError: A keyword belongs to another task or lacks one that it requires, or "deblur"
            does not have exactly one of `psf`, `fwhm` and `na`.
    """
    arguments = dict(locals())
    validate_keywords(task, {name for name, value in arguments.items() if value is not None})
    settings = SolverSettings(method, sigma, strength, model, device)
    if task == "mri":
        packed_maps = None if maps is None else pack_complex_image("maps", maps)
        kspace = pack_complex_image("k-space", measured, axes, spacing)
        if shape is not None and (trajectory is None or np.shape(shape) not in {(2,), (3,)}):
            raise ValueError(f"shape requires a trajectory, and 2 or 3 lengths, got {shape}")
        size = None if shape is None else [*reversed(shape), 1][:3]
        coordinates = pack_optional_image("trajectory", trajectory)
        result = _native.reconstruct_mri(kspace, packed_maps, coordinates, size, settings)
        return wrap_result(measured, unpack_array(result))
    packed = pack_image("measured", measured, axes, spacing)
    if task == "inpaint":
        result = _native.inpaint(packed, pack_optional_image("missing", missing), settings)
        return wrap_result(measured, unpack_array(result))
    if task == "deblur":
        objective = None
        if na is not None and wavelength is not None and immersion_index is not None:
            sizes = reorder_to_xyz("voxel_size", voxel_size, packed.info)
            objective = ObjectiveSettings(na, wavelength, immersion_index, bool(confocal), sizes)
        widths = reorder_to_xyz("fwhm", fwhm, packed.info)
        packed_psf = pack_optional_image("psf", psf)
        result = _native.deblur(packed, packed_psf, objective, widths, settings)
        return wrap_result(measured, unpack_array(result))
    if shape is not None and np.shape(shape) != (2,):
        raise ValueError(f"shape must be the (rows, columns) of a slice, got {shape}")
    scan = ScanSettings(
        None if angles is None else np.ravel(angles).tolist(),
        None if shape is None else (shape[1], shape[0]),
        layout,
        center,
        beam and (beam, source_distance or 0, detector_distance or 0, pitch or 0),
    )
    fields = pack_optional_image("flats", flats), pack_optional_image("darks", darks)
    result = _native.reconstruct_ct(packed, *fields, scan, settings)
    *_, affine = result
    return wrap_result(measured, unpack_array(result), affine)


def validate_keywords(task: str, passed_keywords: set[str]) -> None:
    """Check that `task` accepts those of `passed_keywords` that are specific to a task."""
    if not isinstance(task, str) or task not in TASK_KEYWORDS:
        raise ValueError(f"task must be one of {', '.join(TASK_KEYWORDS)}")
    keywords = passed_keywords & set().union(*TASK_KEYWORDS.values())
    if unexpected_keywords := keywords - TASK_KEYWORDS[task]:
        raise TypeError(f"{task} does not accept {', '.join(sorted(unexpected_keywords))}")
    if task == "deblur" and len(keywords & {"psf", "fwhm", "na"}) != 1:
        raise TypeError("deblur requires exactly one of psf, fwhm and na")
    for required, optional in (OBJECTIVE_KEYWORDS, {"confocal", "voxel_size"}), (BEAM_KEYWORDS, ()):
        if (passed := keywords & required.union(optional)) and required - keywords:
            raise TypeError(f"{min(passed)} requires {', '.join(sorted(required - keywords))}")


def reorder_to_xyz(name: str, sizes: ArrayLike | None, info: ArrayInfo) -> list[float]:
    """Reorder `sizes` from the array's axis order to x, y, z. It may omit axes of length 1."""
    values: list[float] = np.ravel([] if sizes is None else sizes).tolist()
    if len(values) < 2:
        return values
    lengths = dict(zip(_native.infer_axes(info), info.shape, strict=True))
    spatial_axes = [axis for axis in lengths if axis in "XYZ"]
    output_axes = "XYZ" if lengths.get("Z", 1) > 1 else "XY"
    for input_axes in spatial_axes, [axis for axis in spatial_axes if lengths[axis] > 1]:
        if len(input_axes) == len(values):
            value_by_axis = dict(zip(input_axes, values, strict=True))
            return [value_by_axis.get(axis, 0) for axis in output_axes]
    axis_names = "".join(spatial_axes)
    raise ValueError(
        f"{name} must have one value, or one per axis of {axis_names}, got {len(values)}"
    )
