//! The inverse problem of one frame: a forward model, a data term and a prior.

use std::sync::Arc;

use super::conjugate_gradient::LeastSquaresSolver;
use super::data_term::DataTerm;
use super::operator::LinearOperator;
use super::prior::Prior;
use super::schedule::Artifact;
use super::solver::Solution;
use super::validation::is_index_selected;
use crate::graph::{Graph, Shape, Tensor};
use crate::{Device, Result};

/// A forward model with its classical inverse and its conventions.
pub trait Modality: LinearOperator {
    /// Computes the classical estimate from the values of `data` that have a positive weight. Its
    /// regularization, if any, is divided by `strength`.
    fn reconstruct_direct(
        &self,
        device: &Device,
        data: &DataTerm,
        strength: f64,
    ) -> Result<Vec<f32>>;

    /// Converts the solver's `image` to an output frame, by cropping it or taking its magnitude.
    fn extract_output_image(&self, image: &[f32]) -> Vec<f32> {
        image.to_vec()
    }

    /// Computes the fraction of the image's components that `data` measures.
    fn compute_measured_fraction(&self, data: &DataTerm) -> f64 {
        (data.count_measurements() as f64 / self.image_shape().element_count() as f64).min(1.0)
    }

    /// Returns the main error of the direct estimate.
    fn get_artifact(&self) -> Artifact {
        Artifact::Streaks
    }

    /// Returns whether measurement `index` is withheld for validation.
    fn is_held_out(&self, index: usize) -> bool {
        is_index_selected(index)
    }

    /// Returns the indices of the output voxels that are copied unchanged from the input.
    fn passthrough_indices(&self) -> &[usize] {
        &[]
    }

    /// Describes the likely cause of measurements that the model does not explain.
    fn describe_mismatch(&self) -> &'static str;
}

pub struct FrameProblem {
    pub modality: Box<dyn Modality>,
    pub data: DataTerm,
    pub prior: Prior,
}

impl FrameProblem {
    pub fn solve_directly(&self, device: &Device, strength: f64) -> Result<Solution> {
        let image = self.modality.reconstruct_direct(device, &self.data, strength)?;
        let mut residual = self.data.values.clone();
        crate::filter::add_scaled(
            &mut residual,
            &self.modality.apply_forward(device, &image)?,
            -1.0,
        );
        Ok(Solution { image, residual, network_weight: 0.0 })
    }
}

/// A caller's operator, whose classical inverse is Tikhonov regularization.
pub struct CustomOperator(pub Arc<dyn LinearOperator>);

impl LinearOperator for CustomOperator {
    fn image_shape(&self) -> Shape {
        self.0.image_shape()
    }

    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        self.0.add_forward(graph, image)
    }

    fn add_adjoint(&self, graph: &mut Graph, measurements: Tensor) -> Tensor {
        self.0.add_adjoint(graph, measurements)
    }

    fn add_preconditioner(&self, graph: &mut Graph, image: Tensor, damping: Tensor) -> Tensor {
        self.0.add_preconditioner(graph, image, damping)
    }

    fn add_null_space_part(&self, graph: &mut Graph, image: Tensor) -> Option<Tensor> {
        self.0.add_null_space_part(graph, image)
    }

    fn typical_eigenvalue(&self) -> f64 {
        self.0.typical_eigenvalue()
    }

    fn cg_step_count(&self) -> usize {
        self.0.cg_step_count()
    }
}

impl Modality for CustomOperator {
    fn reconstruct_direct(
        &self,
        device: &Device,
        data: &DataTerm,
        strength: f64,
    ) -> Result<Vec<f32>> {
        // The optimal damping for an image with a flat spectrum.
        let noise_ratio = (data.sigma / data.compute_rms(&data.values).max(1e-30)).clamp(1e-3, 1e3);
        let damping = self.typical_eigenvalue() * noise_ratio.powi(2) / strength;
        let mut solver = LeastSquaresSolver::new(device, self, data, None)?;
        solver.run_steps(damping, f64::MAX, 4 * self.cg_step_count())?;
        solver.read_image()
    }

    fn extract_output_image(&self, image: &[f32]) -> Vec<f32> {
        match self.image_shape().channel_count {
            1 => image.to_vec(),
            _ => image
                .as_chunks()
                .0
                .iter()
                .map(|&[real, imaginary]| f32::hypot(real, imaginary))
                .collect(),
        }
    }

    fn describe_mismatch(&self) -> &'static str {
        "the operator or the sigma may not match the measurements"
    }
}
