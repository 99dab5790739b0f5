//! Compute graphs: tensors of static shape, pointwise expressions and a small set of kernels.
//!
//! Gradients and optimizer updates are ordinary nodes, so a whole training step is one graph that a
//! [`Device`](crate::Device) compiles once and runs repeatedly. Builder methods panic on
//! incompatible shapes, as indexing does: those are programming errors, not invalid data.
//!
//! ```
//! use pgdl_engine::graph::{Graph, Shape};
//! use pgdl_engine::{Device, Precision};
//!
//! let mut graph = Graph::default();
//! let x = graph.input(Shape::matrix(3, 1));
//! let energy = graph.sum(x * x, Shape::SCALAR);
//! let gradient = graph.gradients(energy, &[x])[0];
//! graph.output(gradient);
//!
//! let mut program = Device::cpu().compile(&graph, Precision::F32)?;
//! program.write(x, &[1.0, 2.0, 3.0])?;
//! program.run()?;
//! assert_eq!(program.read(gradient)?, [2.0, 4.0, 6.0]);
//! # Ok::<(), pgdl_engine::Error>(())
//! ```

mod autodiff;
mod expr;
mod fourier;
mod kernel;
mod poisson;
mod receptive_field;
mod shape;
mod slicing;
pub mod table;
mod tomography;

use std::sync::Arc;

pub use expr::{BinaryOp, Expr, ExprKind, UnaryOp};
pub use fourier::Fft;
pub use kernel::{Conv, Kernel, PaddingMode, PhantomQuantity, StencilTap};
pub use receptive_field::ReceptiveField;
pub use shape::{Axis, Shape};
pub use tomography::{PointSource, ScanGeometry};

use crate::Grid;

/// The value of one node of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// The index of the node in [`Graph::nodes`].
    pub id: usize,
    shape: Shape,
}

impl Tensor {
    /// Returns the shape.
    #[inline]
    pub fn shape(self) -> Shape {
        self.shape
    }
}

/// The operation of a [`Node`].
#[derive(Clone, Debug)]
pub enum Op {
    /// A tensor that the caller or an update writes.
    Input,
    /// A pointwise expression.
    Map(Expr),
    /// An operation that is not pointwise.
    Kernel(Kernel),
}

/// One operation of a [`Graph`].
#[derive(Clone, Debug)]
pub struct Node {
    /// The operation.
    pub op: Op,
    /// The tensors that the operation reads.
    pub inputs: Vec<Tensor>,
    /// The tensor that the operation produces.
    pub tensor: Tensor,
}

/// A list of operations in topological order.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The nodes, indexed by [`Tensor::id`].
    pub nodes: Vec<Node>,
    /// The tensors that can be read after a run.
    pub outputs: Vec<Tensor>,
    /// Pairs of an input and the value assigned to it at the end of each run.
    pub(crate) updates: Vec<(Tensor, Tensor)>,
    /// Inputs that are written once, at compilation.
    pub(crate) constants: Vec<(Tensor, Arc<[f32]>)>,
    /// Nodes through which no gradient flows.
    detached: Vec<Tensor>,
}

impl Graph {
    /// Adds an input, which is initially zero and keeps its value across runs until it is written.
    pub fn input(&mut self, shape: Shape) -> Tensor {
        self.push_node(Op::Input, Vec::new(), shape)
    }

    /// Adds a tensor of fixed `values`. Clones of the same `values` share one tensor.
    pub fn constant(&mut self, shape: Shape, values: &Arc<[f32]>) -> Tensor {
        assert_eq!(shape.element_count(), values.len(), "wrong element count for shape {shape}");
        let mut constants = self.constants.iter();
        if let Some(&(tensor, _)) =
            constants.find(|(tensor, other)| tensor.shape == shape && Arc::ptr_eq(other, values))
        {
            return tensor;
        }
        let tensor = self.input(shape);
        self.constants.push((tensor, values.clone()));
        tensor
    }

    /// Makes `tensor` readable after a run. Only the dependencies of outputs and updates are
    /// computed.
    pub fn output(&mut self, tensor: Tensor) -> Tensor {
        self.outputs.push(tensor);
        tensor
    }

    /// Assigns `value` to `input` at the end of each run, on the device.
    pub fn update(&mut self, input: Tensor, value: impl Into<Expr>) {
        assert!(matches!(self.nodes[input.id].op, Op::Input), "only an input can be updated");
        assert!(
            self.updates.iter().all(|(updated_input, _)| *updated_input != input),
            "the input already has an update"
        );
        let value = self.push_map(value.into(), input.shape);
        self.updates.push((input, value));
    }

    /// Evaluates `expr` for every element of the broadcast shape of the tensors that it reads.
    pub fn map(&mut self, expr: impl Into<Expr>) -> Tensor {
        let expr = expr.into();
        let shape = expr
            .collect_inputs()
            .iter()
            .fold(Shape::SCALAR, |shape, input| shape.broadcast_with(input.shape));
        self.map_to_shape(expr, shape)
    }

    /// Evaluates `expr` for every element of `shape`.
    pub fn map_to_shape(&mut self, expr: impl Into<Expr>, shape: Shape) -> Tensor {
        let expr = expr.into();
        match *expr.kind() {
            ExprKind::Read(tensor) if tensor.shape == shape => tensor,
            _ => self.push_map(expr, shape),
        }
    }

    /// Adds a copy of `tensor` that [`Graph::gradients`] treats as a constant.
    pub fn detach(&mut self, tensor: Tensor) -> Tensor {
        let copy = self.push_map(tensor.into(), tensor.shape);
        self.detached.push(copy);
        copy
    }

    /// Sums equal blocks of `expr`, reducing it to `shape`.
    pub fn sum(&mut self, expr: impl Into<Expr>, shape: Shape) -> Tensor {
        let terms = self.map(expr);
        if shape.compute_repeat_factors(terms.shape) == [1; 5] {
            return terms;
        }
        self.push_kernel(Kernel::Sum, &[terms], shape)
    }

    /// Averages equal blocks of `expr`, reducing it to `shape`.
    pub fn mean(&mut self, expr: impl Into<Expr>, shape: Shape) -> Tensor {
        let terms = self.map(expr);
        let sum = self.sum(terms, shape);
        self.map(sum * (shape.element_count() as f64 / terms.shape.element_count() as f64))
    }

    /// Averages pairs of voxels along the first `dimension_count` axes of `image`.
    pub fn avg_pool(&mut self, image: Tensor, dimension_count: usize) -> Tensor {
        self.mean(image, image.shape.with_grid(halve_grid(image.shape.grid, dimension_count)))
    }

    /// Convolves `image` with `weights`, which are laid out as [`Conv`] describes.
    pub fn conv(&mut self, conv: Conv, image: Tensor, weights: Tensor) -> Tensor {
        let output_channel_count = weights.shape.channel_count;
        assert_eq!(
            weights.shape,
            conv.weight_shape(image.shape.channel_count, output_channel_count)
        );
        self.push_kernel(
            Kernel::Conv(conv),
            &[image, weights],
            image.shape.with_channels(output_channel_count),
        )
    }

    /// Multiplies the [matrices](Shape::matrix) `left` and `right`. Not differentiable.
    pub fn matmul(&mut self, left: Tensor, right: Tensor) -> Tensor {
        self.push_matmul(left, right, false)
    }

    /// Multiplies the transpose of `left` by `right`. Not differentiable.
    pub fn matmul_transposed(&mut self, left: Tensor, right: Tensor) -> Tensor {
        self.push_matmul(left, right, true)
    }

    fn push_matmul(&mut self, left: Tensor, right: Tensor, is_transposed: bool) -> Tensor {
        let (left_row_count, left_column_count, column_count) =
            (left.shape.voxel_count(), left.shape.channel_count, right.shape.channel_count);
        let (row_count, inner_size) = if is_transposed {
            (left_column_count, left_row_count)
        } else {
            (left_row_count, left_column_count)
        };
        assert_eq!(
            [left.shape, right.shape],
            [
                Shape::matrix(left_row_count, left_column_count),
                Shape::matrix(inner_size, column_count)
            ]
        );
        self.push_kernel(
            Kernel::Matmul { is_transposed },
            &[left, right],
            Shape::matrix(row_count, column_count),
        )
    }

    /// Filters each channel of `expr` with constant `taps`.
    pub fn apply_stencil(
        &mut self,
        expr: impl Into<Expr>,
        taps: Vec<StencilTap>,
        padding_mode: PaddingMode,
    ) -> Tensor {
        let image = self.map(expr);
        self.push_kernel(Kernel::Stencil(taps, padding_mode), &[image], image.shape)
    }

    /// Filters each sample of the single-channel `image` with that sample's `weights`, with mirror
    /// padding. Not differentiable.
    ///
    /// The channels of `weights` are the taps of a centered `window` of odd sizes. The grid of
    /// `weights` tiles the image, so the filter can vary periodically, as interpolation does.
    pub fn apply_periodic_filter(
        &mut self,
        image: Tensor,
        weights: Tensor,
        window: Grid,
    ) -> Tensor {
        assert_eq!(image.shape.channel_count, 1, "a periodic filter requires one channel");
        assert_eq!(
            weights.shape,
            Shape::new(image.shape.batch_size, weights.shape.grid, window.voxel_count())
        );
        self.push_kernel(Kernel::PeriodicFilter { window }, &[image, weights], image.shape)
    }

    /// Moves each 2x2 or 2x2x2 block of `image` into the channels of one voxel. The result's channels
    /// are those of the block's first voxel, then those of the next, with x fastest.
    pub fn pixel_unshuffle(&mut self, image: Tensor, dimension_count: usize) -> Tensor {
        assert!(
            (2..=3).contains(&dimension_count),
            "expected 2 or 3 dimensions, got {dimension_count}"
        );
        let Shape { batch_size, grid, channel_count } = image.shape;
        let shape = Shape::new(
            batch_size,
            halve_grid(grid, dimension_count),
            channel_count << dimension_count,
        );
        self.push_kernel(Kernel::PixelUnshuffle, &[image], shape)
    }

    /// Moves the channels of each voxel of `features` into a 2x2 or 2x2x2 block; the inverse of
    /// [`Graph::pixel_unshuffle`].
    pub fn pixel_shuffle(&mut self, features: Tensor, dimension_count: usize) -> Tensor {
        assert!(
            (2..=3).contains(&dimension_count),
            "expected 2 or 3 dimensions, got {dimension_count}"
        );
        let Shape { batch_size, grid, channel_count } = features.shape;
        let block_voxel_count = 1 << dimension_count;
        assert!(
            channel_count.is_multiple_of(block_voxel_count),
            "channel count {channel_count} is not a multiple of {block_voxel_count}"
        );
        let grid =
            Grid::volume(grid.width * 2, grid.height * 2, grid.depth * block_voxel_count / 4);
        let shape = Shape::new(batch_size, grid, channel_count / block_voxel_count);
        self.push_kernel(Kernel::PixelShuffle, &[features], shape)
    }

    /// Generates white Gaussian noise of unit variance on `grid`, identically on every device.
    ///
    /// `keys` holds two integers below 2^24 for each sample.
    pub fn sample_gaussian_noise(&mut self, keys: Tensor, grid: Grid) -> Tensor {
        assert_eq!(keys.shape, Shape::per_sample(keys.shape.batch_size, 2));
        self.push_kernel(Kernel::Noise, &[keys], Shape::new(keys.shape.batch_size, grid, 1))
    }

    /// Renders `quantity` on `grid` from `tables`, which holds one [layer table](table) per sample.
    pub fn render_phantom(
        &mut self,
        tables: Tensor,
        grid: Grid,
        quantity: PhantomQuantity,
    ) -> Tensor {
        assert_eq!(tables.shape.channel_count, table::COLUMNS);
        self.push_kernel(
            Kernel::Phantom(quantity),
            &[tables],
            Shape::new(tables.shape.batch_size, grid, 1),
        )
    }

    pub(crate) fn push_kernel(
        &mut self,
        kernel: Kernel,
        inputs: &[Tensor],
        shape: Shape,
    ) -> Tensor {
        self.push_node(Op::Kernel(kernel), inputs.to_vec(), shape)
    }

    /// Returns, for each node, whether an output or update depends on it.
    pub fn mark_live_nodes(&self) -> Vec<bool> {
        let mut is_live = self.mark_result_nodes();
        for node in self.nodes.iter().rev() {
            if is_live[node.tensor.id] {
                node.inputs.iter().for_each(|input| is_live[input.id] = true);
            }
        }
        is_live
    }

    /// Returns, for each node, whether it is an output or the new value of an update.
    pub(crate) fn mark_result_nodes(&self) -> Vec<bool> {
        let mut is_result = vec![false; self.nodes.len()];
        let updated_values = self.updates.iter().map(|(_, value)| value);
        self.outputs.iter().chain(updated_values).for_each(|tensor| is_result[tensor.id] = true);
        is_result
    }

    fn push_map(&mut self, expr: Expr, shape: Shape) -> Tensor {
        let inputs = expr.collect_inputs();
        for input in &inputs {
            // Panics unless the input can be broadcast to `shape`.
            input.shape.compute_repeat_factors(shape);
        }
        self.push_node(Op::Map(expr), inputs, shape)
    }

    fn push_node(&mut self, op: Op, inputs: Vec<Tensor>, shape: Shape) -> Tensor {
        assert!(shape.element_count() > 0, "a tensor cannot be empty");
        let tensor = Tensor { id: self.nodes.len(), shape };
        self.nodes.push(Node { op, inputs, tensor });
        tensor
    }
}

/// Halves the first `dimension_count` sizes of `grid`.
fn halve_grid(grid: Grid, dimension_count: usize) -> Grid {
    let mut sizes = grid.sizes();
    for size in &mut sizes[..dimension_count] {
        assert!(*size % 2 == 0, "cannot halve grid {grid}: size {size} is odd");
        *size /= 2;
    }
    sizes.into()
}
