"""Exported models give the same results in ONNX Runtime, with the documented normalization."""

import numpy as np
import onnx
import onnxruntime
import pytest

import pgdl


@pytest.mark.parametrize("family", ["general", "paper", "background", "segment"])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_onnx_runtime_matches_pgdl(run_command, family, dimensions):
    for extension in "onnx", "safetensors":
        run_command(f"export {family}{dimensions}d -o model.{extension}")
    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")

    def run_session(normalized):
        return session.run(None, {"image": np.stack([normalized, -normalized])[:, None]})[0][0]

    for shape in [(32, 48), (45, 27)] if dimensions == 2 else [(16, 8, 16), (9, 15, 12)]:
        image = pgdl.simulate("geometry", shape, seed=2).noisy
        if family == "segment":
            # `segment` has no `precision` keyword, and only the reference device never uses f16.
            expected = pgdl.segment(image, shrink=1, device="reference").boundaries
            actual = 1 / (1 + np.exp(-run_session((image - image.mean()) / image.std())[1]))
        else:
            expected = pgdl.denoise(image, sigma=0.05, model="model.safetensors", precision="f32")
            scale = 0.25 / 0.05
            actual = run_session((image - image.mean()) * scale)[0] / scale + image.mean()
        assert np.abs(actual - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_exported_flows_point_to_the_center_of_a_ball(run_command, dimensions):
    run_command(f"export segment{dimensions}d -o model.onnx")
    offsets = np.indices((32,) * dimensions) - 15.5
    is_inside = np.linalg.norm(offsets, axis=0) < 8
    image = is_inside + np.random.default_rng(0).normal(0, 0.05, is_inside.shape)
    image = np.float32((image - image.mean()) / image.std())[None, None]
    (flows,) = onnxruntime.InferenceSession("model.onnx").run(["flows"], {"image": image})
    expected = -offsets[::-1, is_inside] / offsets[0, is_inside].std()
    assert np.abs(flows[0][:, is_inside] - expected).mean() < 0.2
