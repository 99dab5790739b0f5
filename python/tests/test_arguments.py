"""Supported dtypes and memory layouts, and the exceptions for invalid arguments."""

import logging
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pgdl


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", ">u2", "i4", ">i8", "u8", "f2", ">f4", "f8", "g", "?"]
)
def test_denoise_accepts_any_real_dtype(plane, dtype):
    values = np.clip(80 * plane.noisy[:24, :32], 0, 127).round().astype(dtype)
    assert_array_equal(
        pgdl.denoise(values, sigma=4), pgdl.denoise(values.astype("f4"), sigma=4), strict=True
    )


def test_result_is_independent_of_memory_layout(volume):
    image = volume.noisy[:16, :20, :24].copy()
    expected, original = pgdl.denoise(image), image.copy()
    image.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + image.tobytes(), np.float32, offset=1).reshape(image.shape)
    views = [
        image,
        np.asfortranarray(image),
        image[::-1].copy()[::-1],
        np.repeat(image, 2, axis=1)[:, ::2],
        image.transpose(1, 0, 2).copy().transpose(1, 0, 2),
        unaligned,
        image.tolist(),
    ]
    for view in views:
        assert_array_equal(pgdl.denoise(view), expected)
    assert_array_equal(image, original)
    assert expected.flags.writeable and expected.flags.c_contiguous


def test_masked_values_are_treated_as_nan(plane):
    masked = np.ma.masked_greater(plane.noisy, 0.8)
    assert_array_equal(pgdl.denoise(masked), pgdl.denoise(masked.filled(np.nan)))


@pytest.mark.parametrize(
    ("exception_class", "pattern", "call"),
    [
        (TypeError, "complex", lambda image: pgdl.segment(image + 1j)),
        (TypeError, "load the file", lambda image: pgdl.denoise("scan.nii")),
        (TypeError, "real numbers", lambda image: pgdl.denoise(None)),
        (ValueError, "not an image", lambda image: pgdl.denoise(image[:0])),
        (ValueError, "not an image", lambda image: pgdl.denoise(3.0)),
        (ValueError, "sigma", lambda image: pgdl.denoise(image, sigma=-1)),
        (ValueError, "sigma", lambda image: pgdl.denoise(image, sigma=np.nan)),
        (ValueError, "rician", lambda image: pgdl.denoise(image, noise="rice")),
        (ValueError, "image: `axes` needs", lambda image: pgdl.denoise(image, axes="ZYX")),
        (TypeError, "sigma", lambda image: pgdl.denoise(image, sigma="0.1")),
        (TypeError, "memory", lambda image: pgdl.denoise(image, memory=-1)),
        (ValueError, "task must", lambda image: pgdl.reconstruct(image, "ct")),
        (TypeError, "rician cannot", lambda image: pgdl.simulate(measure="blur", rician=True)),
        (ValueError, "2 positive", lambda image: pgdl.denoise(image, spacing=(1, 0))),
        (
            ValueError,
            "mask does not match the image",
            lambda image: pgdl.denoise(image, mask=image.T),
        ),
        (FileNotFoundError, "nowhere", lambda image: pgdl.denoise(image, model="nowhere")),
        (RuntimeError, "no-such-card", lambda image: pgdl.denoise(image, device="no-such-card")),
        (ValueError, "real-valued", lambda image: pgdl.reconstruct("mri", image)),
        (TypeError, "one of psf, fwhm and na", lambda image: pgdl.reconstruct("deblur", image)),
        (TypeError, "na requires", lambda image: pgdl.reconstruct("deblur", image, na=1.2)),
        (TypeError, "does not accept psf", lambda image: pgdl.reconstruct("ct", image, psf=image)),
        (ValueError, "data_range", lambda image: pgdl.metrics(image, image, data_range=0)),
        (ValueError, "constant.*`data_range`", lambda image: pgdl.metrics(0 * image, image)),
        (ValueError, "`axes`", lambda image: pgdl.reconstruct("mri", image + 1j, axes="YW")),
        (FileNotFoundError, "omit `resume=True`", lambda _: pgdl.train(output="new", resume=True)),
        (ValueError, "brain", lambda image: pgdl.simulate("brian")),
        (ValueError, "shape", lambda image: pgdl.simulate(shape=(0, 4))),
        (ValueError, "rice", lambda image: pgdl.simulate(rice=True)),
        (TypeError, "coils", lambda image: pgdl.simulate(coils=4)),
    ],
)
def test_invalid_arguments_raise_builtin_exceptions(plane, exception_class, pattern, call):
    with pytest.raises(exception_class, match=pattern):
        call(plane.noisy)


def test_estimated_noise_and_assumed_axes_are_logged(plane, caplog):
    with caplog.at_level(logging.INFO, "pgdl"):
        pgdl.denoise(plane.noisy)
        pgdl.denoise(plane.noisy[:24].reshape(2, 12, -1), spacing=0.5)
    assert "Gaussian noise of sigma 0.0" in caplog.text and "assuming axes ZYX" in caplog.text


def test_numpy_is_the_only_required_dependency():
    block_imports = (
        "import sys; sys.modules.update(dask=None, nibabel=None, typing_extensions=None)"
    )
    run_denoise = (
        "from pgdl import *; assert denoise(simulate(shape=(32, 32)).noisy).shape == (32, 32)"
    )
    subprocess.run([sys.executable, "-c", f"{block_imports}; {run_denoise}"], check=True)
