"""Write ASTRA's fan-beam sinogram of a smooth image to tests/fixtures.

Needs astra-toolbox, numpy and safetensors.
"""

from pathlib import Path

import astra
import numpy as np
from safetensors.numpy import save_file

FIXTURE_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SIZE = 48
ANGLES = np.radians(np.arange(15) * 25.0)
# In voxels, which are 2 length units wide in the test.
SOURCE_DISTANCE, DETECTOR_DISTANCE, PITCH = 100.0, 50.0, 1.5


def main() -> None:
    y, x = np.indices((SIZE, SIZE)) - SIZE // 2
    image = np.zeros((SIZE, SIZE), np.float32)
    for row, column in np.random.default_rng(1).uniform(-10, 10, (6, 2)):
        image += np.exp(-((y - row) ** 2 + (x - column) ** 2) / 24)
    # ASTRA's y axis points up, and its origins lie between the two central samples.
    along_ray = np.stack([np.sin(ANGLES), -np.cos(ANGLES)], 1)
    along_detector = PITCH * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1)
    axis = np.array([0.5, -0.5])
    source = axis - SOURCE_DISTANCE * along_ray
    detector = axis + DETECTOR_DISTANCE * along_ray - along_detector / 2
    geometry = astra.create_proj_geom(
        "fanflat_vec", SIZE, np.hstack([source, detector, along_detector])
    )
    projector = astra.create_projector("line_fanflat", geometry, astra.create_vol_geom(SIZE, SIZE))
    sinogram = np.ascontiguousarray(astra.create_sino(image, projector)[1].T)
    save_file({"image": image, "sinogram": sinogram}, FIXTURE_DIRECTORY / "fan_beam.safetensors")


if __name__ == "__main__":
    main()
