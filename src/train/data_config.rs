//! The `[data]` table of a recipe.

use serde::{Deserialize, Serialize};

use crate::Grid;
use crate::graph::Shape;
use crate::instrument::Degradation;
use crate::phantom::Scenario;
use crate::settings::{ValidationResult, prefix_error_key, validate_condition, validate_range};

/// The source, size and targets of the training samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataConfig {
    /// The distribution of simulated scenes, or `None` to train on a
    /// [dataset](super::TrainingDataset).
    pub scenario: Option<Scenario>,
    /// The size of each sample, in voxels.
    pub size: Grid,
    /// The batch size.
    pub batch: usize,
    /// The minimum and maximum noise sigma. Each scene's sigma is drawn log-uniformly.
    #[serde(default = "default_sigma_range")]
    pub sigma: [f64; 2],
    /// The number of fixed images to simulate, each with one noise realization. By default every
    /// sample is a new scene.
    pub images: Option<usize>,
    /// For a segmenter that is trained on both `scenario` and a dataset, the fraction of the samples
    /// that are simulated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub simulated: Option<f64>,
    /// Whether fixed images are augmented by random flips. Transport and motion disable flips.
    #[serde(default = "default_mirror")]
    pub mirror: bool,
    /// The target of the data term.
    #[serde(default)]
    pub targets: TargetKind,
    /// The degradations applied to the scenes in addition to white noise.
    #[serde(default, skip_serializing_if = "Degradation::is_default")]
    pub degradation: Degradation,
}

/// The kind of training target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    /// The clean images.
    #[default]
    Clean,
    /// The noisy images (self-supervised training), whose noise must be white and Gaussian.
    Noisy,
    /// The clean images of a scenario, without their activations.
    Background,
    /// The objects of the label images. Required for a segmenter, and invalid for other networks.
    Labels,
}

fn default_sigma_range() -> [f64; 2] {
    [0.05; 2]
}

fn default_mirror() -> bool {
    true
}

impl DataConfig {
    /// Creates a configuration with new scenes at every step, white noise of sigma 0.05 and clean
    /// targets.
    pub fn new(scenario: Scenario, size: Grid, batch_size: usize) -> Self {
        Self {
            scenario: Some(scenario),
            size,
            batch: batch_size,
            sigma: default_sigma_range(),
            images: None,
            simulated: None,
            mirror: default_mirror(),
            targets: TargetKind::Clean,
            degradation: Degradation::default(),
        }
    }

    /// Returns the configuration for a run on a dataset, which replaces the scenario unless
    /// `simulated` mixes the two.
    pub(super) fn for_dataset(self) -> Self {
        Self { scenario: self.scenario.filter(|_| self.simulated.is_some()), images: None, ..self }
    }

    /// Returns whether a run needs a dataset.
    pub(super) fn requires_dataset(&self) -> bool {
        self.scenario.is_none() || self.simulated.is_some()
    }

    pub(super) fn batch_shape(&self) -> Shape {
        Shape::new(self.batch, self.size, 1)
    }

    pub(super) fn validate_fields(&self) -> ValidationResult {
        validate_range("batch", &[self.batch], 1..=4096)?;
        validate_range("sigma", &self.sigma, 1e-4..=100.0)?;
        validate_condition(self.sigma[0] <= self.sigma[1], "sigma", "must be [minimum, maximum]")?;
        validate_range("images", self.images.as_slice(), 1..=1_000_000)?;
        prefix_error_key("degradation", self.degradation.validate_fields())?;
        let is_simulated = self.scenario.is_some();
        let message = "requires a `scenario`, and does not apply to a dataset";
        validate_condition(is_simulated || self.images.is_none(), "images", message)?;
        validate_condition(is_simulated || !self.degradation.has_effect(), "degradation", message)?;
        let message = "can be \"background\" only with a `scenario` and without `images`";
        let uses_new_scenes = is_simulated && self.images.is_none();
        validate_condition(
            self.targets != TargetKind::Background || uses_new_scenes,
            "targets",
            message,
        )?;
        validate_range("simulated", self.simulated.as_slice(), 0.0..=1.0)?;
        let is_segmenter = self.targets == TargetKind::Labels;
        validate_condition(
            self.simulated.is_none() || uses_new_scenes && is_segmenter,
            "simulated",
            "requires a `scenario` and \"labels\" as `targets`, and excludes `images`",
        )?;
        let is_unbiased =
            !self.degradation.has_nonstandard_noise() && !self.degradation.has_distortion();
        let message = "must be \"clean\" or \"labels\" with any degradation other than missing voxels and slices";
        validate_condition(
            self.targets == TargetKind::Clean || is_segmenter || is_unbiased,
            "targets",
            message,
        )
    }
}
