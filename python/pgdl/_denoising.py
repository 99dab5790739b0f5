"""Denoising of arrays, nibabel images and Dask arrays."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

from numpy.typing import ArrayLike

from . import _native
from ._images import (
    FilePath,
    FloatArray,
    Image,
    NibabelImageT,
    PackedArray,
    Spacing,
    build_array_info,
    get_array_and_affine,
    is_instance_by_name,
    pack_array,
    pack_image,
    pack_optional_image,
    unpack_array,
    wrap_result,
)

if TYPE_CHECKING:
    from dask.array.core import Array as DaskArray
    from typing_extensions import Unpack

NoiseKind = Literal["auto", "gaussian", "rician", "poisson", "correlated", "white"]
Precision = Literal["f32", "mixed"]


class DenoiseSettings(NamedTuple):
    """The keywords of `denoise` that apply to whole images and to chunks."""

    sigma: float | None
    noise: str
    independent_frames: bool
    model: FilePath
    precision: str | None
    memory: int | None
    device: str


class ComplexPart(NamedTuple):
    """The imaginary part of an image, or its phase."""

    values: PackedArray
    is_phase: bool


class DenoiseKeywords(TypedDict, total=False):
    sigma: float | None
    noise: NoiseKind
    mask: Image | None
    noise_map: Image | None
    save_noise_map: FilePath | None
    phase: Image | None
    independent_frames: bool
    model: FilePath
    adapt: bool
    axes: str | None
    spacing: Spacing
    precision: Precision | None
    memory: int | None
    device: str


@overload
def denoise(image: NibabelImageT, **options: "Unpack[DenoiseKeywords]") -> NibabelImageT: ...  # type: ignore[overload-overlap, unused-ignore]
@overload
def denoise(image: "DaskArray", **options: "Unpack[DenoiseKeywords]") -> "DaskArray": ...  # type: ignore[overload-overlap, unused-ignore]
@overload
def denoise(image: ArrayLike, **options: "Unpack[DenoiseKeywords]") -> FloatArray: ...
def denoise(
    image: Any,
    *,
    sigma: float | None = None,
    noise: NoiseKind = "auto",
    mask: Image | None = None,
    noise_map: Image | None = None,
    save_noise_map: FilePath | None = None,
    phase: Image | None = None,
    independent_frames: bool = False,
    model: FilePath = "general",
    adapt: bool = False,
    axes: str | None = None,
    spacing: Spacing = None,
    precision: Precision | None = None,
    memory: int | None = None,
    device: str = "auto",
) -> Any:
    """Denoise an image or a series. NaN, infinities and constant regions are unchanged.

    Args:
        image: The image, or a Dask array. See `help(pgdl)`, also for `axes`, `spacing` and
            `device`. A complex image gives its denoised magnitude.
        sigma: The standard deviation of white noise. By default the noise is estimated.
        noise: The noise model: "auto", "gaussian", "rician", "poisson", "correlated" or "white".
        mask: Voxels where the mask is zero are ignored and unchanged.
        noise_map: The standard deviation of the noise at each voxel, instead of the estimate.
        save_noise_map: A file for the estimated noise map. It must not exist. Not for Dask arrays.
        phase: The phase of the magnitude `image`, wrapped or in radians. Not for Dask arrays.
        independent_frames: Whether to denoise each time point or diffusion volume by itself.
        model: "general", "paper", or a file from `train`.
        adapt: Whether to fine-tune the model on the image first. The tuned model is used only if it
            validates better. Not for Dask arrays.
        precision: "f32" or "mixed". By default, mixed if it is faster and its rounding error is far
            below the noise.
        memory: The network's memory budget in MiB. Larger images are tiled.

    Returns:
        A float32 array in the units of `image`. A nibabel image gives a nibabel image with the same
        header, and a Dask array gives a lazy Dask array with the same chunks.

    Raises:
        FileExistsError: The file `save_noise_map` exists.
        ValueError: `adapt`, `phase` or `save_noise_map` was passed with a Dask array.
    """
    settings = DenoiseSettings(sigma, noise, independent_frames, model, precision, memory, device)
    if is_instance_by_name(image, "dask.array", "Array"):
        from ._chunks import denoise_dask_array

        if adapt:
            raise ValueError("adapt requires an in-memory image; fine-tune on a crop with `train`")
        if save_noise_map is not None:
            raise ValueError("save_noise_map requires an in-memory image")
        if phase is not None:
            raise ValueError("phase requires an in-memory image")
        full_info = build_array_info(image.shape, axes, None, spacing)
        return denoise_dask_array(image, mask, noise_map, full_info, settings)
    array, affine = get_array_and_affine("image", image)
    info, complex_part = build_array_info((), axes, affine, spacing), None
    if phase is not None:
        complex_part = ComplexPart(pack_image("phase", phase, axes), is_phase=True)
    elif array.dtype.kind == "c":
        complex_part = ComplexPart(pack_array("image", array.imag, info), is_phase=False)
        array = array.real
    packed_maps = pack_optional_image("mask", mask), pack_optional_image("noise_map", noise_map)
    result = _native.denoise(
        pack_array("image", array, info),
        *packed_maps,
        settings,
        adapt,
        save_noise_map,
        complex_part,
    )
    return wrap_result(image, unpack_array(result))
