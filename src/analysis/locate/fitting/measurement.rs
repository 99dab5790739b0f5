//! The standard errors and the goodness of fit of components.

use glam::{DMat3, DVec3};
use nalgebra::DMatrixView;
use rayon::prelude::*;

use super::mixture::Mixture;
use super::window::Window;
use super::{Decomposition, Gaussian, MIN_WIDTH, list_gaussians};
use crate::analysis::locate::GaussianFit;
use crate::analysis::locate::correlation::NoiseCorrelation;

/// Lack of fit rejects a Gaussian only if its RMS exceeds this fraction of the Gaussian's.
const MAX_RELATIVE_MISFIT: f64 = 0.15;
/// The residuals are averaged in this many concentric shells, each half a standard deviation thick.
const SHELL_COUNT: usize = 6;
/// The chi-square of the shell means that noise exceeds with a probability below 0.0001.
const MAX_SHELL_CHI_SQUARE: f64 = 28.0;
/// The z-score at which the chi-square of all voxels is significant.
const MAX_CHI_SQUARE_SCORE: f64 = 4.5;
/// The factor by which the error of an estimated background is larger under a component. It is
/// calibrated for the coverage of confidence intervals on brain phantoms.
const BACKGROUND_ERROR_FACTOR: f64 = 1.9;

/// A component, and its fit unless the residuals reject the Gaussian model.
pub struct MeasuredComponent {
    pub gaussian: Gaussian,
    pub fit: Option<GaussianFit>,
}

impl Decomposition<'_> {
    /// Measures each component. `get_clutter_factor` maps a width to the factor by which filters of
    /// that width vary more than the noise model predicts. Amplitudes are multiplied by `scale`.
    pub fn measure_components(
        &self,
        scale: f64,
        get_clutter_factor: impl Fn(f64) -> f64 + Sync,
    ) -> Vec<MeasuredComponent> {
        let measure_group = |group: &[Gaussian]| {
            let window = Window::for_measurement(self, group);
            let mixture = Mixture::fit(group, &window);
            let covariance = mixture.compute_covariance(&window);
            let chi_square = mixture.compute_reduced_chi_square(&window);
            let mut offset = 0;
            let measure_gaussian = |(&initial, gaussian): (&Gaussian, &Gaussian)| {
                let parameters = offset..offset + gaussian.count_parameters();
                offset = parameters.end;
                let clutter_factor = get_clutter_factor(gaussian.compute_width());
                let is_gaussian = self.is_plausible(gaussian)
                    && gaussian.amplitude * initial.amplitude > 0.0
                    && gaussian.compute_principal_axes().min_width > 1.01 * MIN_WIDTH
                    && !self.has_lack_of_fit(gaussian, &mixture, &window);
                let fit = covariance.as_ref().filter(|_| is_gaussian).map(|covariance| {
                    let covariance = covariance.view_range(parameters.clone(), parameters);
                    let fit = self.describe_fit(gaussian, covariance, clutter_factor, scale);
                    GaussianFit { chi_square, ..fit }
                });
                // The voxels do not determine a narrow Gaussian that lies between them.
                let fit = fit.filter(|fit| fit.amplitude_error < fit.amplitude.abs());
                MeasuredComponent { gaussian: if fit.is_some() { *gaussian } else { initial }, fit }
            };
            group.iter().zip(&mixture.gaussians).map(measure_gaussian).collect::<Vec<_>>()
        };
        self.list_groups()
            .par_iter()
            .flat_map_iter(|group| measure_group(&list_gaussians(group)))
            .collect()
    }

    /// Tests the residuals around `gaussian` for a significant and substantial lack of fit, both
    /// voxel by voxel and in the radial profile.
    fn has_lack_of_fit(&self, gaussian: &Gaussian, mixture: &Mixture, window: &Window) -> bool {
        let (mut shell_sums, mut shell_weights, mut shell_counts) =
            ([0.0; SHELL_COUNT], [f64::MIN_POSITIVE; SHELL_COUNT], [0.0; SHELL_COUNT]);
        let (mut energy, mut excess_energy) = (0.0, 0.0);
        let samples = &window.samples;
        let profile = samples.compute_profile(gaussian);
        for (index, offset) in samples.iter_whitened_offsets(gaussian).enumerate() {
            let shell = (2.0 * offset.length()) as usize;
            if shell < SHELL_COUNT {
                let [residual, value, inverse_sigma] =
                    [&mixture.residuals, &profile, &samples.inverse_sigmas]
                        .map(|values| f64::from(values[index]));
                shell_sums[shell] += residual * inverse_sigma;
                shell_weights[shell] += inverse_sigma.powi(2);
                shell_counts[shell] += 1.0;
                energy += (gaussian.amplitude * value / inverse_sigma).powi(2);
                excess_energy += (residual * residual - 1.0) / inverse_sigma.powi(2);
            }
        }
        let (mut shell_chi_square, mut shell_energy) = (0.0, 0.0);
        for shell in 0..SHELL_COUNT {
            let mean = shell_sums[shell] / shell_weights[shell];
            shell_chi_square += mean * shell_sums[shell];
            shell_energy += mean * mean * shell_counts[shell];
        }
        let inflation = self.compute_variance_inflation(gaussian.compute_width() / 2.0);
        let chi_square_score = (mixture.compute_reduced_chi_square(window) - 1.0)
            / (2.0 * inflation / window.voxel_count as f64).sqrt();
        let max_energy = MAX_RELATIVE_MISFIT.powi(2) * energy;
        shell_chi_square > MAX_SHELL_CHI_SQUARE * inflation && shell_energy > max_energy
            || chi_square_score > MAX_CHI_SQUARE_SCORE && excess_energy > 4.0 * max_energy
    }

    /// Converts `gaussian` and its `covariance` under white noise to world units, and inflates the
    /// covariance for correlated noise. The chi-square is left at 0.
    fn describe_fit(
        &self,
        gaussian: &Gaussian,
        covariance: DMatrixView<f64>,
        clutter_factor: f64,
        scale: f64,
    ) -> GaussianFit {
        let (geometry, coordinates) = (self.geometry, &self.geometry.coordinates);
        let (width, dimension_count) = (gaussian.compute_width(), geometry.dimension_count);
        let background_error = BACKGROUND_ERROR_FACTOR * self.correlation.background_error;
        let correlation = NoiseCorrelation { background_error, ..self.correlation };
        let axis_factors = DVec3::from([0, 1, 2].map(|axis| {
            clutter_factor
                * correlation.compute_derivative_inflation(width, geometry, Some(axis)).sqrt()
        }));
        let mut center_covariance = DMat3::ZERO;
        for (row, column) in (0..dimension_count.pow(2))
            .map(|index| (index % dimension_count, index / dimension_count))
        {
            center_covariance.col_mut(column)[row] = covariance[(1 + row, 1 + column)];
        }
        let transform = coordinates.local_to_world_matrix
            * geometry.voxel_to_local
            * DMat3::from_diagonal(axis_factors)
            * geometry.local_to_voxel;
        let world_covariance = transform * center_covariance * transform.transpose();

        // The logarithm of the width is minus the mean logarithm of the diagonal of `whitening`.
        let diagonal: Vec<(usize, f64)> = (1 + dimension_count..)
            .zip(gaussian.get_whitening_entries())
            .filter(|(_, (row, column))| row == column)
            .map(|(index, &(axis, _))| (index, gaussian.whitening.col(axis)[axis]))
            .collect();
        let log_width_variance = diagonal
            .iter()
            .flat_map(|a| diagonal.iter().map(|b| covariance[(a.0, b.0)] / (a.1 * b.1)))
            .sum::<f64>()
            / diagonal.len().pow(2) as f64;
        // The estimators of the amplitude and the width have about the bandwidth of the center's.
        let long_axes = (0..3).filter(|&axis| geometry.voxels_per_unit[axis] > 0.0);
        let mean_factor =
            long_axes.map(|axis| axis_factors[axis]).sum::<f64>() / dimension_count as f64;
        let axes = gaussian.compute_principal_axes();
        let world_width = width * coordinates.unit_length;
        GaussianFit {
            position: coordinates.map_local_to_world(gaussian.center).into(),
            position_error: [0, 1, 2].map(|axis| world_covariance.col(axis)[axis].abs().sqrt()),
            amplitude: gaussian.amplitude * scale,
            amplitude_error: covariance[(0, 0)].sqrt() * mean_factor * scale,
            width: world_width,
            width_error: world_width * log_width_variance.sqrt() * mean_factor,
            elongation: axes.max_width / axes.min_width,
            chi_square: 0.0,
        }
    }
}
