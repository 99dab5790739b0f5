//! The recipe: all settings of a training run, stored as TOML.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{DataConfig, LossConfig, OptimizerConfig, TargetKind, TrainingDataset};
use crate::error::TrainError;
use crate::nn::{Model, ModelCapabilities, Network, WeightDtype};
use crate::physics::PhysicsConstraints;
use crate::settings::{
    ValidationResult, prefix_error_key, validate_condition, validate_format_version, validate_range,
};
use crate::{Error, Result};

/// The upper bound on step, batch and validation counts.
pub(super) const MAX_ITERATION_COUNT: u64 = 1_000_000_000;

/// The settings of a training run. The same recipe, device and thread count give the same weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// The version of the recipe format.
    pub format: u32,
    /// The random seed of the initial weights and of every scene.
    #[serde(default)]
    pub seed: u32,
    /// The model to fine-tune. By default the initial weights are random.
    pub start: Option<InitialWeights>,
    /// The element type of the weights in the model file. By default, f32.
    pub storage: Option<WeightDtype>,
    /// The architecture.
    pub network: Network,
    /// The training data.
    pub data: DataConfig,
    /// The weights of the loss terms.
    #[serde(default)]
    pub loss: LossConfig,
    /// The equation and boundary conditions of the physics and boundary terms.
    #[serde(default)]
    pub physics: PhysicsConstraints,
    /// The optimizer and its learning rate schedule.
    pub optimiser: OptimizerConfig,
    /// The validation interval and the early stopping criterion.
    #[serde(default)]
    pub validation: ValidationConfig,
}

/// The model from which a run starts. Its network must equal the recipe's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InitialWeights {
    /// [`Model::get_general_denoiser`].
    General,
    /// [`Model::paper`].
    Paper,
    /// [`Model::get_segmenter`].
    Segment,
    /// [`TrainingInputs::initial_model`](super::TrainingInputs::initial_model).
    File,
}

/// The settings of validation on held-out samples. A run returns the weights with the lowest
/// validation loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ValidationConfig {
    /// The number of steps between validations. Each validation also saves a checkpoint.
    pub every: u64,
    /// The number of batches per validation.
    pub batches: u64,
    /// The number of consecutive validations without improvement that triggers early stopping.
    pub patience: u64,
}

impl Default for ValidationConfig {
    fn default() -> Self {
        Self { every: 250, batches: 4, patience: 10 }
    }
}

macro_rules! include_recipes {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../assets/recipes/", $name, ".toml")))),*]
    };
}

impl Recipe {
    /// The version of the recipe format that this release reads and writes.
    pub const FORMAT_VERSION: u32 = 1;
    /// The name of the built-in recipe that is used by default.
    pub const DEFAULT_NAME: &str = "quick2d";
    /// The name and TOML text of each built-in recipe.
    pub const BUILT_IN: &[(&str, &str)] = &include_recipes!(
        "quick2d",
        "quick3d",
        "tune2d",
        "tune3d",
        "paper-exact",
        "paper2d",
        "paper3d",
        "general2d",
        "general3d",
        "diverse2d",
        "noise-base2d",
        "noise2d",
        "segment-base2d",
        "segment-base3d",
        "segment-flows2d",
        "segment-flows3d",
        "segment-cells3d",
        "segment2d",
        "segment3d",
        "tune-segment2d",
        "tune-segment3d",
        "draft2d",
        "background2d",
        "background3d"
    );

    /// Looks up a recipe in [`Recipe::BUILT_IN`] by `name`.
    pub fn built_in(name: &str) -> Option<Self> {
        let (_, text) = Self::BUILT_IN.iter().find(|(built_in_name, _)| *built_in_name == name)?;
        Some(toml::from_str(text).expect("built-in recipes are valid TOML"))
    }

    /// Returns the built-in recipe called `name_or_path`, or else loads the file at that path.
    pub fn from_name_or_path(name_or_path: impl AsRef<Path>) -> Result<Self> {
        let path = name_or_path.as_ref();
        match path.to_str().and_then(Self::built_in) {
            Some(recipe) => Ok(recipe),
            None if path.exists() => Self::load(path),
            None => {
                let built_in_names = Self::BUILT_IN.iter().map(|(name, _)| *name).collect();
                Err(Error::in_file(path, TrainError::RecipeNotFound { built_in_names }))
            }
        }
    }

    /// Derives a fine-tuning recipe from the built-in `tune*` recipes, with a crop size and targets
    /// that fit `dataset`. It starts from `initial_model`, by default the general denoiser.
    pub fn from_dataset(dataset: &TrainingDataset, initial_model: Option<&Model>) -> Self {
        let dataset_dimension_count =
            if dataset.iter_grids().all(|(_, is_volume)| is_volume) { 3 } else { 2 };
        let dimension_count =
            initial_model.map_or(dataset_dimension_count, |model| model.network().dimensions());
        let is_segmenter = initial_model.is_some_and(|model| model.network().is_segmenter());
        let name = format!("tune{}{dimension_count}d", if is_segmenter { "-segment" } else { "" });
        let mut recipe = Self::built_in(&name).expect("every `tune*` recipe is built in");
        if let Some(model) = initial_model {
            (recipe.start, recipe.network) = (Some(InitialWeights::File), model.network().clone());
        }
        let (default_sizes, alignment) =
            (recipe.data.size.sizes(), recipe.network.min_input_grid().sizes());
        let find_max_crop_length = |axis: usize| {
            dataset
                .iter_grids()
                .map(|(grid, _)| grid.sizes()[axis])
                .fold(default_sizes[axis], usize::min)
        };
        recipe.data.size = [0, 1, 2]
            .map(|axis| (find_max_crop_length(axis) / alignment[axis]).max(1) * alignment[axis])
            .into();
        if !is_segmenter && !dataset.has_clean_images() {
            recipe.data.targets = TargetKind::Noisy;
        }
        recipe
    }

    /// Derives the capabilities of a model trained with this recipe.
    pub(super) fn derive_capabilities(&self) -> ModelCapabilities {
        let Self { data: DataConfig { scenario, targets, degradation, .. }, loss, .. } = self;
        if self.network.is_noise_estimator() || self.network.is_segmenter() {
            return ModelCapabilities::default();
        }
        // Whitening would change the equation that an image satisfies.
        let is_raw =
            degradation.has_effect() || scenario.is_none() && loss.sum_weights() > loss.data;
        ModelCapabilities {
            is_restoration_model: is_raw
                || *targets == TargetKind::Background
                || scenario.is_none() && *targets == TargetKind::Clean,
            skips_whitening: is_raw,
            needs_sigma: degradation.has_nonstandard_noise(),
            inpaints_missing_voxels: degradation.has_missing_data(),
        }
    }

    /// Reads and validates a TOML file. Errors include the line number.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        crate::settings::read_toml(path.as_ref(), Self::FORMAT_VERSION, Self::validate_fields)
    }

    /// Parses and validates a recipe in TOML, such as [`Model::recipe`].
    pub fn from_toml(text: &str) -> Result<Self> {
        let recipe: Self =
            toml::from_str(text).map_err(|error| TrainError::MalformedRecipe(Box::new(error)))?;
        recipe.validate().map(|()| recipe)
    }

    /// Serializes the recipe as TOML, including default values.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a valid recipe serializes to TOML")
    }

    /// Checks that all values are in range and consistent with each other.
    pub fn validate(&self) -> Result<()> {
        Ok(self.validate_fields()?)
    }

    fn validate_fields(&self) -> ValidationResult {
        let Self { network, data, loss, physics, validation, .. } = self;
        validate_format_version(self.format, Self::FORMAT_VERSION)?;
        prefix_error_key("network", network.validate_fields())?;
        prefix_error_key(
            "data",
            network.validate_input_size(data.size).and(data.validate_fields()),
        )?;
        prefix_error_key("loss", loss.validate_fields())?;
        self.validate_estimator_settings()?;
        let message = "must be \"labels\" for a segmenter, and for no other network";
        validate_condition(
            network.is_segmenter() == (data.targets == TargetKind::Labels),
            "data.targets",
            message,
        )?;
        let has_derivative_terms = loss.physics > 0.0 || loss.slope > 0.0;
        validate_condition(
            !network.is_segmenter() || !has_derivative_terms,
            "loss.physics",
            "and `slope` must be 0 for a segmenter",
        )?;
        prefix_error_key("physics", physics.validate_fields(network.dimensions()))?;
        prefix_error_key("optimiser", self.optimiser.validate_fields())?;
        validate_range("validation.every", &[validation.every], 1..=MAX_ITERATION_COUNT)?;
        validate_range("validation.batches", &[validation.batches], 1..=MAX_ITERATION_COUNT)?;
        validate_range("validation.patience", &[validation.patience], 1..=MAX_ITERATION_COUNT)?;
        // A dataset may contain source images, so `prepare_dataset` repeats this check.
        self.validate_physics_targets(data.scenario.is_none())
    }

    fn validate_estimator_settings(&self) -> ValidationResult {
        let Self { network, data, loss, .. } = self;
        if !network.is_noise_estimator() {
            return Ok(());
        }
        let is_simulated = data.scenario.is_some() && data.images.is_none();
        let message = "must be set for a noise estimator, with `data.scenario` and neither `data.images` nor missing voxels";
        validate_condition(
            data.degradation.instrument.is_some()
                && is_simulated
                && !data.degradation.has_missing_data(),
            "data.degradation.instrument",
            message,
        )?;
        let message = "must be 1 for a noise estimator, with no other loss term";
        validate_condition(loss.data == 1.0 && loss.sum_weights() == 1.0, "loss.data", message)?;
        let message = format_args!("must be a multiple of 16 along each axis, got {}", data.size);
        validate_condition(
            data.size.width % 16 == 0 && data.size.height % 16 == 0,
            "data.size",
            message,
        )
    }

    /// Checks that, with noisy targets, each physics or boundary term has a known right-hand side.
    pub(super) fn validate_physics_targets(&self, has_source_images: bool) -> ValidationResult {
        let Self { loss, physics, .. } = self;
        [
            ("loss.physics", loss.physics, "source", physics.source.is_some() || has_source_images),
            ("loss.boundary", loss.boundary, "value", physics.value.is_some()),
            ("loss.slope", loss.slope, "slope", physics.slope.is_some()),
        ]
        .into_iter()
        .try_for_each(|(key, weight, physics_key, is_known)| {
            let message = format_args!(
                "must be 0 with noisy targets, not {weight}, unless `physics.{physics_key}` is given"
            );
            validate_condition(
                self.data.targets != TargetKind::Noisy || weight == 0.0 || is_known,
                key,
                message,
            )
        })
    }
}
