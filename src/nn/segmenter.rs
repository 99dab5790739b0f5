//! The segmenter: a U-Net with outputs for objects, boundaries and, optionally, flows.

use super::network::NetworkBuilder;
use crate::graph::{Axis, Expr, Graph, PaddingMode, StencilTap, Tensor};

/// The output channel with the logit of the probability that a voxel belongs to an object.
pub const OBJECT_CHANNEL: usize = 0;
/// The output channel with the logit of the probability that a face neighbor has another label.
pub const BOUNDARY_CHANNEL: usize = 1;
/// The output channel of the flow along x, which those along y and z follow.
pub const FIRST_FLOW_CHANNEL: usize = 2;

/// The local contrast, in standard deviations of the image, at which the gain is about 1.
const REFERENCE_CONTRAST: f64 = 0.35;
/// Below this local contrast, the gain stops rising.
const MIN_CONTRAST: f64 = 0.015;
/// The gain is the local contrast to this power, so a contrast ratio of 100 becomes about 3.
const GAIN_EXPONENT: f64 = -0.75;

impl NetworkBuilder<'_> {
    /// Adds a segmenter on `image`. One with flows also normalizes the local contrast.
    pub fn add_segmenter(
        &mut self,
        image: Tensor,
        widths: &[usize],
        block_counts: &[usize],
        has_flows: bool,
    ) -> Tensor {
        let mut features = self.add_unshuffle_stem(image, widths[0]);
        if has_flows {
            let gain = compute_contrast_gain(self.graph, image, self.dimension_count);
            features = self.graph.map(features * gain);
        }
        let features = self.add_unet_levels(features, widths, block_counts);
        let mut outputs =
            vec![self.add_shuffle_head(features, 1), self.add_shuffle_head(features, 1)];
        outputs.extend(has_flows.then(|| self.add_shuffle_head(features, self.dimension_count)));
        self.graph.concat(&outputs, Axis::Channel)
    }
}

/// Computes a gain at half resolution that compresses the local contrast of `image`, which is the
/// mean absolute deviation from the local mean.
fn compute_contrast_gain(graph: &mut Graph, image: Tensor, dimension_count: usize) -> Tensor {
    let pool_and_blur = |graph: &mut Graph, values: Tensor, weights: &[f64]| {
        (0..dimension_count).fold(graph.avg_pool(values, dimension_count), |values, axis| {
            let taps = StencilTap::from_axis_weights(axis, weights);
            graph.apply_stencil(values, taps, PaddingMode::Nearest)
        })
    };
    let deviation = image - pool_and_blur(graph, image, &[0.25, 0.5, 0.25]);
    let magnitude = graph.map(deviation.clone().relu() + (deviation * -1.0).relu());
    let contrast = pool_and_blur(graph, magnitude, &[0.1, 0.25, 0.3, 0.25, 0.1]);
    let relative_contrast = (Expr::from(contrast) + MIN_CONTRAST) / REFERENCE_CONTRAST;
    graph.map((relative_contrast.ln() * GAIN_EXPONENT).exp())
}
