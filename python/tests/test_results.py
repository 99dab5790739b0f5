"""Each function returns the same values as the command."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open

import pgdl

AFFINE = np.array([[0, -1.5, 0, 20], [1.5, 0, 0, -7], [0, 0, 4, 3], [0, 0, 0, 1]])
RECIPE = """format = 1
network = { kind = "encoder-decoder", dimensions = 2, width = 4 }
data = { scenario = "geometry", size = "32x32", batch = 2 }
optimiser = { steps = 20, learning_rate = 1e-3 }
"""


def round_trip_json(value):
    return json.loads(json.dumps(value))


def save_and_load_nifti(name, values):
    nibabel.save(nibabel.Nifti1Image(values, AFFINE), name)
    return nibabel.load(name)


def test_denoise_matches_command(run_command, plane, volume):
    series = np.stack([volume.noisy[:20], volume.noisy[16:]], axis=-1)
    mask = plane.labels > 0
    np.save("mask.npy", mask)
    cases = [
        (plane.noisy, "", {}),
        ((1000 * plane.noisy).astype(np.int16), "--noise gaussian", {"noise": "gaussian"}),
        (plane.noisy, "--mask mask.npy --sigma 0.04", {"mask": mask, "sigma": 0.04}),
        (volume.noisy, "--model paper", {"model": "paper"}),
        (volume.noisy[:9], "--axes TYX", {"axes": "TYX"}),
        (series, "", {}),
    ]
    for image, flags, options in cases:
        np.save("in.npy", image)
        run_command(f"denoise in.npy -o out.npy --force {flags}")
        assert_array_equal(pgdl.denoise(image, **options), np.load("out.npy"), strict=True)


def test_denoise_preserves_nibabel_class_and_header(run_command, volume):
    image = nibabel.Nifti1Image(volume.noisy.T, AFFINE, dtype=np.int16)
    image.header["descrip"] = b"preserved"
    nibabel.save(image, "in.nii.gz")
    image = nibabel.load("in.nii.gz")
    run_command("denoise in.nii.gz -o out.nii")
    nibabel.save(pgdl.denoise(image), "python.nii")
    actual, expected = nibabel.load("python.nii"), nibabel.load("out.nii")
    assert_array_equal(actual.dataobj, expected.dataobj, strict=True)
    assert_array_equal(actual.affine, AFFINE)
    assert actual.header["descrip"] == b"preserved" and image.get_data_dtype() == np.int16

    values = np.asarray(image.dataobj)
    assert_array_equal(pgdl.denoise(values, axes="XYZ", spacing=(1.5, 1.5, 4)), actual.dataobj)
    mgh_result = pgdl.denoise(nibabel.MGHImage(values.astype(np.float32), AFFINE))
    assert isinstance(mgh_result, nibabel.MGHImage)
    assert_array_equal(mgh_result.dataobj, actual.dataobj)


def test_simulate_matches_command(run_command, volume):
    summary = run_command("simulate --scenario brain --size 40x44x36 --seed 1 -o sim")
    for name in "clean", "noisy", "labels":
        assert_array_equal(getattr(volume, name).T, nibabel.load(f"sim/{name}.nii.gz").dataobj)
    assert volume.scene == Path("sim/scene.toml").read_text()
    assert round_trip_json(volume.activations) == summary["activations"]
    run_command(
        "simulate --scene sim/scene.toml --size 30x20 --rician --missing-voxels 0.2 -o flat"
    )
    actual = pgdl.simulate(shape=(20, 30), scene="sim/scene.toml", rician=True, missing_voxels=0.2)
    assert_array_equal(actual.noisy, np.load("flat/noisy.npy"))


@pytest.mark.parametrize(
    ("task", "measure", "options", "keyword"),
    [
        ("deblur", "blur", {}, "psf"),
        ("mri", "kspace", {"coils": 3}, "maps"),
        ("ct", "sinogram", {"views": 20}, None),
    ],
)
def test_reconstruct_matches_command(run_command, task, measure, options, keyword):
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    run_command(f"simulate --size 40x40 --measure {measure} {flags} -o sim")
    arrays = pgdl.simulate(shape=(40, 40), measure=measure, **options).measured
    for name, values in arrays.items():
        assert_array_equal(values, np.load(f"sim/{name}.npy"), strict=True)
    input_name, extra_arguments = next(iter(arrays)), {keyword: arrays[keyword]} if keyword else {}
    flags = f"--{keyword} sim/{keyword}.npy" if keyword else ""
    run_command(f"reconstruct {task} sim/{input_name}.npy {flags} -o out.npy")
    assert_array_equal(
        pgdl.reconstruct(task, arrays[input_name], **extra_arguments), np.load("out.npy")
    )


def test_reconstruct_keywords_use_array_axis_order(run_command, plane):
    np.save("in.npy", plane.noisy)
    np.save("mask.npy", plane.noisy > 0.6)
    cases = [
        ("inpaint", "--missing mask.npy", {"missing": plane.noisy > 0.6}),
        ("deblur", "--fwhm 4,2", {"fwhm": (2, 4)}),
        (
            "ct",
            "--angles 0:91 --size 30x20 --layout da",
            {"angles": np.arange(91), "shape": (20, 30), "layout": "da"},
        ),
    ]
    for task, flags, options in cases:
        run_command(f"reconstruct {task} in.npy {flags} --method direct -o out.npy --force")
        actual = pgdl.reconstruct(task, plane.noisy, method="direct", **options)
        assert_array_equal(actual, np.load("out.npy"))


def test_reconstruct_raw_data_matches_command(run_command, plane):
    rng = np.random.default_rng(0)
    arrays = {
        "image": plane.noisy,
        "counts": rng.uniform(500, 600, (12, 3, 20)),
        "flats": rng.uniform(900, 1000, (4, 3, 20)),
        "darks": rng.uniform(10, 20, (3, 20)),
        "trajectory": rng.uniform(-0.5, 0.5, (10, 30, 2)),
        "kspace": rng.normal(size=(10, 30, 2)) @ [1, 1j],
    }
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    objective = {"na": 1.2, "wavelength": 500, "immersion_index": 1.33, "strength": 2}
    cone = {"beam": "cone", "source_distance": 50, "detector_distance": 20, "pitch": 2, "center": 9}
    cases = [
        ("deblur", "image", objective, "--voxel-size 0.1,0.08", {"voxel_size": (0.08, 0.1)}),
        ("ct", "counts", cone | {"flats": "flats.npy", "darks": "darks.npy"}, "", {}),
        ("mri", "kspace", {"trajectory": "trajectory.npy"}, "--size 16x12", {"shape": (12, 16)}),
    ]
    for task, name, shared, flags, options in cases:
        flags += "".join(f" --{key.replace('_', '-')} {value}" for key, value in shared.items())
        run_command(f"reconstruct {task} {name}.npy {flags} --method direct -o out.npy --force")
        options |= {key: arrays.get(key, value) for key, value in shared.items()}
        actual = pgdl.reconstruct(task, arrays[name], method="direct", **options)
        assert_array_equal(actual, np.load("out.npy"))


def test_fwhm_may_omit_axes_of_length_1(plane):
    expected = pgdl.reconstruct("deblur", plane.noisy, fwhm=(1, 4), method="direct")
    for fwhm in (1, 4), (0, 1, 4):
        actual = pgdl.reconstruct("deblur", plane.noisy[None], fwhm=fwhm, method="direct")
        assert_array_equal(actual[0], expected)


def test_slice_with_zero_sensitivity_is_zero():
    measured = pgdl.simulate(shape=(24, 24), measure="kspace", coils=3).measured
    kspace, maps = (np.stack([measured[name]] * 2) for name in ("kspace", "maps"))
    maps[1] = 0
    image = pgdl.reconstruct("mri", kspace, maps=maps, axes="QCYX")
    assert image[0].any() and not image[1].any()


def test_array_aligns_with_nibabel_image_as_in_command(run_command, volume):
    image = volume.noisy[8:28, 8:28, 8:28]
    np.save("in.npy", image)
    mask = save_and_load_nifti("mask.nii", (np.indices(image.shape)[0] < 12).astype("u1"))
    run_command("denoise in.npy --axes ZYX --mask mask.nii -o out.npy")
    assert_array_equal(pgdl.denoise(image, axes="ZYX", mask=mask), np.load("out.npy"))
    assert pgdl.metrics(image, save_and_load_nifti("same.nii", image.T), axes="ZYX")["rmse"] == 0


def test_labels_clear_nifti_intent_and_display_range(run_command, plane):
    image = nibabel.Nifti1Image(plane.noisy, AFFINE)
    image.header.set_intent("z score")
    image.header["cal_max"] = 5
    nibabel.save(image, "in.nii")
    run_command("segment in.nii -o labels.nii")
    run_command("denoise in.nii -o out.nii")
    for labels in nibabel.load("labels.nii"), pgdl.segment(image).labels:
        assert (labels.header["intent_code"], labels.header["cal_max"]) == (0, 0)
    for result in nibabel.load("out.nii"), pgdl.denoise(image):
        assert (result.header.get_intent()[0], result.header["cal_max"]) == ("z score", 5)


def test_segment_merges_channels_per_time_point_and_measures_each(plane):
    channels = np.stack([plane.noisy, 3 * plane.noisy])
    series = np.stack([channels, channels[:, ::-1]], axis=1)
    labels, _, objects = pgdl.segment(series, axes="CTYX", channel=0, min_size=20)
    for actual, frame in zip(labels, series[0], strict=True):
        assert_array_equal(actual > 0, pgdl.segment(frame, min_size=20).labels > 0)
    means = np.array([[channel["mean"] for channel in row["channels"]] for row in objects])
    assert np.allclose(means, np.outer([row["mean"] for row in objects], [1, 3]))


def test_cluster_table_of_t_map_matches_command(run_command):
    values = np.random.default_rng(0).standard_normal((20, 20, 20), dtype=np.float32)
    values[4:8, 5:9, 6:10] += 6
    t_map = nibabel.Nifti1Image(values, np.diag([2, 2, 2, 1]))
    t_map.header.set_intent("t test", (20,))
    nibabel.save(t_map, "t.nii")
    (frame,) = run_command("locate t.nii --threshold 2.5 --min-size 5")["frames"]
    actual = round_trip_json(pgdl.locate(t_map, threshold=2.5, min_size=5))
    assert frame["map"]["dof"] == 20 and actual[0]["cluster"]["voxels"] >= 64
    assert actual == [{"frame": 0} | detection for detection in frame["detections"]]
    assert all("cluster" not in detection for detection in pgdl.locate(t_map, kind="image"))


def test_segment_locate_and_metrics_match_command(run_command, plane):
    image = save_and_load_nifti("in.nii", plane.noisy)
    expected, actual = run_command("segment in.nii -o labels.nii"), pgdl.segment(image)
    assert actual.objects and round_trip_json(actual.objects) == expected["objects"]
    assert_array_equal(actual.labels.dataobj, nibabel.load("labels.nii").dataobj)

    brain = save_and_load_nifti("brain.nii", pgdl.simulate("brain", seed=1).noisy.T)
    expected = run_command("locate brain.nii")["frames"][0]["detections"]
    assert expected and round_trip_json(pgdl.locate(brain)) == [
        {"frame": 0} | detection for detection in expected
    ]

    clean = save_and_load_nifti("clean.nii", plane.clean)
    assert pgdl.metrics(clean, image, data_range=1) == run_command(
        "metrics clean.nii in.nii --range 1"
    )


def test_train_matches_command(run_command, plane):
    Path("tiny.toml").write_text(RECIPE)
    run_command("train tiny.toml -o command.safetensors")
    assert pgdl.train("tiny.toml", output=Path("python.safetensors"))["steps"] == 20
    with (
        safe_open("python.safetensors", "numpy") as actual,
        safe_open("command.safetensors", "numpy") as expected,
    ):
        assert actual.get_tensor("conv1.weight").shape == (4, 1, 3, 3)
        assert_array_equal(actual.get_tensor("conv8.weight"), expected.get_tensor("conv8.weight"))
    denoised = pgdl.denoise(plane.noisy, model="python.safetensors")
    assert np.isfinite(denoised).all() and not np.array_equal(denoised, pgdl.denoise(plane.noisy))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pgdl.train("tiny.toml", output="python.safetensors")
