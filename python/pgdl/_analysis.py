"""Segmentation, activation detection and image quality metrics."""

import re
from typing import Any, Literal, NamedTuple

import numpy as np

from . import _native
from ._images import (
    FilePath,
    Image,
    Record,
    Spacing,
    is_nibabel_image,
    pack_image,
    pack_optional_image,
    unpack_array,
    wrap_derived_map,
)


class Segmentation(NamedTuple):
    """The result of `segment`. Its images are arrays, or nibabel images if the input was one."""

    labels: Any
    """int32: each voxel's object label, or 0 for the background. It has no channel axis."""
    boundaries: Any
    """float32: the probability that each voxel lies on a boundary."""
    objects: list[Record]
    """One dict per object, with the keys label, frame, centre, voxels, size, radius, mean,
    contrast, shape, field, confidence and is_cut. If the image has several channels, "channels"
    lists the mean and the contrast in each."""


def segment(
    image: Image,
    *,
    mask: Image | None = None,
    model: FilePath | None = None,
    diameter: float | None = None,
    shrink: int | None = None,
    min_size: int = 5,
    channel: int | None = None,
    axes: str | None = None,
    spacing: Spacing = None,
    device: str = "auto",
) -> Segmentation:
    """Segment the objects in an image and measure them.

    Args:
        image: The image. See `help(pgdl)`, also for `axes`, `spacing` and `device`.
        mask: Voxels where the mask is zero are ignored.
        model: A segmenter file from `train`. By default, the built-in segmenter.
        diameter: The typical object diameter, in the unit of `spacing`. By default the built-in
            segmenter finds the scale of each object.
        shrink: The downsampling factor of the network's input, from 1 to 256, as an alternative to
            `diameter`. It defaults to 1 with a custom `model`.
        min_size: Objects with fewer voxels are dropped.
        channel: The index of the channel to segment. By default, the mean of all channels.

    Returns:
        The labels, boundaries and objects. Positions are x, y and z in world coordinates.
    """
    packed_image = pack_image("image", image, axes, spacing)
    packed_mask = pack_optional_image("mask", mask)
    labels, boundaries, objects = _native.segment(
        packed_image, packed_mask, model, diameter, shrink, min_size, channel, device
    )
    return Segmentation(
        wrap_derived_map(image, unpack_array(labels).astype(np.int32)),
        wrap_derived_map(image, unpack_array(boundaries)),
        objects,
    )


def read_test_statistic(image: Image) -> tuple[bool, float | None]:
    """Return whether a NIfTI header declares `image` a z or t map, and its degrees of freedom."""
    if not (is_nibabel_image(image) and hasattr(image.header, "get_intent")):
        return False, None
    intent, parameters, _ = image.header.get_intent()
    if intent == "z score":
        return True, None
    if intent == "t test":
        dof = float(parameters[0])
    elif match := re.match(rb"SPM\{T_\[(\d+(\.\d*)?)]", image.header["descrip"].item()):
        dof = float(match[1])
    else:
        return False, None
    return True, dof if 1 <= dof < np.inf else None


def locate(
    image: Image,
    *,
    mask: Image | None = None,
    rate: float = 0.05,
    sigma: float | None = None,
    kind: Literal["auto", "image", "map"] = "auto",
    threshold: float | None = None,
    min_size: int | None = None,
    dof: float | None = None,
    axes: str | None = None,
    spacing: Spacing = None,
    device: str = "auto",
) -> list[Record]:
    """Detect activations and fit Gaussians to them, or list the clusters of a statistical map.

    Args:
        image: The image. See `help(pgdl)`, also for `axes`, `spacing` and `device`.
        mask: Voxels where the mask is zero are ignored.
        rate: The family-wise error rate, in (0, 0.5]: an upper bound on the probability of any
            detection in a frame of pure noise.
        sigma: The standard deviation of the noise. By default it is estimated, or 1 in a map.
        kind: Whether the input is an image, or a map of z or t statistics. "auto" decides from the
            NIfTI intent and the values.
        threshold: In a map, list every cluster beyond this magnitude. By default the clusters
            beyond z = 3.1 that are significant at `rate` are listed.
        min_size: In a map, omit the clusters with fewer voxels.
        dof: The degrees of freedom of a t map. By default they are read from the NIfTI header.

    Returns:
        One dict per activation, with the keys frame, position, voxel, amplitude, score,
        centre_of_mass, volume and fit. Positions are x, y and z in world coordinates. "fit" has the
        width and the standard errors, or is None if the activation is not Gaussian. In a map each
        dict is a peak, and also has "cluster", with the cluster's size and the corrected p-values.
    """
    packed_image = pack_image("image", image, axes, spacing)
    is_declared_map, header_dof = read_test_statistic(image)
    if is_declared_map and kind in ("auto", "map"):
        kind, dof = "map", header_dof if dof is None else dof
    keywords = {
        "rate": rate,
        "sigma": sigma,
        "kind": kind,
        "threshold": threshold,
        "min_size": min_size,
        "dof": dof,
    }
    frames = _native.locate(packed_image, pack_optional_image("mask", mask), keywords, device)
    return [
        {"frame": frame_index} | detection
        for frame_index, frame in enumerate(frames)
        for detection in frame["detections"]
    ]


def metrics(
    reference: Image,
    test: Image,
    *,
    data_range: float | None = None,
    mask: Image | None = None,
    axes: str | None = None,
    device: str = "auto",
) -> Record:
    """Compute the RMSE, PSNR and SSIM of `test` against `reference`.

    SSIM matches scikit-image's with `gaussian_weights=True, use_sample_covariance=False`.

    Args:
        reference: The ground truth. See `help(pgdl)`, also for `axes` and `device`.
        test: The image to score.
        data_range: The range for PSNR and SSIM. By default, the reference's maximum minus its
            minimum.
        mask: Voxels where the mask is zero are ignored.

    Returns:
        A dict with the keys rmse, psnr (in dB), ssim and range. "ssim" is None if no window fits.
    """
    # If an array is compared with a nibabel image, `axes` applies only to the array.
    has_array = not (is_nibabel_image(reference) and is_nibabel_image(test))
    reference_axes, test_axes = (
        None if has_array and is_nibabel_image(image) else axes for image in (reference, test)
    )
    return _native.compute_metrics(
        pack_image("reference", reference, reference_axes),
        pack_image("test", test, test_axes),
        data_range,
        pack_optional_image("mask", mask),
        device,
    )
