//! The graph that turns a denoising network's output into a bounded correction to its input.

use super::{ConvLayer, Model, NORMALIZED_NOISE_SIGMA, NetworkGraph};
use crate::Grid;
use crate::graph::{Expr, Graph, PaddingMode, Shape, StencilTap, Tensor};

/// The bound on a correction, in noise sigmas. Noise almost never exceeds it, so a larger
/// correction would only add error.
const MAX_CORRECTION: f32 = 6.0;

/// The RMS Laplacian, in noise sigmas, at which the correction has weight 1/2. At this contrast the
/// network's error is as large as the noise that it could remove.
const HALF_WEIGHT_LAPLACIAN: f64 = 55.0;

/// Returns the bound on the correction of `model` in noise sigmas, or `None` for a restoration
/// model.
pub fn get_max_correction(model: &Model) -> Option<f32> {
    (!model.capabilities.is_restoration_model).then_some(MAX_CORRECTION)
}

/// Builds the graph that computes the correction to an input of size `tile_grid`.
pub fn build_correction_graph(model: &Model, tile_grid: Grid) -> NetworkGraph {
    let mut graph = Graph::default();
    let input = graph.input(Shape::new(1, tile_grid, 1));
    let (correction, layers) = add_correction(&mut graph, model, input);
    NetworkGraph { output: graph.map(correction), graph, input, layers }
}

/// Adds the correction to `input`, and returns it with the layers. Unless `model` is a restoration
/// model, the correction is attenuated where the Laplacian is large.
pub fn add_correction(graph: &mut Graph, model: &Model, input: Tensor) -> (Expr, Vec<ConvLayer>) {
    let (output, layers) = model.network().add_forward_pass(graph, input);
    let mut correction = output - input;
    if !model.capabilities.is_restoration_model {
        correction = correction
            / (build_laplacian_energy(graph, input, model.network().dimensions()).square() + 1.0);
    }
    (correction, layers)
}

/// Builds the local mean of the squared Laplacian of `image`, with the Laplacian in units of
/// [`HALF_WEIGHT_LAPLACIAN`].
fn build_laplacian_energy(graph: &mut Graph, image: Tensor, dimension_count: usize) -> Expr {
    let taps = (0..dimension_count)
        .flat_map(|axis| StencilTap::from_axis_weights(axis, &[1.0, -2.0, 1.0]))
        .collect();
    let energy = (graph.apply_stencil(image, taps, PaddingMode::Nearest)
        / (HALF_WEIGHT_LAPLACIAN * NORMALIZED_NOISE_SIGMA))
        .square();
    (0..dimension_count).fold(energy, |energy, axis| {
        graph
            .apply_stencil(
                energy,
                StencilTap::from_axis_weights(axis, &[1.0 / 3.0; 3]),
                PaddingMode::Nearest,
            )
            .into()
    })
}
