//! The training loop and its checkpoints. The caller drives the steps, and so controls progress
//! reports and interruption.

use std::path::Path;

use pgdl_core::ensure;
use serde::{Deserialize, Serialize};

use super::frame::ImageRole;
use super::validator::Validator;
use super::{
    BatchPipeline, ForwardPass, InitialWeights, Recipe, TrainingDataset, TrainingStep,
    ValidationScore,
};
use crate::backend::Program;
use crate::error::TrainError;
use crate::graph::{Graph, Tensor};
use crate::io::Output;
use crate::nn::{Model, ModelArchive, WeightDtype};
use crate::physics::BoundarySelection;
use crate::random::SeededRng;
use crate::{Device, Error, Precision, Result};

/// The validation PSNR gain at or below which a run has diverged. If such a network recovers at
/// all, its ReLUs stay inactive.
const DIVERGENCE_THRESHOLD_DB: f64 = -30.0;

/// The step count and early stopping state of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainingProgress {
    /// The number of steps taken.
    pub step: u64,
    /// The validation with the lowest loss.
    pub best: Option<ValidationScore>,
    /// The number of validations since `best`.
    #[serde(rename = "checks_since_best")]
    pub validations_since_best: u64,
}

/// The optional inputs of a run in addition to its recipe.
#[derive(Clone, Debug, Default)]
pub struct TrainingInputs {
    /// The dataset, which replaces the recipe's scenario. An eighth is held out for validation.
    pub dataset: Option<TrainingDataset>,
    /// The model to fine-tune, which replaces the recipe's `start`.
    pub initial_model: Option<Model>,
}

/// A training run.
pub struct Trainer {
    recipe: Recipe,
    batch_pipeline: BatchPipeline,
    training_step: TrainingStep,
    program: Program,
    validator: Validator,
    progress: TrainingProgress,
    best_model: Model,
    /// The checksum of the user-provided dataset, if there is one.
    dataset_checksum: Option<u32>,
}

impl Trainer {
    /// Starts a run of `recipe` without a dataset or an initial model file.
    pub fn new(device: &Device, recipe: Recipe, precision: Precision) -> Result<Self> {
        Self::with_inputs(device, recipe, TrainingInputs::default(), precision)
    }

    /// Starts a run of `recipe` with an optional dataset and initial model.
    pub fn with_inputs(
        device: &Device,
        mut recipe: Recipe,
        TrainingInputs { dataset, initial_model }: TrainingInputs,
        precision: Precision,
    ) -> Result<Self> {
        let dimension_count = recipe.network.dimensions();
        recipe.start = initial_model.as_ref().map_or(recipe.start, |_| Some(InitialWeights::File));
        let initial_model = match recipe.start {
            Some(InitialWeights::General) => Some(Model::get_general_denoiser(dimension_count)),
            Some(InitialWeights::Paper) => Some(Model::paper(dimension_count)),
            Some(InitialWeights::Segment) => Some(Model::get_segmenter(dimension_count)),
            _ => initial_model.as_ref(),
        };
        ensure!(initial_model.is_some() || recipe.start.is_none(), TrainError::MissingInitialModel);
        if let Some(network) = initial_model.map(Model::network) {
            // A segmenter may gain flows, and never loses them.
            recipe.network = recipe.network.with_flows_of(network);
            if recipe.network != network.with_flows_of(&recipe.network) {
                let expected_toml = toml::to_string(network).expect("a network serializes to TOML");
                return Err(TrainError::NetworkMismatch { expected_toml }.into());
            }
        }
        let mut trainer = Self::compile_recipe(device, recipe, dataset, precision)?;
        if let Some(initial_model) = initial_model {
            let shared_layers = &trainer.training_step.layers[..initial_model.weights.len()];
            initial_model.upload_weights(&mut trainer.program, shared_layers)?;
            trainer.best_model.earlier_recipes = initial_model
                .earlier_recipes
                .iter()
                .chain(&initial_model.recipe)
                .cloned()
                .collect();
            // Validating step 0 ensures that the result is never worse than the initial model.
            trainer.run_validation()?;
        }
        Ok(trainer)
    }

    fn compile_recipe(
        device: &Device,
        mut recipe: Recipe,
        dataset: Option<TrainingDataset>,
        precision: Precision,
    ) -> Result<Self> {
        let dataset_checksum = dataset.as_ref().map(TrainingDataset::compute_checksum);
        recipe.data = if dataset.is_some() { recipe.data.for_dataset() } else { recipe.data };
        recipe.validate()?;
        ensure!(
            dataset.is_some() || recipe.data.simulated.is_none(),
            TrainError::MissingMixedDataset
        );
        let [training_set, validation_set] =
            match (dataset, recipe.data.scenario.zip(recipe.data.images)) {
                (Some(dataset), _) => {
                    prepare_dataset(device, dataset, &recipe)?.split_train_validation()?.map(Some)
                }
                (None, Some((scenario, image_count))) => [
                    Some(TrainingDataset::from_scenario(
                        device,
                        scenario,
                        image_count,
                        &recipe.data,
                        recipe.seed.into(),
                    )?),
                    None,
                ],
                (None, None) => [None, None],
            };
        let mut graph = Graph::default();
        let Recipe { network, loss, optimiser, .. } = &recipe;
        let batch_pipeline = BatchPipeline::from_recipe(&mut graph, device, &recipe, training_set)?;
        let forward_pass = ForwardPass::from_recipe(&mut graph, &recipe, &batch_pipeline);
        let training_step = TrainingStep::from_forward_pass(
            &mut graph,
            forward_pass,
            network,
            *loss,
            optimiser.to_update_rule(),
        );
        let mut program = device.compile(&graph, precision)?;
        let mut best_model = Model::new(network.clone(), recipe.seed.into())?;
        best_model.weight_dtype = recipe.storage.unwrap_or_default();
        (best_model.recipe, best_model.capabilities) =
            (Some(recipe.to_toml()), recipe.derive_capabilities());
        best_model.upload_weights(&mut program, &training_step.layers)?;
        let validator = Validator::new(device, &recipe, validation_set, precision)?;
        Ok(Self {
            recipe,
            batch_pipeline,
            training_step,
            program,
            validator,
            progress: TrainingProgress::default(),
            best_model,
            dataset_checksum,
        })
    }

    /// Resumes from `checkpoint_path`, with the same results as an uninterrupted run.
    ///
    /// If `expected_recipe` is given, it must match the checkpoint's recipe. A run on a dataset
    /// requires the same `dataset` again.
    pub fn from_checkpoint(
        device: &Device,
        checkpoint_path: &Path,
        expected_recipe: Option<&Recipe>,
        dataset: Option<TrainingDataset>,
        precision: Precision,
    ) -> Result<Self> {
        let (mut archive, best_model, recipe, progress) =
            ModelArchive::load(checkpoint_path, |mut archive| {
                let best_model = Model::from_archive(&mut archive)?;
                let progress: Option<TrainingProgress> = archive.get_metadata("progress")?;
                let progress = progress.ok_or(TrainError::NotCheckpoint)?;
                let recipe = Recipe::from_toml(best_model.recipe().unwrap_or_default())?;
                match (recipe.data.requires_dataset(), &dataset) {
                    (true, None) => return Err(TrainError::CheckpointRequiresDataset.into()),
                    (false, Some(_)) => return Err(TrainError::CheckpointRejectsDataset.into()),
                    _ => {}
                }
                let checksum: Option<u32> = archive.get_metadata("examples")?;
                ensure!(
                    checksum == dataset.as_ref().map(TrainingDataset::compute_checksum),
                    TrainError::CheckpointDatasetMismatch
                );
                let matches_recipe = |expected_recipe: &Recipe| {
                    let data = if dataset.is_some() {
                        expected_recipe.data.for_dataset()
                    } else {
                        expected_recipe.data
                    };
                    let network = expected_recipe.network.with_flows_of(&recipe.network);
                    recipe
                        == Recipe { start: recipe.start, network, data, ..expected_recipe.clone() }
                };
                ensure!(
                    expected_recipe.is_none_or(matches_recipe),
                    TrainError::CheckpointRecipeMismatch
                );
                Ok((archive, best_model, recipe, progress))
            })?;
        let mut trainer = Self {
            best_model,
            progress,
            ..Self::compile_recipe(device, recipe, dataset, precision)?
        };
        trainer.best_model.weight_dtype = trainer.recipe.storage.unwrap_or_default();
        for (name, tensor) in trainer.list_state_tensors() {
            let values = archive.take_array(&name, &[tensor.shape().element_count()]);
            trainer
                .program
                .write(tensor, &values.map_err(|error| Error::in_file(checkpoint_path, error))?)?;
        }
        Ok(trainer)
    }

    /// Writes the state for [`Trainer::from_checkpoint`]. [`Model::load`] reads the file as the
    /// best model so far.
    pub fn save_checkpoint(&mut self, output: Output) -> Result<()> {
        let mut archive = self.best_model.to_archive();
        archive.set_metadata("progress", self.progress);
        archive.set_metadata("examples", self.dataset_checksum);
        for (name, tensor) in self.list_state_tensors() {
            let values = self.program.read(tensor)?;
            // Do not overwrite the previous checkpoint with a state that cannot be resumed.
            self.check_divergence(values.iter().all(|value| value.is_finite()))?;
            archive.insert_array(name, vec![values.len()], values);
        }
        archive.save(output, WeightDtype::F32)
    }

    /// Runs one training step, including scene synthesis. Returns the score if a validation is due,
    /// and otherwise reads nothing back from the device.
    pub fn step(&mut self) -> Result<Option<ValidationScore>> {
        let Recipe { seed, optimiser, validation, .. } = self.recipe;
        let step = self.progress.step;
        self.batch_pipeline.upload_batch(
            &mut self.program,
            step,
            SeededRng::new(seed.into(), step),
        )?;
        self.program.write(
            self.training_step.optimizer.learning_rate,
            &[optimiser.compute_learning_rate(step) as f32],
        )?;
        self.program.run()?;
        self.progress.step += 1;
        let is_validation_due = self.progress.step.is_multiple_of(validation.every)
            || self.progress.step == optimiser.steps;
        is_validation_due.then(|| self.run_validation()).transpose()
    }

    /// Waits for the device and returns the last step's loss.
    pub fn read_loss(&mut self) -> Result<f64> {
        let loss = self.program.read(self.training_step.loss)?[0];
        self.check_divergence(loss.is_finite()).map(|()| loss.into())
    }

    /// Returns whether all steps are done or the early stopping criterion is met.
    pub fn is_finished(&self) -> bool {
        self.progress.step >= self.recipe.optimiser.steps
            || self.progress.validations_since_best >= self.recipe.validation.patience
    }

    /// Returns the model with the lowest validation loss so far.
    pub fn best(&self) -> &Model {
        &self.best_model
    }

    /// Returns the step count and the best validation score.
    pub fn progress(&self) -> TrainingProgress {
        self.progress
    }

    /// Returns the recipe of the run.
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// Evaluates the current weights, and stores them as the best model if their loss is the
    /// lowest.
    fn run_validation(&mut self) -> Result<ValidationScore> {
        let mut model = self.best_model.clone();
        for (weights, layer) in model.weights.iter_mut().zip(&self.training_step.layers) {
            self.program.read_into(layer.weights, weights)?;
        }
        let score = self.validator.evaluate_model(&model, self.progress.step)?;
        self.check_divergence(
            score.loss.is_finite()
                && score.gain_db.is_none_or(|gain| gain > DIVERGENCE_THRESHOLD_DB),
        )?;
        self.progress.validations_since_best += 1;
        if self.progress.best.is_none_or(|best| score.loss < best.loss) {
            (self.best_model, self.progress.best, self.progress.validations_since_best) =
                (model, Some(score), 0);
        }
        Ok(score)
    }

    /// Returns a divergence error unless `is_stable`.
    fn check_divergence(&self, is_stable: bool) -> Result<()> {
        match (is_stable, self.progress.step) {
            (true, _) => Ok(()),
            (false, 0) => Err(TrainError::InitialModelDiverged.into()),
            (false, step) => Err(TrainError::Diverged { step }.into()),
        }
    }

    /// Lists the weights and the optimizer state, with their array names in a checkpoint.
    fn list_state_tensors(&self) -> Vec<(String, Tensor)> {
        let weights = self.training_step.layers.iter().map(|layer| layer.weights);
        let tensors = weights.chain(self.training_step.optimizer.state.iter().copied());
        tensors.enumerate().map(|(index, tensor)| (format!("state.{index}"), tensor)).collect()
    }
}

/// Preprocesses `dataset`, and checks that it fits `recipe`.
fn prepare_dataset(
    device: &Device,
    dataset: TrainingDataset,
    recipe: &Recipe,
) -> Result<TrainingDataset> {
    let Recipe { network, data, loss, physics, .. } = recipe;
    let dataset = match (network.is_segmenter(), network.dimensions() == 2) {
        (true, is_planar) => dataset.prepare_for_segmentation(is_planar)?,
        (false, is_planar) => {
            dataset.prepare_for_denoising(device, recipe.derive_capabilities(), is_planar)?
        }
    };
    recipe.validate_physics_targets(dataset.has_images(ImageRole::Source)?)?;
    dataset.validate_crop_size(data.size)?;
    let has_boundary_condition = loss.boundary > 0.0 && physics.value.is_some()
        || loss.slope > 0.0 && physics.slope.is_some();
    let is_uncropped = dataset.frames.iter().all(|frame| frame.grid == data.size);
    ensure!(
        !has_boundary_condition
            || physics.boundaries == BoundarySelection::Inclusions
            || is_uncropped,
        TrainError::CroppedEdgeCondition { crop_size: data.size }
    );
    Ok(dataset)
}
