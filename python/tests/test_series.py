"""A series gives the same values from the command, in memory and as a Dask array."""

import subprocess
import sys

import dask.array as da
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pgdl


def simulate_movie(shape):
    random = np.random.default_rng(0)
    clean = np.broadcast_to(random.uniform(5, 40, shape[1:]), shape)
    return clean, random.poisson(clean).astype(np.float32)


def run_denoise_command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pgdl", "denoise", "-q", "--device", "cpu", *arguments], check=True
    )


def test_command_memory_and_dask_agree_on_two_windows_of_two_channels(tmp_path):
    clean, noisy = simulate_movie((514, 2, 24, 24))
    options = {"axes": "TCYX", "device": "cpu"}
    expected = pgdl.denoise(noisy, **options)
    assert np.std(expected - clean) < 0.15 * np.std(noisy - clean)
    chunked = da.from_array(noisy, (100, 2, 24, 10))
    result = pgdl.denoise(chunked, **options)
    assert result.chunks == chunked.chunks
    assert_array_equal(result.compute(), expected)
    np.save(tmp_path / "in.npy", noisy)
    run_denoise_command(tmp_path / "in.npy", "--axes", "TCYX", "-o", tmp_path / "out.npy")
    assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_independent_frames_equal_single_frames():
    noisy = simulate_movie((3, 32, 32))[1]
    expected = [pgdl.denoise(frame) for frame in noisy]
    for image in noisy, da.from_array(noisy):
        assert_array_equal(pgdl.denoise(image, axes="TYX", independent_frames=True), expected)


def test_complex_input_equals_magnitude_and_phase(tmp_path):
    clean = simulate_movie((8, 32, 32))[0].T[:, :, None]
    real, imaginary = np.random.default_rng(1).normal(0, 3, (2, *clean.shape))
    noisy = np.complex64(clean * np.exp(1j * np.arange(8)) + real + 1j * imaginary)
    parts = {"complex": noisy, "magnitude": np.abs(noisy), "phase": np.angle(noisy)}
    images = {name: nibabel.Nifti1Image(values, np.eye(4)) for name, values in parts.items()}
    for name, image in images.items():
        nibabel.save(image, tmp_path / f"{name}.nii")
    run_denoise_command(tmp_path / "complex.nii", "-o", tmp_path / "a.nii")
    run_denoise_command(
        tmp_path / "magnitude.nii", "--phase", tmp_path / "phase.nii", "-o", tmp_path / "b.nii"
    )
    expected = pgdl.denoise(images["complex"], device="cpu").get_fdata()
    assert np.std(expected - clean) < 1.5
    polar = pgdl.denoise(images["magnitude"], phase=images["phase"], device="cpu")
    for result in polar, nibabel.load(tmp_path / "a.nii"), nibabel.load(tmp_path / "b.nii"):
        assert np.std(result.get_fdata() - expected) < 0.05
    with pytest.raises(ValueError, match="phase requires an in-memory image"):
        pgdl.denoise(da.from_array(parts["magnitude"]), phase=parts["phase"])
