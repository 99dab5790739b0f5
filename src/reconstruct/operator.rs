//! The forward model: a linear map from an image to its measurements.

use crate::backend::rows::sample_normal;
use crate::graph::{Graph, Shape, Tensor};
use crate::{Device, Precision, Result};

/// A linear map `A` from an image to its measurements, built from the operations of a [`Graph`].
/// Its adjoint is derived by automatic differentiation.
///
/// An image has one sample, and one channel or, if complex, two. Pass an operator to
/// [`Problem::from_operator`](super::Problem::from_operator) to invert it.
///
/// ```
/// use pgdl::graph::{Graph, Shape, Tensor};
/// use pgdl::reconstruct::{LinearOperator, measure_adjoint_error};
/// use pgdl::{Device, Grid};
///
/// struct Binning;
///
/// impl LinearOperator for Binning {
///     fn image_shape(&self) -> Shape {
///         Shape::new(1, Grid::plane(64, 64), 1)
///     }
///
///     fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
///         graph.avg_pool(image, 2)
///     }
///
///     fn typical_eigenvalue(&self) -> f64 {
///         0.25
///     }
/// }
///
/// assert!(measure_adjoint_error(&Device::cpu(), &Binning)? < 1e-6);
/// # Ok::<(), pgdl::Error>(())
/// ```
pub trait LinearOperator {
    /// Returns the shape of the unknown image.
    fn image_shape(&self) -> Shape;

    /// Adds `A * image` to `graph`.
    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor;

    /// Adds `Aᵀ * measurements` to `graph`.
    fn add_adjoint(&self, graph: &mut Graph, measurements: Tensor) -> Tensor {
        graph.apply_adjoint(measurements, self.image_shape(), |graph, image| {
            self.add_forward(graph, image)
        })
    }

    /// Adds a symmetric positive approximation of `(AᵀA + damping * I)⁻¹ * image`, up to a factor.
    fn add_preconditioner(&self, _graph: &mut Graph, image: Tensor, _damping: Tensor) -> Tensor {
        image
    }

    /// Adds the part of `image` that the solver moves along with its anchor: about that in the null space
    /// of `A`, where conjugate gradients converge slowest. Returns `None` if the preconditioner covers it.
    fn add_null_space_part(&self, _graph: &mut Graph, image: Tensor) -> Option<Tensor> {
        Some(image)
    }

    /// Returns a typical eigenvalue of `AᵀA` at the finest detail that is measured.
    fn typical_eigenvalue(&self) -> f64 {
        1.0
    }

    /// Returns the number of preconditioned conjugate-gradient steps that nearly solve a damped
    /// least-squares problem from the previous solution. One is exact if `AᵀA` is a projection.
    fn cg_step_count(&self) -> usize {
        2
    }

    /// Computes the shape of the measurements.
    fn compute_measurement_shape(&self) -> Shape {
        let mut graph = Graph::default();
        let image = graph.input(self.image_shape());
        self.add_forward(&mut graph, image).shape()
    }

    /// Computes `A * image` on `device`.
    fn apply_forward(&self, device: &Device, image: &[f32]) -> Result<Vec<f32>> {
        run_graph(device, self.image_shape(), image, |graph, image| self.add_forward(graph, image))
    }

    /// Computes `Aᵀ * measurements` on `device`.
    fn apply_adjoint(&self, device: &Device, measurements: &[f32]) -> Result<Vec<f32>> {
        run_graph(device, self.compute_measurement_shape(), measurements, |graph, measurements| {
            self.add_adjoint(graph, measurements)
        })
    }
}

/// Runs the adjoint test on `device`: returns `|⟨Ax, y⟩ - ⟨x, Aᵀy⟩| / (‖Ax‖ ‖y‖)` for random `x` and
/// `y`, which is below 1e-6 for a correct operator.
pub fn measure_adjoint_error(device: &Device, operator: &dyn LinearOperator) -> Result<f64> {
    let x = sample_normal_values(operator.image_shape().element_count(), 1);
    let forward = operator.apply_forward(device, &x)?;
    let y = sample_normal_values(forward.len(), 2);
    let difference = compute_dot_product(&forward, &y)
        - compute_dot_product(&x, &operator.apply_adjoint(device, &y)?);
    let norm_product = compute_dot_product(&forward, &forward) * compute_dot_product(&y, &y);
    Ok(difference.abs() / norm_product.sqrt())
}

pub fn sample_normal_values(count: usize, seed: u32) -> Vec<f32> {
    (0..count).map(|index| sample_normal([seed, 0], index as u32)).collect()
}

pub fn compute_dot_product(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Applies to `values`, a tensor of `shape`, the nodes that `add_nodes` adds.
pub fn run_graph(
    device: &Device,
    shape: Shape,
    values: &[f32],
    add_nodes: impl FnOnce(&mut Graph, Tensor) -> Tensor,
) -> Result<Vec<f32>> {
    let mut graph = Graph::default();
    let input = graph.input(shape);
    let output = add_nodes(&mut graph, input);
    graph.output(output);
    let mut program = device.compile(&graph, Precision::F32)?;
    program.write(input, values)?;
    program.run()?;
    Ok(program.read(output)?)
}
