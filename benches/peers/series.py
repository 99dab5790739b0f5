"""Compares joint denoising with MRtrix's `dwidenoise` and dipy's Patch2Self on simulated series.

Usage: series.py BINARY
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import nibabel
import numpy as np
from dipy.denoise.patch2self import patch2self
from numpy.typing import NDArray
from scipy import ndimage, stats

Array: TypeAlias = NDArray[np.float64]
Denoiser: TypeAlias = Callable[[Array], Array]

# The lower triangle of a symmetric 3x3 tensor.
ROWS, COLUMNS = np.tril_indices(3)


def run_on_series(series: Array, *command: str) -> Array:
    """Run `command`, whose IN and OUT are replaced by file paths, on an XYZT array."""
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: f"{directory}/{name}.nii" for name in ("IN", "OUT")}
        nibabel.save(nibabel.Nifti1Image(np.float32(series), np.eye(4)), paths["IN"])
        subprocess.run([paths.get(word, word) for word in command], check=True)
        return np.asarray(nibabel.load(paths["OUT"], mmap=False).dataobj, float)


def simulate_anatomy(binary: str) -> Array:
    """Return the brain phantom, scaled so that its brighter tissue is about 1."""
    with tempfile.TemporaryDirectory() as directory:
        options = ["--scenario", "brain", "--size", "40x48x40", "-o", directory, "-q"]
        subprocess.run([binary, "simulate", *options], check=True)
        anatomy = np.asarray(nibabel.load(Path(directory, "clean.nii.gz")).dataobj, float)
    anatomy /= np.percentile(anatomy[anatomy > 0.1], 90)
    return anatomy


def add_rician_noise(clean: Array, sigma: float, random: np.random.Generator) -> Array:
    noisy: Array = np.hypot(random.normal(clean, sigma), random.normal(0, sigma, clean.shape))
    return noisy


def sample_smooth_fields(shape: tuple[int, ...], width: float, seed: int) -> Array:
    """Sample fields of unit variance that are smooth along all axes but the last."""
    white = np.random.default_rng(seed).normal(size=shape)
    fields: Array = ndimage.gaussian_filter(white, (width, width, width, 0))
    return fields / float(fields.std())


def fit_tensors(signals: Array, design: Array) -> tuple[Array, Array]:
    """Fit each row of `signals` by weighted least squares. Return FA and mean diffusivity."""
    logs = np.log(signals.clip(0.01))
    weights = np.exp(2 * logs @ (design @ np.linalg.pinv(design)))
    normal = np.einsum("vt,ti,tj->vij", weights, design, design, optimize=True)
    tensors = np.zeros((len(logs), 3, 3))
    solution = np.linalg.solve(normal, ((weights * logs) @ design)[..., None])
    tensors[:, ROWS, COLUMNS] = solution[:, 1:, 0]
    eigenvalues = np.linalg.eigvalsh(tensors).clip(1e-4)
    anisotropy = np.sqrt(1.5 * eigenvalues.var(1) / np.square(eigenvalues).mean(1))
    return anisotropy, eigenvalues.mean(1)


def compare_on_diffusion(anatomy: Array, denoisers: dict[str, Denoiser], count: int) -> None:
    """Print the RMS errors of FA and mean diffusivity for `count` volumes, at each SNR."""
    random, inside = np.random.default_rng(count), anatomy > 0.5
    directions = random.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    b_values = 1.0 * (np.arange(count) % 12 > 0)  # In ms/um^2.
    products = directions[:, ROWS] * directions[:, COLUMNS] * np.where(ROWS == COLUMNS, 1, 2)
    design = np.column_stack([np.ones(count), -b_values[:, None] * products])
    fibers = sample_smooth_fields((*anatomy.shape, 3), 3, seed=1)
    fibers /= np.linalg.norm(fibers, axis=-1, keepdims=True)
    white_matter = np.clip((anatomy[..., None] - 0.8) / 0.15, 0, 1)
    diffusivity = 0.9 + white_matter * (1.4 * (fibers @ directions.T) ** 2 - 0.6)
    clean = anatomy[..., None] * np.exp(-b_values * diffusivity)
    expected = fit_tensors(clean[inside], design)
    for snr in 5, 10, 20:
        noisy = add_rician_noise(clean, 1 / snr, random)
        results = {name: denoise(noisy) for name, denoise in denoisers.items()}
        results["Patch2Self"] = patch2self(noisy, 1000 * b_values, model="ols")
        cells = []
        for name, result in results.items():
            errors = np.subtract(fit_tensors(result[inside], design), expected)
            cells.append("{} {:.3f} / {:.3f}".format(name, *np.sqrt(np.square(errors).mean(1))))
        print(f"{count} volumes, SNR {snr}:", ", ".join(cells), flush=True)


def measure_null_statistics(series: Array, inside: NDArray[np.bool_]) -> str:
    """Format the false-positive rates of block designs, and the FWHM of the residuals."""
    times = np.arange(series.shape[-1])
    drifts = np.linalg.qr(np.vander(np.linspace(-1, 1, len(times)), 3))[0]

    def normalize_residuals(values: Array) -> Array:
        residuals: Array = values - values @ drifts @ drifts.T
        residuals /= np.linalg.norm(residuals, axis=-1, keepdims=True).clip(1e-30)
        return residuals

    designs = [np.sign(np.sin((times + 0.5) * step)) for step in np.linspace(0.15, 1, 200)]
    residuals, dof = normalize_residuals(series), len(times) - 4
    correlations = residuals[inside] @ normalize_residuals(np.array(designs)).T
    t_values = np.abs(correlations) * np.sqrt(dof / (1 - correlations**2))
    rates = [np.mean(t_values > stats.t.isf(level / 2, dof)) / level for level in (0.05, 0.001)]
    variances = []
    for axis in range(3):
        is_pair = np.delete(inside, 0, axis) & np.delete(inside, -1, axis)
        variances.append(np.square(np.diff(residuals, axis=axis)).sum(-1)[is_pair].mean())
    fwhm = np.sqrt(4 * np.log(2) / stats.gmean(variances))
    return "false positives x{:.2f} at 5%, x{:.2f} at 0.1%; FWHM {:.2f}".format(*rates, fwhm)


def compare_on_null_fmri(anatomy: Array, denoisers: dict[str, Denoiser], level: float) -> None:
    """Print the statistics of 100 frames at SNR 50, with smooth fluctuations of `level` sigma."""
    random, inside, pattern_count = np.random.default_rng(0), anatomy > 0.5, 30
    amplitudes = np.arange(1, pattern_count + 1) ** -0.5
    patterns = sample_smooth_fields((*anatomy.shape, pattern_count), 2, seed=2) * amplitudes
    fluctuations = patterns @ random.normal(size=(pattern_count, 100)) / np.linalg.norm(amplitudes)
    clean = anatomy[..., None] * (50 + level * fluctuations)
    noisy = add_rician_noise(clean, 1, random)
    results = {"input": noisy} | {name: denoise(noisy) for name, denoise in denoisers.items()}
    for name, result in results.items():
        error = np.sqrt(np.square(result - clean)[inside].mean())
        statistics = measure_null_statistics(result, inside)
        print(f"null fMRI, fluctuations {level}, {name}: {statistics}; error {error:.2f}")


def main() -> None:
    binary = sys.argv[1]
    denoisers: dict[str, Denoiser] = {
        "pgdl": lambda series: run_on_series(series, binary, "denoise", "IN", "-o", "OUT", "-q"),
        "dwidenoise": lambda series: run_on_series(series, "dwidenoise", "-quiet", "IN", "OUT"),
    }
    anatomy = simulate_anatomy(binary)
    for count in 12, 36, 100:
        compare_on_diffusion(anatomy, denoisers, count)
    for level in 0.0, 0.7:
        compare_on_null_fmri(anatomy, denoisers, level)


if __name__ == "__main__":
    main()
