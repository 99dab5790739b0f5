//! The training batch and loss of a segmenter. Targets depend on whole objects, so batches are
//! assembled on the host.

mod samples;
mod targets;

use rayon::prelude::*;

use self::samples::SampleSource;
use self::targets::compute_targets;
use super::{DataConfig, LossConfig, TrainingBatch, TrainingDataset};
use crate::Result;
use crate::backend::Program;
use crate::graph::{Axis, Expr, Graph, Shape, Tensor};
use crate::nn::{FIRST_FLOW_CHANNEL, Network};
use crate::random::SeededRng;

/// Draws labelled samples, and writes them and their targets to the inputs of a graph.
pub struct SegmentationLoader {
    /// One source per sample of a batch, so that they run in parallel.
    sources: Vec<SampleSource>,
    dataset: TrainingDataset,
    /// The image, the targets and the per-channel loss weights.
    inputs: [Tensor; 3],
}

impl SegmentationLoader {
    pub fn new(
        graph: &mut Graph,
        network: &Network,
        data_config: &DataConfig,
        dataset: Option<TrainingDataset>,
    ) -> Result<(Self, TrainingBatch)> {
        let shape = data_config.batch_shape();
        let target_shape = shape.with_channels(network.count_output_channels());
        let inputs @ [image, target, weight] =
            [shape, target_shape, target_shape].map(|shape| graph.input(shape));
        let sources = (0..data_config.batch)
            .map(|_| SampleSource::new(*data_config, dataset.is_some()))
            .collect::<Result<_>>()?;
        // The loss of a segmenter has no Dirichlet term.
        let boundary_mask = graph.map_to_shape(0.0, shape);
        let batch = TrainingBatch {
            target_mask: weight.into(),
            ..TrainingBatch::new(image, target, boundary_mask)
        };
        Ok((Self { sources, dataset: dataset.unwrap_or_default(), inputs }, batch))
    }

    pub fn upload_batch(&mut self, program: &mut Program, rng: &mut SeededRng) -> Result<()> {
        let Shape { grid, channel_count, .. } = self.inputs[1].shape();
        let seeds: Vec<u64> = self.sources.iter().map(|_| rng.sample_seed()).collect();
        let samples = self.sources.par_iter_mut().zip(seeds).map(|(source, seed)| {
            let sample = source.draw_sample(&self.dataset.frames, &mut SeededRng::new(seed, 0))?;
            let [targets, weights] = compute_targets(&sample, grid, channel_count);
            Ok([sample.values, targets, weights])
        });
        let samples: Vec<_> = samples.collect::<Result<_>>()?;
        for (index, &input) in self.inputs.iter().enumerate() {
            let parts: Vec<&[f32]> = samples.iter().map(|sample| &sample[index][..]).collect();
            program.write(input, &parts.concat())?;
        }
        Ok(())
    }
}

/// Computes the binary cross-entropy of the object and boundary logits, plus the squared error of
/// any flows. `loss_config.boundary` weights the boundary term, and `loss_config.data` the others.
pub fn compute_loss(
    graph: &mut Graph,
    loss_config: LossConfig,
    output: Tensor,
    batch: &TrainingBatch,
) -> Tensor {
    let channel_count = output.shape().channel_count;
    let weight = graph.map_to_shape(batch.target_mask.clone(), output.shape());
    let mut slice_channels = |channels: std::ops::Range<usize>| {
        [output, batch.target, weight]
            .map(|tensor| graph.slice(tensor, Axis::Channel, channels.clone()))
    };
    let [logits, masks, mask_weight] = slice_channels(0..FIRST_FLOW_CHANNEL);
    let flow_tensors = (channel_count > FIRST_FLOW_CHANNEL)
        .then(|| slice_channels(FIRST_FLOW_CHANNEL..channel_count));

    let (positive_part, negative_part) = (Expr::from(logits).relu(), (logits * -1.0).relu());
    let softplus =
        positive_part.clone() + (((positive_part + negative_part) * -1.0).exp() + 1.0).ln();
    let channel_weight = Expr::coordinate(Axis::Channel)
        * (loss_config.boundary - loss_config.data)
        + loss_config.data;
    let mask_loss =
        graph.mean((softplus - logits * masks) * channel_weight * mask_weight, Shape::SCALAR);
    let Some([flows, expected_flows, flow_weight]) = flow_tensors else { return mask_loss };
    let flow_loss = graph.mean((flows - expected_flows).square() * flow_weight, Shape::SCALAR);
    graph.map(mask_loss + flow_loss * loss_config.data)
}
