//! Self-supervised fine-tuning of a model on a single noisy image.

use std::fmt;

use pgdl_core::ensure;

use super::frame::TrainingFrame;
use super::{Recipe, Trainer, TrainingDataset, TrainingInputs};
use crate::error::TrainError;
use crate::inference::SliceLayout;
use crate::{Denoiser, Image, Model, Result};

/// The maximum number of evenly spaced frames of a series to train on.
const MAX_FRAME_COUNT: usize = 8;
/// With fewer valid voxels, the validation split is too small to rank models.
const MIN_VOXEL_COUNT: usize = 128 * 128;

const MAX_STEP_COUNT: usize = 200;
/// For 2D and 3D networks. With more epochs the model overfits the noise, which the validation
/// split cannot detect.
const MAX_EPOCH_COUNTS: [usize; 2] = [50, 25];

/// The result of fine-tuning a model on one image.
#[derive(Clone, Debug)]
pub struct Adaptation {
    /// The model with the lowest validation loss, which may be the original model.
    pub model: Model,
    /// The step at which `model` was reached, or 0 for the original model.
    pub best_step: u64,
}

impl Adaptation {
    /// Fine-tunes the model of `denoiser` on `image` for `step_count` steps, by default a number
    /// derived from the image size. `report_progress` receives the completed fraction.
    pub fn new(
        denoiser: &Denoiser,
        image: &Image,
        step_count: Option<u64>,
        mut report_progress: impl FnMut(f64),
    ) -> Result<Self> {
        let slice_layout = SliceLayout::from_header(image.header());
        let model = denoiser.network().select_model(slice_layout)?.clone();
        ensure!(!model.capabilities.is_restoration_model, TrainError::RestorationModelAdaptation);
        let mut dataset = TrainingDataset::default();
        let (mut analyzer, session) = (
            denoiser.with_f32_precision(),
            denoiser.start_session(&image.header().without_alpha())?,
        );
        for (frame_index, values) in
            image.frames().enumerate().step_by(image.frames().len().div_ceil(MAX_FRAME_COUNT))
        {
            let analysis = analyzer.analyze_frame(
                session.get_frame(image.samples(), 0, frame_index),
                analyzer.get_analysis_options(),
            )?;
            let demodulated = analysis.demodulate_phase(values);
            let values = demodulated.as_ref().map_or(values, |phase| &phase.residual_phase);
            dataset.frames.extend(
                analysis.preprocess_frame(values).map(|preprocessed| {
                    TrainingFrame::new("the image", &preprocessed, slice_layout)
                }),
            );
        }
        let mut recipe = Recipe::from_dataset(&dataset, Some(&model));
        let valid_voxel_count = dataset.count_valid_voxels();
        let voxel_budget = MAX_EPOCH_COUNTS[model.network().dimensions() - 2] * valid_voxel_count;
        let step_count = step_count.unwrap_or(
            (voxel_budget / recipe.data.batch_shape().voxel_count()).clamp(1, MAX_STEP_COUNT)
                as u64,
        );
        (recipe.optimiser.steps, recipe.optimiser.warmup) = (step_count, step_count / 10);
        recipe.validation.every = step_count.div_ceil(2);
        if valid_voxel_count < MIN_VOXEL_COUNT
            || dataset.validate_crop_size(recipe.data.size).is_err()
        {
            return Ok(Self { model, best_step: 0 });
        }
        let device = denoiser.network().device();
        let inputs = TrainingInputs { dataset: Some(dataset), initial_model: Some(model.clone()) };
        let mut trainer =
            Trainer::with_inputs(device, recipe, inputs, device.select_fastest_precision())?;
        while !trainer.is_finished() {
            trainer.step()?;
            report_progress(trainer.progress().step as f64 / step_count as f64);
        }
        Ok(match trainer.progress().best.map_or(0, |best| best.step) {
            0 => Self { model, best_step: 0 },
            step => Self { model: trainer.best().clone(), best_step: step },
        })
    }

    /// Builds a copy of `original` that uses the adapted model. Returns `None` if fine-tuning did
    /// not lower the validation loss.
    pub fn build_denoiser(&self, original: &Denoiser) -> Option<Denoiser> {
        (self.best_step > 0).then(|| original.with_adapted_model(self.model.clone()))
    }
}

impl fmt::Display for Adaptation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.best_step {
            0 => write!(
                f,
                "the model is unchanged: the image is too small, or adaptation did not lower the validation loss"
            ),
            step => write!(f, "adapted the model over {step} steps"),
        }
    }
}
