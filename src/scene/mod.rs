//! Scene descriptions, and generators of random scenes.

mod cells;
mod description;
mod diverse;
mod general;
mod layer_table;
mod objects;
mod paper;
mod validation;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::description::{
    Activation, BlendMode, DiffusionField, LayerField, LayerRegion, Scene, SceneLayer,
};
pub(crate) use self::description::{convert_to_voxel_coordinates, get_max_extent};
pub(crate) use self::layer_table::{add_layer_table_input, upload_layer_tables};
pub(crate) use self::paper::{FixedFactor, InclusionPattern, InclusionShape, WAVELENGTH};
use crate::Grid;
use crate::random::SeededRng;

/// A family of random scenes, whose values span about 0 to 1.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumMessage,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scenario {
    /// Tissue-like layers, sheets, vessels, cells and textures
    General,
    /// A round inclusion that perturbs a steady diffusion field
    Sizes,
    /// Elliptical, rectangular and irregular inclusions
    Geometry,
    /// An inclusion that contains a Gaussian, wave or step field
    Fields,
    /// Mixed shapes and fields
    Noise,
    /// A Gaussian peak or square pyramid, quantised into steps
    Steps,
    /// An ellipsoid with tissue layers and Gaussian activations
    Brain,
    /// A random choice of sizes, geometry, fields, noise or steps; in 3D, mostly brain
    Paper,
    /// Zero-mean plane waves of one wavelength, in random directions
    Waves,
    /// Labelled inclusions, cells or lesions, dark or bright, on nonuniform backgrounds
    Objects,
    /// Gaussian activations of either sign, on the brain or on other anatomy
    Activations,
    /// General scenes, plus voxel-scale anatomy, thick slices, fine texture, vessels and points
    Diverse,
    /// Labelled cells of any size, crowding, brightness and stain, or inclusions
    Cells,
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.into())
    }
}

impl Scenario {
    /// The scenarios from which [`Scenario::Paper`] chooses in 2D.
    pub const PLANAR_SCENARIOS: [Self; 5] =
        [Self::Sizes, Self::Geometry, Self::Fields, Self::Noise, Self::Steps];
    /// The maximum layer count of a generated scene, except for [`Scenario::Cells`].
    pub(crate) const MAX_LAYERS: usize = 16;

    /// Generates the scene for `seed`. `grid` sets the scale of features that are sized in voxels.
    pub fn scene(self, grid: Grid, seed: u64) -> Scene {
        self.sample_scene(grid, &mut SeededRng::new(seed, 0))
    }

    /// Returns the default image size of this scenario.
    pub fn get_default_grid(self) -> Grid {
        match self {
            Self::Brain => Grid::volume(64, 64, 64),
            _ => Grid::plane(128, 128),
        }
    }

    /// Returns the maximum layer count of a generated scene.
    pub(crate) fn get_max_layer_count(self) -> usize {
        if self == Self::Cells { Scene::MAX_LAYERS } else { Self::MAX_LAYERS }
    }

    /// Returns whether a generated scene can contain a [`DiffusionField`].
    pub(crate) fn uses_diffusion(self) -> bool {
        matches!(self, Self::Sizes | Self::Paper)
    }

    pub(crate) fn sample_scene(self, grid: Grid, rng: &mut SeededRng) -> Scene {
        self.sample_scene_with_fixed_factor(grid, rng, FixedFactor::None)
    }

    pub(crate) fn sample_scene_with_fixed_factor(
        self,
        grid: Grid,
        rng: &mut SeededRng,
        fixed_factor: FixedFactor,
    ) -> Scene {
        match self {
            Self::General => general::sample_scene(grid, rng),
            Self::Diverse => diverse::sample_scene(grid, rng),
            Self::Sizes => paper::sample_sizes_scene(grid, rng, fixed_factor),
            Self::Geometry => paper::sample_inclusion_scene(grid, rng, 1..=4, 0.0, fixed_factor),
            Self::Fields => paper::sample_inclusion_scene(grid, rng, 1..=1, 1.0, fixed_factor),
            Self::Noise => paper::sample_inclusion_scene(grid, rng, 2..=5, 0.6, fixed_factor),
            Self::Steps => paper::sample_steps_scene(grid, rng),
            Self::Brain => paper::sample_brain_scene(grid, rng),
            Self::Paper if grid.dimension_count() == 3 && rng.sample_bernoulli(0.6) => {
                paper::sample_brain_scene(grid, rng)
            }
            Self::Paper => Self::PLANAR_SCENARIOS[rng.sample_index(Self::PLANAR_SCENARIOS.len())]
                .sample_scene(grid, rng),
            Self::Objects => objects::sample_objects_scene(grid, rng),
            Self::Cells => cells::sample_scene(grid, rng),
            Self::Activations => objects::sample_activations_scene(grid, rng),
            Self::Waves => paper::sample_waves_scene(grid, rng),
        }
    }
}
