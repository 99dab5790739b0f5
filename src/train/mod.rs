//! Training on simulated scenes or on a dataset: losses, optimizers, the training loop and
//! checkpoints.
//!
//! ```
//! use pgdl::train::{Recipe, Trainer};
//! use pgdl::{Device, Precision};
//!
//! let mut recipe = Recipe::built_in("quick2d").unwrap();
//! recipe.optimiser.steps = 3;
//! let mut trainer = Trainer::new(&Device::cpu(), recipe, Precision::F32)?;
//! while !trainer.is_finished() {
//!     trainer.step()?;
//! }
//! assert_eq!(trainer.best().network().dimensions(), 2);
//! # Ok::<(), pgdl::Error>(())
//! ```

mod adapt;
mod batch_pipeline;
mod data_config;
mod data_loader;
mod dataset;
mod dataset_directory;
mod frame;
mod job;
mod loss;
mod muon;
mod noise_estimation;
mod optimizer;
mod optimizer_config;
mod recipe;
mod segmentation;
mod trainer;
mod validator;

pub use self::adapt::Adaptation;
pub(crate) use self::batch_pipeline::BatchPipeline;
pub use self::data_config::{DataConfig, TargetKind};
pub use self::dataset::{TrainingDataset, TrainingExample};
pub use self::job::{TrainingJob, TrainingSummary};
pub use self::loss::{LossConfig, TrainingBatch};
pub use self::optimizer::{OptimizerNodes, UpdateRule};
pub use self::optimizer_config::{LearningRateSchedule, OptimizerConfig, OptimizerMethod};
pub use self::recipe::{InitialWeights, Recipe, ValidationConfig};
pub use self::trainer::{Trainer, TrainingInputs, TrainingProgress};
pub use self::validator::ValidationScore;
use crate::graph::{Graph, PaddingMode, Shape, Tensor};
use crate::nn::{ConvLayer, Network};

/// The nodes of one training step: forward pass, loss, backward pass and update.
#[derive(Clone, Debug)]
pub struct TrainingStep {
    /// The network's output, before the update.
    pub output: Tensor,
    /// The loss of `output`, marked as a graph output.
    pub loss: Tensor,
    /// The layers, whose weights each run of the graph updates.
    pub layers: Vec<ConvLayer>,
    /// The optimizer's learning rate and state.
    pub optimizer: OptimizerNodes,
}

impl TrainingStep {
    /// Adds a training step to a graph.
    pub fn new(
        graph: &mut Graph,
        network: &Network,
        loss_config: LossConfig,
        update_rule: UpdateRule,
        batch: &TrainingBatch,
    ) -> Self {
        let forward_pass = ForwardPass::new(graph, network, loss_config, batch);
        Self::from_forward_pass(graph, forward_pass, network, loss_config, update_rule)
    }

    fn from_forward_pass(
        graph: &mut Graph,
        forward_pass: ForwardPass,
        network: &Network,
        loss_config: LossConfig,
        update_rule: UpdateRule,
    ) -> Self {
        let ForwardPass { input_shape, output, loss, layers } = forward_pass;
        // Loss scaling: each voxel's gradient is then of the order of its error, for any batch
        // shape and term weights.
        let loss_scale = 4.0 * input_shape.voxel_count() as f64 / loss_config.sum_weights();
        // Input layers use nearest padding, and the last `output_count` layers are output layers.
        let output_count =
            1 + usize::from(network.is_segmenter()) + usize::from(network.has_flows());
        let is_hidden = |index: usize, layer: &ConvLayer| {
            index > 0
                && layer.conv.padding_mode == PaddingMode::Zero
                && index + output_count < layers.len()
        };
        let weights: Vec<_> = (0..)
            .zip(&layers)
            .map(|(index, layer)| (layer.weights, is_hidden(index, layer)))
            .collect();
        let optimizer = OptimizerNodes::new(graph, loss, &weights, update_rule, loss_scale);
        Self { output, loss: graph.output(loss), layers, optimizer }
    }
}

/// A forward pass and its loss.
struct ForwardPass {
    input_shape: Shape,
    output: Tensor,
    loss: Tensor,
    layers: Vec<ConvLayer>,
}

impl ForwardPass {
    fn new(
        graph: &mut Graph,
        network: &Network,
        loss_config: LossConfig,
        batch: &TrainingBatch,
    ) -> Self {
        let (output, layers) = network.add_forward_pass(graph, batch.noisy);
        let loss = loss_config.compute_loss(graph, output, batch);
        Self { input_shape: batch.noisy.shape(), output, loss, layers }
    }

    fn from_recipe(graph: &mut Graph, recipe: &Recipe, pipeline: &BatchPipeline) -> Self {
        let Some(batch) = pipeline.estimator_batch else {
            return Self::new(graph, &recipe.network, recipe.loss, &pipeline.batch);
        };
        let (output, layers) = recipe.network.add_forward_pass(graph, batch.image);
        let loss = batch.compute_loss(graph, output);
        Self { input_shape: batch.image.shape(), output, loss, layers }
    }
}
