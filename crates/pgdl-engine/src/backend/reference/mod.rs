//! The reference back end: plain `f64` loops over the graph, with no fusion or buffer planning.

mod operators;

use super::{Executor, rows};
use crate::graph::{Conv, Expr, ExprKind, Graph, Kernel, Node, Op, Shape, Tensor};
use crate::{Grid, Result};

/// Runs a graph in `f64`. It is slow, and every other back end is tested against it.
#[derive(Clone, Debug)]
pub struct ReferenceExecutor {
    graph: Graph,
    values: Vec<Vec<f64>>,
}

impl ReferenceExecutor {
    /// Creates an executor for `graph`, with every input set to zero.
    pub fn new(graph: &Graph) -> Self {
        let initialize_values = |node: &Node| match node.op {
            Op::Input => vec![0.0; node.tensor.shape().element_count()],
            _ => Vec::new(),
        };
        Self { graph: graph.clone(), values: graph.nodes.iter().map(initialize_values).collect() }
    }

    /// Returns the values of `tensor`: an input, or a node that the last run computed.
    pub fn values(&self, tensor: Tensor) -> &[f64] {
        &self.values[tensor.id]
    }

    /// Returns the values of `input` for modification.
    pub fn values_mut(&mut self, input: Tensor) -> &mut [f64] {
        &mut self.values[input.id]
    }

    /// Computes the outputs, then applies the updates.
    pub fn evaluate_graph(&mut self) {
        for (node, is_live) in self.graph.nodes.iter().zip(self.graph.mark_live_nodes()) {
            let shape = node.tensor.shape();
            self.values[node.tensor.id] = match &node.op {
                Op::Map(expr) if is_live => iter_coordinates(shape)
                    .map(|coordinates| self.evaluate_expr(expr, shape, coordinates))
                    .collect(),
                Op::Kernel(kernel) if is_live => self.evaluate_kernel(kernel, &node.inputs, shape),
                _ => continue,
            };
        }
        for (input, value) in &self.graph.updates {
            self.values[input.id] = self.values[value.id].clone();
        }
    }

    fn evaluate_expr(&self, expr: &Expr, shape: Shape, coordinates: [usize; 5]) -> f64 {
        match expr.kind() {
            ExprKind::Constant(value) => *value,
            ExprKind::Read(tensor) => {
                self.values[tensor.id][compute_broadcast_index(tensor.shape(), shape, coordinates)]
            }
            ExprKind::Coordinate(axis) => coordinates[*axis as usize] as f64,
            ExprKind::Unary(op, operand) => {
                op.apply(self.evaluate_expr(operand, shape, coordinates))
            }
            ExprKind::Binary(op, left, right) => op.apply(
                self.evaluate_expr(left, shape, coordinates),
                self.evaluate_expr(right, shape, coordinates),
            ),
        }
    }

    fn evaluate_kernel(&self, kernel: &Kernel, inputs: &[Tensor], shape: Shape) -> Vec<f64> {
        let (first_input, first_shape) = (self.values(inputs[0]), inputs[0].shape());
        let get_second_input = || self.values(inputs[1]);
        let mut output = vec![0.0; shape.element_count()];
        match *kernel {
            // The three convolution passes are the derivatives of one trilinear form with respect
            // to each of its factors.
            Kernel::Conv(conv) => {
                let weights = get_second_input();
                let add_product =
                    |input_index: Option<usize>, weight_index: usize, index: usize| {
                        output[index] +=
                            input_index.map_or(1.0, |i| first_input[i]) * weights[weight_index];
                    };
                visit_conv_products(conv, first_shape, shape.channel_count, add_product);
            }
            Kernel::ConvInputGradient(conv) => {
                let weights = get_second_input();
                let add_product =
                    |index: Option<usize>, weight_index: usize, output_index: usize| {
                        if let Some(index) = index {
                            output[index] += weights[weight_index] * first_input[output_index];
                        }
                    };
                visit_conv_products(conv, shape, first_shape.channel_count, add_product);
            }
            Kernel::ConvWeightGradient(conv) => {
                let gradient = get_second_input();
                let add_product =
                    |input_index: Option<usize>, index: usize, output_index: usize| {
                        output[index] +=
                            input_index.map_or(1.0, |i| first_input[i]) * gradient[output_index];
                    };
                visit_conv_products(conv, first_shape, shape.channel_count, add_product);
            }
            Kernel::Matmul { is_transposed } => {
                let right_rows = get_second_input().chunks_exact(shape.channel_count);
                for (row, output_row) in output.chunks_exact_mut(shape.channel_count).enumerate() {
                    for (inner_index, right_row) in right_rows.clone().enumerate() {
                        let (left_row, left_column) =
                            if is_transposed { (inner_index, row) } else { (row, inner_index) };
                        let left = first_input[left_row * first_shape.channel_count + left_column];
                        output_row
                            .iter_mut()
                            .zip(right_row)
                            .for_each(|(sum, right)| *sum += left * right);
                    }
                }
            }
            Kernel::Fft(fft) => {
                operators::add_fourier_sums(fft, (first_input, first_shape), (&mut output, shape));
            }
            Kernel::Radon { geometry, is_adjoint } => {
                let [input_grid, grid] = [first_shape.grid, shape.grid];
                operators::visit_projection_weights(
                    geometry,
                    if is_adjoint { [grid, input_grid] } else { [input_grid, grid] },
                    get_second_input(),
                    |pixel_index, ray_index, weight| match is_adjoint {
                        true => output[pixel_index] += weight * first_input[ray_index],
                        false => output[ray_index] += weight * first_input[pixel_index],
                    },
                );
            }
            Kernel::Sum => {
                for (value, coordinates) in first_input.iter().zip(iter_coordinates(first_shape)) {
                    output[compute_broadcast_index(shape, first_shape, coordinates)] += value;
                }
            }
            _ => {
                let inputs: Vec<_> =
                    inputs.iter().map(|&input| (self.values(input), input.shape())).collect();
                for (row, output_row) in
                    output.chunks_mut(shape.grid.width * shape.channel_count).enumerate()
                {
                    rows::compute_row(kernel, &inputs, shape, row, output_row);
                }
            }
        }
        output
    }
}

/// Calls `visit` with the input, weight and output index of every product of a convolution. The
/// input index is `None` for the bias.
fn visit_conv_products(
    conv: Conv,
    input_shape: Shape,
    output_channel_count: usize,
    mut visit: impl FnMut(Option<usize>, usize, usize),
) {
    let (grid, input_channel_count) = (input_shape.grid, input_shape.channel_count);
    let window = Grid::from(conv.kernel_size());
    for voxel in 0..input_shape.voxel_count() {
        let sample_start = voxel - voxel % grid.voxel_count();
        let position = grid.unravel_index(voxel % grid.voxel_count());
        let mut visit_weight_row = |input_index: Option<usize>, weight_row: usize| {
            (0..output_channel_count).for_each(|channel| {
                visit(
                    input_index,
                    weight_row * output_channel_count + channel,
                    voxel * output_channel_count + channel,
                )
            });
        };
        for (tap, tap_position) in window.iter_positions().enumerate() {
            let neighbor = [0, 1, 2].map(|axis| {
                let index = (position[axis] + tap_position[axis]) as isize
                    - window.sizes()[axis] as isize / 2;
                conv.padding_mode.resolve_index(index, grid.sizes()[axis])
            });
            if let [Some(x), Some(y), Some(z)] = neighbor {
                let start = (sample_start + grid.linear_index([x, y, z])) * input_channel_count;
                (0..input_channel_count).for_each(|channel| {
                    visit_weight_row(Some(start + channel), tap * input_channel_count + channel)
                });
            }
        }
        visit_weight_row(None, conv.tap_count() * input_channel_count);
    }
}

/// Iterates over the five coordinates of every element of `shape`, in memory order.
fn iter_coordinates(shape: Shape) -> impl Iterator<Item = [usize; 5]> {
    (0..shape.element_count()).map(move |mut index| {
        shape.extents().map(|extent| {
            let coordinate = index % extent;
            index /= extent;
            coordinate
        })
    })
}

/// Computes the index of the element of `source_shape` that is broadcast to `coordinates` in
/// `target_shape`.
fn compute_broadcast_index(
    source_shape: Shape,
    target_shape: Shape,
    coordinates: [usize; 5],
) -> usize {
    let (source_extents, target_extents) = (source_shape.extents(), target_shape.extents());
    (0..5).rev().fold(0, |index, axis| {
        index * source_extents[axis]
            + coordinates[axis] * source_extents[axis] / target_extents[axis]
    })
}

impl Executor for ReferenceExecutor {
    fn write(&mut self, input: Tensor, values: &[f32]) -> Result<()> {
        self.values[input.id] = values.iter().map(|&value| value.into()).collect();
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.evaluate_graph();
        Ok(())
    }

    fn read(&mut self, tensor: Tensor, destination: &mut [f32]) -> Result<()> {
        destination
            .iter_mut()
            .zip(self.values(tensor))
            .for_each(|(element, &value)| *element = value as f32);
        Ok(())
    }
}
