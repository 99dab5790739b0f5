//! The weighted least-squares fit of a sum of Gaussians and a baseline to a window.

use glam::DVec3;
use nalgebra::{DMatrix, DVector};
use pgdl_image::statistics::find_min_max;

use super::samples::compute_dot_product;
use super::window::Window;
use super::{Baseline, Gaussian, MIN_WIDTH};
use crate::filter::add_scaled;
use crate::least_squares::{
    NormalEquations, ParameterBounds, compute_gram_matrix, run_levenberg_marquardt,
};

/// Iteration ends when the chi-square falls by less than this multiple of the reduced chi-square.
const COST_TOLERANCE: f64 = 0.2;
/// The additional relative tolerance of a fit whose cost is far above that of noise.
const MISFIT_TOLERANCE: f64 = 0.005;
/// The largest amplitude, relative to the range of the samples. Saturated spots exceed 1.
const MAX_RELATIVE_AMPLITUDE: f64 = 4.0;
/// The distance by which one fit may move a Gaussian along each axis, in its widths.
const MAX_CENTER_SHIFT: f64 = 2.5;
/// The number of monomials of degree at most 2, for 1, 2 and 3 dimensions.
pub const QUADRATIC_TERM_COUNTS: [usize; 3] = [3, 6, 10];

/// Evaluates the monomials of degree at most 2, with those of fewer dimensions first.
pub fn evaluate_monomials(DVec3 { x, y, z }: DVec3) -> [f64; 10] {
    [1.0, x, x * x, y, x * y, y * y, z, x * z, y * z, z * z]
}

/// A sum of Gaussians that was fitted to a window.
pub struct Mixture {
    pub gaussians: Vec<Gaussian>,
    /// The model minus each sample, over the sample's standard deviation.
    pub residuals: Vec<f32>,
    /// The sum of the squared `residuals`.
    pub cost: f64,
    /// The cost before the fit.
    pub initial_cost: f64,
}

/// The parameterization of a mixture: the parameters of each Gaussian, then the baseline's.
struct MixtureModel<'a> {
    window: &'a Window,
    templates: &'a [Gaussian],
    /// The weighted terms of the baseline, as one column after another.
    baseline_columns: Vec<f32>,
    baseline_term_count: usize,
    gaussian_parameter_count: usize,
}

/// A mixture at the samples of its window, over their standard deviations.
struct Evaluation {
    /// The values of each Gaussian with an amplitude of 1.
    profiles: Vec<Vec<f32>>,
    residuals: Vec<f32>,
}

impl<'a> MixtureModel<'a> {
    fn new(window: &'a Window, templates: &'a [Gaussian]) -> Self {
        let samples = &window.samples;
        let (baseline_term_count, baseline_columns) = match (window.baseline, templates.first()) {
            (Baseline::Zero, _) => (0, Vec::new()),
            (Baseline::Quadratic, Some(first)) => {
                let term_count = QUADRATIC_TERM_COUNTS[first.dimension_count - 1];
                let mut columns = samples.inverse_sigmas.repeat(term_count);
                for (row, offset) in samples.iter_whitened_offsets(first).enumerate() {
                    let entries = columns[row..].iter_mut().step_by(samples.len());
                    entries
                        .zip(evaluate_monomials(offset.as_dvec3()))
                        .for_each(|(entry, monomial)| *entry *= monomial as f32);
                }
                (term_count, columns)
            }
            _ => (1, samples.inverse_sigmas.clone()),
        };
        let gaussian_parameter_count = templates.iter().map(Gaussian::count_parameters).sum();
        Self { window, templates, baseline_columns, baseline_term_count, gaussian_parameter_count }
    }

    fn count_parameters(&self) -> usize {
        self.gaussian_parameter_count + self.baseline_term_count
    }

    fn build_bounds(&self) -> Vec<ParameterBounds> {
        let (min, max) = find_min_max(self.window.samples.iter_values());
        let (min, max) = if self.window.baseline == Baseline::Zero {
            (min.min(0.0), max.max(0.0))
        } else {
            (min, max)
        };
        let max_amplitude = MAX_RELATIVE_AMPLITUDE * (f64::from(max) - f64::from(min)).max(0.0);
        let mut bounds = Vec::new();
        for gaussian in self.templates {
            let shift = MAX_CENTER_SHIFT * gaussian.compute_width().max(1.0);
            bounds.push([
                -max_amplitude,
                gaussian.amplitude.clamp(-max_amplitude, max_amplitude),
                max_amplitude,
            ]);
            let [min_center, max_center] = self.window.center_limits;
            bounds.extend((0..gaussian.dimension_count).map(|axis| {
                [-shift, 0.0, shift].map(|offset| {
                    (gaussian.center[axis] + offset).clamp(min_center[axis], max_center[axis])
                })
            }));
            bounds.extend(gaussian.get_whitening_entries().iter().map(|&(row, column)| {
                let (value, limit) = (gaussian.whitening.col(column)[row], MIN_WIDTH.recip());
                let lower =
                    if row == column { self.window.max_width.recip().min(limit) } else { -limit };
                [lower, value.clamp(lower, limit), limit]
            }));
        }
        bounds.resize(self.count_parameters(), [f64::MIN, 0.0, f64::MAX]);
        bounds
    }

    fn iter_gaussians(&self, mut parameters: &[f64]) -> impl Iterator<Item = Gaussian> {
        self.templates.iter().map(move |template| {
            let gaussian = template.with_parameters(parameters);
            parameters = &parameters[template.count_parameters()..];
            gaussian
        })
    }

    /// Returns the cost of `parameters`, and their evaluation.
    fn evaluate_parameters(&self, parameters: &[f64]) -> (f64, Evaluation) {
        let samples = &self.window.samples;
        let mut residuals: Vec<f32> =
            samples.standardized_values.iter().map(|value| -value).collect();
        let mut profiles = Vec::with_capacity(self.templates.len());
        for gaussian in self.iter_gaussians(parameters) {
            let profile = samples.compute_profile(&gaussian);
            add_scaled(&mut residuals, &profile, gaussian.amplitude as f32);
            profiles.push(profile);
        }
        let columns = self.baseline_columns.chunks(samples.len().max(1));
        for (column, &coefficient) in columns.zip(&parameters[self.gaussian_parameter_count..]) {
            add_scaled(&mut residuals, column, coefficient as f32);
        }
        (compute_dot_product(&residuals, &residuals), Evaluation { profiles, residuals })
    }

    /// Computes the Jacobian of the residuals in column-major order, from each Gaussian's profile.
    fn compute_jacobian(
        &self,
        gaussians: impl Iterator<Item = Gaussian>,
        profiles: &[Vec<f32>],
    ) -> Vec<f32> {
        let samples = &self.window.samples;
        let mut jacobian = Vec::with_capacity(self.count_parameters() * samples.len());
        for (gaussian, profile) in gaussians.zip(profiles) {
            samples.append_derivatives(&gaussian, profile, &mut jacobian);
        }
        jacobian.extend_from_slice(&self.baseline_columns);
        jacobian
    }

    fn build_normal_equations(
        &self,
        parameters: &[f64],
        evaluation: &Evaluation,
    ) -> NormalEquations {
        let Evaluation { profiles, residuals } = evaluation;
        let jacobian = self.compute_jacobian(self.iter_gaussians(parameters), profiles);
        let get_column = |index: usize| &jacobian[index * residuals.len()..][..residuals.len()];
        let size = parameters.len();
        let (mut matrix, mut gradient) = (DMatrix::zeros(size, size), DVector::zeros(size));
        for row in 0..size {
            gradient[row] = compute_dot_product(get_column(row), residuals);
            for column in 0..=row {
                let product = compute_dot_product(get_column(row), get_column(column));
                (matrix[(row, column)], matrix[(column, row)]) = (product, product);
            }
        }
        NormalEquations { matrix, gradient }
    }
}

impl Mixture {
    /// Fits Gaussians to `window` by the Levenberg-Marquardt method, starting from `initial`.
    pub fn fit(initial: &[Gaussian], window: &Window) -> Self {
        let model = MixtureModel::new(window, initial);
        let mut bounds = model.build_bounds();
        let initial_parameters: Vec<f64> = bounds.iter().map(|&[_, value, _]| value).collect();
        let (mut initial_cost, Evaluation { residuals, .. }) =
            model.evaluate_parameters(&initial_parameters);
        // The baseline's constant starts at its optimum.
        if let Some([_, constant, _]) = bounds.get_mut(model.gaussian_parameter_count) {
            *constant = -window.samples.regress_constant(&residuals);
            initial_cost +=
                *constant * compute_dot_product(&window.samples.inverse_sigmas, &residuals);
        }
        let sample_count = window.samples.len().max(1) as f64;
        let (fit, Evaluation { residuals, .. }) = run_levenberg_marquardt(
            &bounds,
            |parameters| model.evaluate_parameters(parameters),
            |parameters, evaluation| model.build_normal_equations(parameters, evaluation),
            COST_TOLERANCE / sample_count
                + MISFIT_TOLERANCE * (1.0 - sample_count / initial_cost).max(0.0).powi(2),
        );
        Self {
            gaussians: model.iter_gaussians(&fit.parameters).collect(),
            residuals,
            cost: fit.cost,
            initial_cost,
        }
    }

    pub fn count_parameters(&self) -> usize {
        self.gaussians.iter().map(Gaussian::count_parameters).sum()
    }

    /// Computes the chi-square of all voxels of `window` per degree of freedom.
    pub fn compute_reduced_chi_square(&self, window: &Window) -> f64 {
        let degrees_of_freedom = window.voxel_count.saturating_sub(self.count_parameters() + 1);
        (self.cost + window.within_block_cost).max(0.0) / degrees_of_freedom.max(1) as f64
    }

    /// Computes the covariance of the parameters under white noise, or `None` if `window` does not
    /// determine them.
    pub fn compute_covariance(&self, window: &Window) -> Option<DMatrix<f64>> {
        let model = MixtureModel::new(window, &self.gaussians);
        let profiles: Vec<Vec<f32>> = self
            .gaussians
            .iter()
            .map(|gaussian| window.samples.compute_profile(gaussian))
            .collect();
        let entries = model.compute_jacobian(self.gaussians.iter().copied(), &profiles);
        // The inverse of an undamped matrix needs double precision.
        let jacobian = DMatrix::from_iterator(
            window.samples.len(),
            model.count_parameters(),
            entries.into_iter().map(f64::from),
        );
        let mut information = compute_gram_matrix(&jacobian);
        // The terms of a quadratic baseline are collinear along an axis of length 2.
        for index in model.gaussian_parameter_count..jacobian.ncols() {
            information[(index, index)] *= 1.0 + 1e-9;
        }
        (jacobian.nrows() > jacobian.ncols()).then_some(information.cholesky()?.inverse())
    }
}
