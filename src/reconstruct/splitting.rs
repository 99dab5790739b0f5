//! The vector updates of ADMM, on the device.

use crate::backend::{DeviceBuffer, Program};
use crate::graph::{Axis, Expr, Graph, Shape, Tensor};
use crate::{Device, Grid, Precision, Result};

/// The lower bound of an image that may be negative.
const NO_LOWER_BOUND: f64 = -1e30;

/// The parameters of one update.
pub struct UpdateWeights {
    pub dual_weight: f64,
    pub momentum: f64,
    pub mean_weight: f64,
    /// Whether negative values of the first channel become 0.
    pub is_clamped: bool,
}

/// The dual variable and the last denoised image. One program runs before and after the denoiser.
pub struct SplittingState {
    program: Program,
    input: Tensor,
    /// Whether the input is the denoiser's output, and then the [`UpdateWeights`].
    parameters: Tensor,
    output: Tensor,
    mean: Tensor,
}

impl SplittingState {
    pub fn new(device: &Device, shape: Shape) -> Result<Self> {
        let graph = &mut Graph::default();
        // `dual` holds the dual variable between iterations, and the denoiser's input within one.
        let [input, dual, previous, mean] = [(); 4].map(|()| graph.input(shape));
        let parameters = graph.input(Shape::matrix(5, 1));
        let [is_denoised, dual_weight, momentum, mean_weight, lower_bound] =
            [0, 1, 2, 3, 4].map(|index| graph.slice(parameters, Axis::X, index..index + 1));
        let select = |before: Expr, after: Expr| {
            before.gate(Expr::from(1.0) - is_denoised) + after.gate(is_denoised)
        };
        let lower_bounds = graph.map_to_shape(
            lower_bound + Expr::coordinate(Axis::Channel) * NO_LOWER_BOUND,
            Shape { grid: Grid::plane(shape.grid.width, 1), ..shape },
        );
        let estimate = graph.map(select(previous.into(), Expr::from(input).max(lower_bounds)));
        let next_dual = graph.map(select(input + dual, (dual - estimate) * dual_weight));
        let output = graph
            .map(select(next_dual.into(), estimate + (estimate - previous) * momentum - next_dual));
        graph.output(output);
        graph.update(dual, next_dual);
        graph.update(previous, estimate);
        graph.update(mean, mean + (estimate - mean) * mean_weight);
        Ok(Self {
            program: device.compile(graph, Precision::F32)?,
            input,
            parameters,
            output,
            mean,
        })
    }

    fn run_program(&mut self, buffer: &mut DeviceBuffer, parameters: [f64; 5]) -> Result<()> {
        self.program.copy_from_buffer(self.input, buffer)?;
        self.program.write(self.parameters, &parameters.map(|value| value as f32))?;
        self.program.run()?;
        Ok(self.program.copy_to_buffer(self.output, buffer)?)
    }

    /// Converts `buffer` from the data-consistent image to the denoiser's input.
    pub fn add_dual(&mut self, buffer: &mut DeviceBuffer) -> Result<()> {
        self.run_program(buffer, [0.0; 5])
    }

    /// Converts `buffer` from the denoiser's output to the next anchor.
    pub fn update_variables(
        &mut self,
        buffer: &mut DeviceBuffer,
        weights: UpdateWeights,
    ) -> Result<()> {
        let lower_bound = if weights.is_clamped { 0.0 } else { NO_LOWER_BOUND };
        self.run_program(
            buffer,
            [1.0, weights.dual_weight, weights.momentum, weights.mean_weight, lower_bound],
        )
    }

    /// Copies the running mean of the denoised images to `buffer`.
    pub fn copy_mean(&mut self, buffer: &mut DeviceBuffer) -> Result<()> {
        Ok(self.program.copy_to_buffer(self.mean, buffer)?)
    }
}
