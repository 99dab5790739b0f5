from collections.abc import Mapping, Sequence
from typing import Any

from ._chunks import PackedChunk
from ._denoising import ComplexPart, DenoiseSettings
from ._images import ArrayInfo, FilePath, NativeImage, PackedArray, PackedComplexArray, Record
from ._reconstruction import ObjectiveSettings, ScanSettings, SolverSettings
from ._simulation import SceneSettings
from ._training import TrainingInputs

VERSION: str

def run_command(arguments: Sequence[str]) -> int: ...
def install_logger() -> None: ...
def infer_axes(info: ArrayInfo) -> str: ...
def denoise(
    image: PackedArray,
    mask: PackedArray | None,
    noise_map: PackedArray | None,
    settings: DenoiseSettings,
    adapt: bool,
    save_noise_map: FilePath | None,
    complex_part: ComplexPart | None,
) -> NativeImage: ...
def compute_chunk_layout(
    full_info: ArrayInfo, settings: DenoiseSettings
) -> tuple[dict[str, Any], dict[str, Any] | None]: ...
def estimate_series_model(
    first_window: PackedArray,
    mask: PackedArray | None,
    noise_map: PackedArray | None,
    settings: DenoiseSettings,
) -> bytes: ...
def denoise_later_window(
    window: PackedArray,
    mask: PackedArray | None,
    noise_map: PackedArray | None,
    settings: DenoiseSettings,
    series_model: bytes,
) -> NativeImage: ...
def compute_excerpt_statistics(
    full_info: ArrayInfo,
    excerpt: PackedArray,
    mask: PackedArray | None,
    noise_map: PackedArray | None,
    settings: DenoiseSettings,
) -> bytes: ...
def denoise_chunk(
    full_info: ArrayInfo, statistics: bytes, chunk: PackedChunk, settings: DenoiseSettings
) -> NativeImage: ...
def inpaint(
    image: PackedArray, missing: PackedArray | None, settings: SolverSettings
) -> NativeImage: ...
def deblur(
    image: PackedArray,
    psf: PackedArray | None,
    objective: ObjectiveSettings | None,
    fwhm: Sequence[float],
    settings: SolverSettings,
) -> NativeImage: ...
def reconstruct_mri(
    kspace: PackedComplexArray,
    maps: PackedComplexArray | None,
    trajectory: PackedArray | None,
    size: Sequence[int] | None,
    settings: SolverSettings,
) -> NativeImage: ...
def reconstruct_ct(
    sinogram: PackedArray,
    flats: PackedArray | None,
    darks: PackedArray | None,
    scan: ScanSettings,
    settings: SolverSettings,
) -> NativeImage: ...
def segment(
    image: PackedArray,
    mask: PackedArray | None,
    model: FilePath | None,
    diameter: float | None,
    shrink: int | None,
    min_size: int,
    channel: int | None,
    device: str,
) -> tuple[NativeImage, NativeImage, list[Record]]: ...
def locate(
    image: PackedArray, mask: PackedArray | None, keywords: Mapping[str, object], device: str
) -> list[Record]: ...
def compute_metrics(
    reference: PackedArray,
    test: PackedArray,
    data_range: float | None,
    mask: PackedArray | None,
    device: str,
) -> Record: ...
def simulate(
    scene_settings: SceneSettings,
    sigma: float,
    seed: int,
    degradation: Mapping[str, object],
    measurement_options: Mapping[str, object],
    device: str,
) -> tuple[list[tuple[str, list[NativeImage]]], list[Record], str]: ...
def train(
    inputs: TrainingInputs,
    output: FilePath,
    resume: bool,
    overwrite: bool,
    precision: str | None,
    device: str,
) -> Record: ...
