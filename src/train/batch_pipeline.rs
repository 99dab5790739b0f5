//! Builds the inputs and targets of a training step, with the normalization used at inference.

use super::data_loader::{DataLoader, ImageBatch};
use super::noise_estimation::EstimatorBatch;
use super::segmentation::SegmentationLoader;
use super::{DataConfig, Recipe, TargetKind, TrainingBatch, TrainingDataset};
use crate::backend::Program;
use crate::error::TrainError;
use crate::graph::{Expr, Graph, Tensor};
use crate::instrument::RandomInputs;
use crate::nn::NORMALIZED_NOISE_SIGMA;
use crate::physics::{Equation, PhysicsConstraints};
use crate::random::SeededRng;
use crate::{Device, Result};

/// The factor a of Recorrupted-to-Recorrupted training, used without clean targets. For new noise n
/// of the image's sigma, the input gets + a n and the target - n / a, so their noise is
/// independent.
const RECORRUPTION_NOISE_SCALE: f64 = 0.5;
/// Without clean targets, inpainting is trained by masking additional voxels. This is their
/// fraction relative to the fraction of missing voxels.
const ADDED_MASKING_RATIO: f64 = 0.3;

/// The graph nodes that produce a [`TrainingBatch`], and the loaders that fill their inputs.
pub struct BatchPipeline {
    data_loader: DataLoader,
    random_inputs: RandomInputs,
    pub batch: TrainingBatch,
    /// Present if a noise estimator is trained.
    pub(super) estimator_batch: Option<EstimatorBatch>,
    /// The clean image in the network's units, and a mask that is 1 where it is defined.
    pub ground_truth: Option<(Tensor, Expr)>,
}

impl BatchPipeline {
    pub fn from_recipe(
        graph: &mut Graph,
        device: &Device,
        recipe: &Recipe,
        dataset: Option<TrainingDataset>,
    ) -> Result<Self> {
        if recipe.network.is_segmenter() {
            let (loader, batch) =
                SegmentationLoader::new(graph, &recipe.network, &recipe.data, dataset)?;
            return Ok(Self {
                data_loader: DataLoader::Segmentation(Box::new(loader)),
                random_inputs: RandomInputs::default(),
                batch,
                estimator_batch: None,
                ground_truth: None,
            });
        }
        let Some(scenario) = recipe.data.scenario.filter(|_| recipe.network.is_noise_estimator())
        else {
            return Self::new(graph, device, &recipe.data, recipe.physics, dataset);
        };
        let (data_loader, images) =
            DataLoader::from_scenario(graph, device, scenario, &recipe.data)?;
        let instrument_outputs = images
            .instrument_outputs
            .expect("a validated noise estimator recipe has an instrument");
        let mut random_inputs = RandomInputs::default();
        let estimator_batch =
            Some(EstimatorBatch::new(graph, &mut random_inputs, instrument_outputs));
        let batch = TrainingBatch::new(
            instrument_outputs.noisy,
            instrument_outputs.expected,
            instrument_outputs.variance,
        );
        Ok(Self { data_loader, random_inputs, batch, estimator_batch, ground_truth: None })
    }

    /// Adds a pipeline to `graph` that crops `dataset` or, without one, simulates new scenes.
    pub fn new(
        graph: &mut Graph,
        device: &Device,
        data_config: &DataConfig,
        physics: PhysicsConstraints,
        dataset: Option<TrainingDataset>,
    ) -> Result<Self> {
        let shape = data_config.batch_shape();
        let is_directional = matches!(physics.equation, Equation::Transport { .. })
            || data_config.degradation.motion > 0.0;
        let (data_loader, images) = match (dataset, data_config.scenario) {
            (Some(dataset), _) => DataLoader::from_dataset(
                graph,
                dataset,
                shape,
                data_config.mirror && !is_directional,
            )?,
            (None, Some(scenario)) => {
                DataLoader::from_scenario(graph, device, scenario, data_config)?
            }
            (None, None) => return Err(TrainError::MissingData.into()),
        };
        let mut random_inputs = RandomInputs::default();
        let ImageBatch { noisy, mean, sigma, .. } = images;
        let valid_mask = images.valid_mask.map_or(1.0.into(), Expr::from);
        // The network inpaints simulated missing voxels. Other invalid voxels are outside the
        // domain.
        let (mut input_mask, domain_mask) = match data_config.degradation.has_missing_data() {
            true => (valid_mask.clone(), 1.0.into()),
            false => (1.0.into(), valid_mask.clone()),
        };

        let (mut input, mut input_sigma) = (noisy - mean, Expr::from(sigma));
        let (target, target_mask) = match (data_config.targets, images.clean) {
            (TargetKind::Noisy, _) => {
                let noise = random_inputs.add_gaussian_noise_input(graph, shape) * sigma;
                let target = input.clone() - noise.clone() / RECORRUPTION_NOISE_SCALE;
                (input, input_sigma) = (
                    input + noise * RECORRUPTION_NOISE_SCALE,
                    input_sigma * RECORRUPTION_NOISE_SCALE.hypot(1.0),
                );
                if let Some(added_mask) = data_config.degradation.build_valid_mask(
                    graph,
                    &mut random_inputs,
                    shape,
                    ADDED_MASKING_RATIO,
                ) {
                    input_mask = input_mask * added_mask;
                }
                (target, valid_mask)
            }
            (_, Some(clean)) => (clean - mean, domain_mask.clone()),
            (_, None) => return Err(TrainError::MissingCleanImages.into()),
        };
        let scale = graph.map(Expr::from(NORMALIZED_NOISE_SIGMA) / input_sigma);
        let (noisy, target) = (graph.map(input * scale * input_mask), graph.map(target * scale));
        let labels = images.labels.unwrap_or_else(|| graph.map_to_shape(0.0, shape));
        let boundary_mask = physics.boundaries.build_mask(graph, labels);
        let ground_truth =
            images.clean.map(|clean| (graph.map((clean - mean) * scale), domain_mask.clone()));
        let batch = TrainingBatch {
            target_mask,
            domain_mask,
            labels: labels.into(),
            physics,
            source: images.source.map(Expr::from).or(physics.source.map(Expr::from)),
            offset: mean.into(),
            scale: scale.into(),
            ..TrainingBatch::new(noisy, target, boundary_mask)
        };
        Ok(Self { data_loader, random_inputs, batch, estimator_batch: None, ground_truth })
    }

    /// Draws the samples for `step` from `rng`, and writes them to `program`.
    pub fn upload_batch(
        &mut self,
        program: &mut Program,
        step: u64,
        mut rng: SeededRng,
    ) -> Result<()> {
        let batch_size = self.batch.noisy.shape().batch_size;
        self.data_loader.upload_batch(program, step * batch_size as u64, &mut rng)?;
        self.random_inputs
            .upload_values(program, &(0..batch_size).map(|_| rng.sample_seed()).collect::<Vec<_>>())
    }
}
