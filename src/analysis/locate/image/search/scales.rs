//! Adds components at each scale, and decides whether dense structure is spots or texture.

use super::{BackgroundEstimator, MIN_LOW_PASS_INDEX, Search};
use crate::analysis::locate::correlation::NoiseCorrelation;
use crate::analysis::locate::fitting::{Gaussian, Refinement};
use crate::analysis::locate::image::scale_space::{
    FILTER_WIDTHS, FilterResponse, compute_response_std, standardize_residual,
};

/// The fractions of the threshold that a candidate must reach in the filter's response, and in its
/// window once the stronger candidates are subtracted.
const CANDIDATE_SCORE_FRACTION: f64 = 0.9;
const WINDOW_SCORE_FRACTION: f64 = 0.55;
/// A response that varies this many times more than white noise may be a dense field of spots.
const MIN_FIELD_EXCESS: f64 = 1.5;
/// The skewness of the response to a dense field. Correlated noise and most textures have none.
const MIN_FIELD_SKEWNESS: f64 = 0.05;
/// The side of an independent cell of a response, in filter widths, for the error of its skewness.
const RESPONSE_CELL_SIZE: f64 = 2.5;
/// Above this skewness, a response that no Gaussians explain may still be unresolved spots.
const MIN_UNRESOLVED_SKEWNESS: f64 = 0.2;
/// With no more candidates, the skewness is too uncertain to be a condition.
const MAX_SPARSE_CANDIDATE_COUNT: usize = 12;
/// In a dense field, the null distribution has this fraction of the empirical standard deviation.
const FIELD_NULL_FRACTION: f64 = 0.15;

impl Search<'_> {
    /// Adds components at each scale below that of the background.
    pub(super) fn search_all_scales(&mut self, may_be_dense: bool) {
        let filter_count = match self.background {
            BackgroundEstimator::LowPass(index) => index,
            _ => self.clutter_factors.len(),
        };
        self.unresolved_excess = 1.0;
        let mut standardized = standardize_residual(&self.decomposition);
        for filter_index in 0..filter_count {
            let initial_count = self.decomposition.components.len();
            self.search_scale(&standardized, filter_index, may_be_dense);
            let added_count = self.decomposition.components.len() - initial_count;
            if added_count == 0 {
                continue;
            }
            self.decomposition.refit_components(Refinement::Parameters, 1);
            self.update_background();
            // The variance of bright spots must be known before their shapes are tested.
            if 10 * added_count > initial_count {
                self.update_noise_model();
                self.decomposition.reset_convergence(
                    self.decomposition.components.len().saturating_sub(added_count),
                );
            }
            self.decomposition
                .refit_components(Refinement::Structure, self.get_selection_sweep_count());
            standardized = standardize_residual(&self.decomposition);
        }
    }

    /// Adds components at the extrema of one filter's response to the `standardized` residual.
    fn search_scale(&mut self, standardized: &[f32], filter_index: usize, may_be_dense: bool) {
        let (geometry, width) = (self.settings.geometry, FILTER_WIDTHS[filter_index]);
        let response = FilterResponse::new(standardized, width, &self.decomposition);
        let model_std = compute_response_std(width, &self.decomposition.correlation, geometry);
        let white_std = compute_response_std(width, &NoiseCorrelation::default(), geometry);
        let clutter_factor = (response.empirical_std / model_std).max(1.0);
        let excess =
            response.empirical_std / (white_std * self.decomposition.white_fraction.sqrt());
        log::trace!(
            "filter width {width}: clutter {clutter_factor:.2}, excess {excess:.2}, skewness {:.2}",
            response.skewness
        );
        let is_structured = response.skewness.abs() > MIN_UNRESOLVED_SKEWNESS
            || matches!(self.background, BackgroundEstimator::LowPass(_));
        if filter_index < MIN_LOW_PASS_INDEX && is_structured {
            self.unresolved_excess = self.unresolved_excess.max(excess);
        }
        self.clutter_factors[filter_index] = clutter_factor;
        if may_be_dense
            && excess > MIN_FIELD_EXCESS
            && self.background != BackgroundEstimator::Anatomy
        {
            let null_ratio = (FIELD_NULL_FRACTION * excess).max(1.0);
            let min_response =
                CANDIDATE_SCORE_FRACTION * self.threshold * null_ratio * response.empirical_std
                    / excess;
            let mut candidates = response.find_candidates(min_response, geometry);
            let cell_count = self.settings.frame.valid_count as f64
                / (RESPONSE_CELL_SIZE * width).powi(geometry.dimension_count as i32);
            let is_skewed =
                response.skewness.abs() > MIN_FIELD_SKEWNESS + cell_count.sqrt().recip();
            if is_skewed {
                candidates
                    .retain(|candidate| candidate.amplitude * response.get_dominant_sign() > 0.0);
            }
            let is_sparse =
                clutter_factor > MIN_FIELD_EXCESS && candidates.len() <= MAX_SPARSE_CANDIDATE_COUNT;
            if (is_skewed || is_sparse) && self.add_gaussian_field(&candidates, null_ratio) {
                self.is_dense |= filter_index < MIN_LOW_PASS_INDEX || is_skewed;
                self.clutter_factors[filter_index] = null_ratio;
                return;
            }
        }
        let min_response = self.threshold * clutter_factor * model_std;
        let candidates =
            response.find_candidates(CANDIDATE_SCORE_FRACTION * min_response, geometry);
        self.decomposition
            .add_candidates(&candidates, WINDOW_SCORE_FRACTION * min_response / white_std);
    }

    /// Adds `candidates` if Gaussians and white noise explain a part of their field, and returns
    /// whether it did. Their null distribution is `null_ratio` times as wide as that white noise's.
    fn add_gaussian_field(&mut self, candidates: &[Gaussian], null_ratio: f64) -> bool {
        if candidates.is_empty() || self.remaining_trial_count == 0 {
            return false;
        }
        let (correlated_noise, min_score) =
            (self.noise.clone(), WINDOW_SCORE_FRACTION * self.threshold * null_ratio);
        self.noise.remove_correlation();
        self.apply_noise_model();
        let is_fine = candidates[0].compute_width() < FILTER_WIDTHS[MIN_LOW_PASS_INDEX - 1];
        let refinement = if is_fine { Refinement::Structure } else { Refinement::Parameters };
        let is_field = self.decomposition.test_gaussian_field(candidates, min_score, refinement);
        self.remaining_trial_count -= usize::from(!is_field);
        log::trace!("{} candidates are a field of Gaussians: {is_field}", candidates.len());
        if is_field {
            self.decomposition.add_candidates(candidates, min_score);
        } else {
            self.noise = correlated_noise;
            self.apply_noise_model();
        }
        is_field
    }
}
