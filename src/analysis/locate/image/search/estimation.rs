//! Estimates the background and the noise from what the components leave.

use super::{BackgroundEstimator, MIN_LOW_PASS_INDEX, Search, SearchSettings};
use crate::analysis::locate::fitting::Baseline;
use crate::analysis::locate::image::background::{fit_low_pass, fit_quadratic};
use crate::analysis::locate::image::noise_model::NoiseModel;
use crate::analysis::locate::image::scale_space::{
    FILTER_WIDTHS, FilterResponse, compute_response_std, compute_threshold, standardize_residual,
};

/// A clutter factor above this shows that the background is not quadratic.
const MAX_QUADRATIC_CLUTTER: f64 = 2.0;

impl Search<'_> {
    /// Measures the clutter at the scales of a background again, without the new components.
    pub(super) fn update_coarse_clutter_factors(&mut self) {
        let coarse_indices = MIN_LOW_PASS_INDEX..self.clutter_factors.len();
        let has_clutter =
            coarse_indices.clone().any(|index| self.clutter_factors[index] > MAX_QUADRATIC_CLUTTER);
        if self.background != BackgroundEstimator::Quadratic || !has_clutter {
            return;
        }
        let standardized = standardize_residual(&self.decomposition);
        for index in coarse_indices {
            let (width, decomposition) = (FILTER_WIDTHS[index], &self.decomposition);
            let model_std =
                compute_response_std(width, &decomposition.correlation, decomposition.geometry);
            let response = FilterResponse::new(&standardized, width, decomposition);
            self.clutter_factors[index] = (response.empirical_std / model_std).max(1.0);
        }
    }

    /// Returns the index of the narrowest coarse filter whose response has clutter.
    fn find_low_pass_index(&self) -> Option<usize> {
        (MIN_LOW_PASS_INDEX..self.clutter_factors.len())
            .find(|&index| self.clutter_factors[index] > MAX_QUADRATIC_CLUTTER)
    }

    /// Switches from a quadratic to a low-pass background if the residual has coarse structure.
    /// Returns whether it did.
    pub(super) fn select_low_pass_background(&mut self) -> bool {
        let index = self
            .find_low_pass_index()
            .filter(|_| self.background == BackgroundEstimator::Quadratic);
        if let Some(index) = index {
            self.remove_insignificant_components();
            self.background = BackgroundEstimator::LowPass(index);
            self.decomposition.baseline = Baseline::Constant;
            self.update_background();
            self.update_noise_model();
        }
        index.is_some()
    }

    /// Estimates the background again, from the frame minus the components.
    pub(super) fn update_background(&mut self) {
        let SearchSettings { frame, geometry, .. } = self.settings;
        let decomposition = &mut self.decomposition;
        if let BackgroundEstimator::LowPass(_) = self.background {
            // Repeated filtering of the residual would raise the cutoff frequency.
            let negated_background: Vec<f32> = decomposition
                .corrected
                .iter()
                .zip(&frame.values)
                .map(|(corrected, value)| corrected - value)
                .collect();
            decomposition.add_background(&negated_background);
        }
        if self.background != BackgroundEstimator::Anatomy {
            decomposition.add_background(&fit_quadratic(
                &frame.mask_saturated_voxels(&decomposition.residual),
                geometry,
            ));
        }
        if let BackgroundEstimator::LowPass(index) = self.background {
            decomposition.add_background(&fit_low_pass(
                &frame.mask_saturated_voxels(&decomposition.residual),
                FILTER_WIDTHS[index],
                geometry,
            ));
        }
    }

    pub(super) fn update_noise_model(&mut self) {
        let SearchSettings { frame, sigma, .. } = self.settings;
        self.noise = NoiseModel::estimate(frame, &self.decomposition, sigma)
            .expect("the valid voxels are those of the first estimate");
        if self.is_dense {
            self.noise.remove_correlation();
        }
        self.apply_noise_model();
    }

    /// Sets the weights, the correlation and the threshold from the noise model.
    pub(super) fn apply_noise_model(&mut self) {
        let SearchSettings { frame, geometry, rate, .. } = self.settings;
        self.decomposition.inverse_sigmas =
            self.noise.compute_inverse_sigmas(frame, &self.decomposition);
        self.decomposition.white_fraction = self.noise.get_white_fraction();
        self.decomposition.correlation.coefficients = self.noise.correlation;
        let widths = &FILTER_WIDTHS[..self.clutter_factors.len()];
        self.threshold = compute_threshold(
            rate,
            frame.valid_count,
            widths,
            &self.decomposition.correlation,
            geometry,
        );
    }
}
