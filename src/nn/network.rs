//! The architectures, as graph builders.

use serde::{Deserialize, Serialize};

use super::estimator::CELL_SIZE;
use crate::graph::{Axis, Conv, Expr, Graph, PaddingMode, ReceptiveField, Shape, Tensor};
use crate::settings::{ValidationResult, validate_condition, validate_range};
use crate::{Grid, Result};

/// The standard deviation of the noise in a network's input.
///
/// Images are centered and scaled to this noise level, so results do not depend on their units.
pub const NORMALIZED_NOISE_SIGMA: f64 = 0.25;

/// The graph of a network for one image. `output` is not yet marked as a graph output.
pub(crate) struct NetworkGraph {
    pub graph: Graph,
    pub input: Tensor,
    pub output: Tensor,
    pub layers: Vec<ConvLayer>,
}

impl NetworkGraph {
    pub fn compute_receptive_field(&self) -> ReceptiveField {
        self.graph.compute_receptive_field(self.input, self.output)
    }
}

/// An architecture. `EncoderDecoder` and `FoldedUnet` predict a correction that is added to the
/// input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Network {
    /// Eight convolutions on three levels, with two skip connections.
    EncoderDecoder {
        /// The number of spatial dimensions: 2 or 3.
        dimensions: usize,
        /// Channels at full resolution; each level doubles them.
        width: usize,
    },
    /// A residual U-Net that starts at half resolution, after a pixel unshuffle. Its first
    /// filters have zero mean, so the correction is invariant to the local intensity offset.
    FoldedUnet {
        /// The number of spatial dimensions: 2 or 3.
        dimensions: usize,
        /// Channels on each level, finest first.
        widths: Vec<usize>,
        /// Residual blocks on each level, in both the encoder and the decoder. The coarsest level
        /// runs its blocks once.
        blocks: Vec<usize>,
    },
    /// The architecture of `FoldedUnet` with output channels for the object and boundary logits,
    /// and any flows.
    Segmenter {
        /// The number of spatial dimensions: 2 or 3.
        dimensions: usize,
        /// Channels on each level, finest first.
        widths: Vec<usize>,
        /// Residual blocks on each level.
        blocks: Vec<usize>,
        /// Whether it also predicts a flow towards each object's centroid, and normalizes the local
        /// contrast of its input.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        flows: bool,
    },
    /// A 2D U-Net that predicts the local sigma and spectrum of an instrument's noise, and the
    /// expected error of both predictions.
    NoiseEstimator {
        /// Channels on each level, from quarter resolution down.
        widths: Vec<usize>,
        /// Residual blocks on each level.
        blocks: Vec<usize>,
    },
}

/// One convolution of a network that has been added to a graph.
#[derive(Clone, Copy, Debug)]
pub struct ConvLayer {
    /// The dimension count and padding mode.
    pub conv: Conv,
    /// The graph input that holds the weight matrix.
    pub weights: Tensor,
    /// The scale factor of the initial weights. With 0, a residual branch starts as the identity.
    pub(crate) init_gain: f64,
}

impl ConvLayer {
    /// Returns the number of input channels.
    pub fn input_channel_count(self) -> usize {
        self.conv.input_channel_count(self.weights.shape())
    }

    /// Returns the number of output channels.
    pub fn output_channel_count(self) -> usize {
        self.weights.shape().channel_count
    }
}

impl Network {
    /// Returns the number of spatial dimensions, 2 or 3. A 2D network processes a volume slice by
    /// slice.
    pub fn dimensions(&self) -> usize {
        match self {
            Self::EncoderDecoder { dimensions, .. }
            | Self::FoldedUnet { dimensions, .. }
            | Self::Segmenter { dimensions, .. } => *dimensions,
            Self::NoiseEstimator { .. } => 2,
        }
    }

    /// Returns whether the network outputs noise parameters instead of an image.
    pub fn is_noise_estimator(&self) -> bool {
        matches!(self, Self::NoiseEstimator { .. })
    }

    /// Returns whether the network outputs segmentation logits instead of an image.
    pub fn is_segmenter(&self) -> bool {
        matches!(self, Self::Segmenter { .. })
    }

    /// Returns whether the network is a segmenter that predicts flows.
    pub(crate) fn has_flows(&self) -> bool {
        matches!(self, Self::Segmenter { flows: true, .. })
    }

    /// Returns this network, with flows if it is a segmenter and `other` has them.
    pub(crate) fn with_flows_of(&self, other: &Self) -> Self {
        let mut network = self.clone();
        if let Self::Segmenter { flows, .. } = &mut network {
            *flows |= other.has_flows();
        }
        network
    }

    /// Counts the channels of the output.
    pub(crate) fn count_output_channels(&self) -> usize {
        self.build_graph(self.min_input_grid()).output.shape().channel_count
    }

    /// Returns the smallest input grid. Every input size must be a multiple of it along each axis.
    pub fn min_input_grid(&self) -> Grid {
        let length = match self {
            Self::EncoderDecoder { .. } => 4,
            Self::FoldedUnet { widths, .. } | Self::Segmenter { widths, .. } => 1 << widths.len(),
            Self::NoiseEstimator { widths, .. } => (CELL_SIZE / 2) << widths.len(),
        };
        Grid::volume(length, length, if self.dimensions() == 3 { length } else { 1 })
    }

    /// Checks that the dimension count, widths and block counts are in range.
    pub fn validate(&self) -> Result<()> {
        Ok(self.validate_fields()?)
    }

    pub(crate) fn validate_fields(&self) -> ValidationResult {
        validate_condition([2, 3].contains(&self.dimensions()), "dimensions", "must be 2 or 3")?;
        match self {
            Self::EncoderDecoder { width, .. } => validate_range("width", &[*width], 1..=128),
            Self::FoldedUnet { widths, blocks, .. }
            | Self::Segmenter { widths, blocks, .. }
            | Self::NoiseEstimator { widths, blocks } => validate_unet_levels(widths, blocks),
        }
    }

    /// Checks that the network accepts inputs of `size` without padding.
    pub(crate) fn validate_input_size(&self, size: Grid) -> ValidationResult {
        let (dimension_count, alignment) = (self.dimensions(), self.min_input_grid());
        let message =
            format_args!("must have {dimension_count} dimensions for this network, got {size}");
        validate_condition(size.dimension_count() == dimension_count, "size", message)?;
        let is_aligned = size
            .sizes()
            .into_iter()
            .zip(alignment.sizes())
            .all(|(length, multiple)| length > 0 && length % multiple == 0);
        let message =
            format_args!("must be a multiple of {} along each axis, got {size}", alignment.width);
        validate_condition(is_aligned, "size", message)
    }

    /// Builds a graph that applies only this network, to one image of size `grid`.
    pub(crate) fn build_graph(&self, grid: Grid) -> NetworkGraph {
        let mut graph = Graph::default();
        let input = graph.input(Shape::new(1, grid, 1));
        let (output, layers) = self.add_forward_pass(&mut graph, input);
        NetworkGraph { graph, input, output, layers }
    }

    /// Adds the forward pass on `image` to `graph`. Returns the output, and the layers in order.
    pub fn add_forward_pass(&self, graph: &mut Graph, image: Tensor) -> (Tensor, Vec<ConvLayer>) {
        let mut builder = NetworkBuilder::new(graph, self.dimensions());
        let output = match self {
            Self::EncoderDecoder { width, .. } => {
                image + builder.add_encoder_decoder(image, *width)
            }
            Self::FoldedUnet { widths, blocks, .. } => {
                let features = builder.add_unshuffle_stem(image, widths[0]);
                let features = builder.add_unet_levels(features, widths, blocks);
                image + builder.add_shuffle_head(features, 1)
            }
            Self::Segmenter { widths, blocks, flows, .. } => {
                return (builder.add_segmenter(image, widths, blocks, *flows), builder.layers);
            }
            Self::NoiseEstimator { widths, blocks } => {
                return (builder.add_noise_estimator(image, widths, blocks), builder.layers);
            }
        };
        (builder.graph.map(output), builder.layers)
    }

    /// Lists the layers by building a temporary graph for the smallest input.
    pub(crate) fn build_layers(&self) -> Vec<ConvLayer> {
        let mut graph = Graph::default();
        let image = graph.input(Shape::new(1, self.min_input_grid(), 1));
        self.add_forward_pass(&mut graph, image).1
    }
}

fn validate_unet_levels(widths: &[usize], block_counts: &[usize]) -> ValidationResult {
    validate_condition((1..=5).contains(&widths.len()), "widths", "must have 1 to 5 entries")?;
    validate_range("widths", widths, 1..=512)?;
    validate_condition(
        block_counts.len() == widths.len(),
        "blocks",
        "must have as many entries as `widths`",
    )?;
    validate_range("blocks", block_counts, 0..=8)
}

/// Returns convolution `weights` with the bias, which is the last row, set to 0.
pub(super) fn remove_bias(graph: &mut Graph, weights: Tensor) -> Tensor {
    let bias_row = (weights.shape().grid.width - 1) as f64;
    graph.map(Expr::from(weights).gate(Expr::from(bias_row) - Expr::coordinate(Axis::X)))
}

/// Adds layers to a graph and records them in order.
pub(super) struct NetworkBuilder<'a> {
    pub graph: &'a mut Graph,
    pub dimension_count: usize,
    pub layers: Vec<ConvLayer>,
}

impl<'a> NetworkBuilder<'a> {
    pub fn new(graph: &'a mut Graph, dimension_count: usize) -> Self {
        Self { graph, dimension_count, layers: Vec::new() }
    }

    fn add_encoder_decoder(&mut self, image: Tensor, width: usize) -> Tensor {
        let stem = self.add_conv_relu(image, width);
        let fine = self.add_conv_relu(stem, width);
        let pooled = self.graph.avg_pool(fine, self.dimension_count);
        let middle = self.add_conv_relu(pooled, 2 * width);
        let pooled = self.graph.avg_pool(middle, self.dimension_count);
        let coarse = self.add_conv_relu(pooled, 4 * width);
        let coarse = self.add_conv_relu(coarse, 2 * width);
        let middle = self.add_conv_relu(coarse + middle, width);
        let fine = self.add_conv_relu(middle + fine, width);
        self.add_conv(fine, 1, 0.0)
    }

    /// Adds a pixel unshuffle of `image` and a zero-mean convolution to `width` channels.
    pub fn add_unshuffle_stem(&mut self, image: Tensor, width: usize) -> Tensor {
        let unshuffled = self.graph.pixel_unshuffle(image, self.dimension_count);
        let weights = self.add_zero_mean_weights(unshuffled, width);
        let conv = Conv::new(self.dimension_count).with_padding(PaddingMode::Nearest);
        self.graph.conv(conv, unshuffled, weights)
    }

    /// Adds a convolution of `features` and a pixel shuffle, with `channel_count` outputs.
    pub fn add_shuffle_head(&mut self, features: Tensor, channel_count: usize) -> Tensor {
        let output = self.add_conv(features, channel_count << self.dimension_count, 0.0);
        self.graph.pixel_shuffle(output, self.dimension_count)
    }

    /// Recursively adds one U-Net level per entry of `widths`. `features` has `widths[0]` channels.
    pub fn add_unet_levels(
        &mut self,
        features: Tensor,
        widths: &[usize],
        block_counts: &[usize],
    ) -> Tensor {
        let features = self.add_residual_blocks(features, block_counts[0]);
        let Some(&coarse_width) = widths.get(1) else { return features };
        let pooled = self.graph.avg_pool(features, self.dimension_count);
        let coarse = self.add_conv(pooled, coarse_width, 1.0);
        let coarse = self.add_unet_levels(coarse, &widths[1..], &block_counts[1..]);
        let coarse = self.add_conv(coarse, widths[0], 0.3);
        let merged = self.graph.map(features + coarse);
        self.add_residual_blocks(merged, block_counts[0])
    }

    fn add_residual_blocks(&mut self, features: Tensor, block_count: usize) -> Tensor {
        let width = features.shape().channel_count;
        (0..block_count).fold(features, |features, _| {
            let hidden = self.add_conv_relu(features, width);
            let residual = self.add_conv(hidden, width, 0.1);
            self.graph.map(features + residual)
        })
    }

    /// Adds a layer for `image` and returns its weights with the mean of each filter subtracted.
    /// The layer uses nearest padding, because zero padding would create a step at the image edge.
    pub fn add_zero_mean_weights(&mut self, image: Tensor, output_channel_count: usize) -> Tensor {
        let conv = Conv::new(self.dimension_count).with_padding(PaddingMode::Nearest);
        let weights = self.add_layer_weights(conv, image, output_channel_count, 1.0);
        let fan_in = (weights.shape().grid.width - 1) as f64;
        let filters = remove_bias(self.graph, weights);
        let filter_sums = self.graph.sum(filters, Shape::matrix(1, output_channel_count));
        self.graph.map(
            weights - (filter_sums / fan_in).gate(Expr::from(fan_in) - Expr::coordinate(Axis::X)),
        )
    }

    pub fn add_conv_relu(&mut self, input: impl Into<Expr>, output_channel_count: usize) -> Tensor {
        let preactivation = self.add_conv(input, output_channel_count, 2f64.sqrt());
        self.graph.map(Expr::from(preactivation).relu())
    }

    pub fn add_conv(
        &mut self,
        input: impl Into<Expr>,
        output_channel_count: usize,
        init_gain: f64,
    ) -> Tensor {
        let (input, conv) = (self.graph.map(input), Conv::new(self.dimension_count));
        let weights = self.add_layer_weights(conv, input, output_channel_count, init_gain);
        self.graph.conv(conv, input, weights)
    }

    /// Records a layer that convolves `input`, and returns the graph input for its weights.
    pub fn add_layer_weights(
        &mut self,
        conv: Conv,
        input: Tensor,
        output_channel_count: usize,
        init_gain: f64,
    ) -> Tensor {
        let weights =
            self.graph.input(conv.weight_shape(input.shape().channel_count, output_channel_count));
        self.layers.push(ConvLayer { conv, weights, init_gain });
        weights
    }
}
