//! Searches a frame for Gaussians from fine to coarse scales, alternating with estimates of the
//! background and the noise.

mod estimation;
mod scales;
mod significance;

use super::background::fit_quadratic;
use super::noise_model::NoiseModel;
use super::preprocessing::NormalizedFrame;
use super::scale_space::FILTER_WIDTHS;
use crate::analysis::locate::fitting::{Baseline, Decomposition, Refinement};
use crate::analysis::locate::geometry::FrameGeometry;

const MAX_PASS_COUNT: usize = 4;
const MAX_REJECTION_ROUND_COUNT: usize = 5;
/// After this many negative tests for a field of Gaussians, the structure of a frame is texture.
const MAX_FAILED_TRIAL_COUNT: usize = 3;
/// The largest width of a component, in local units.
const MAX_WIDTH: f64 = 45.0;
/// The same on anatomy, to which the background network assigns anything wider.
const MAX_WIDTH_ON_ANATOMY: f64 = 12.0;
/// The standard deviation of the error of the network's anatomy, in sigmas.
const ANATOMY_ERROR: f64 = 0.15;
/// The index in [`FILTER_WIDTHS`] of the narrowest low-pass filter for the background.
const MIN_LOW_PASS_INDEX: usize = 3;

/// How the background is estimated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackgroundEstimator {
    Quadratic,
    /// A low-pass filter with the width at this index of [`FILTER_WIDTHS`].
    LowPass(usize),
    /// The background network, whose result the search does not change.
    Anatomy,
}

/// The settings of a search.
#[derive(Clone, Copy)]
pub struct SearchSettings<'a> {
    pub frame: &'a NormalizedFrame,
    pub geometry: &'a FrameGeometry,
    /// The family-wise error rate.
    pub rate: f64,
    /// The noise standard deviation in normalized units, if it is known.
    pub sigma: Option<f64>,
}

/// The state of the search of one frame.
pub struct Search<'a> {
    settings: SearchSettings<'a>,
    pub decomposition: Decomposition<'a>,
    pub noise: NoiseModel,
    pub background: BackgroundEstimator,
    /// For each filter, the ratio of its response's standard deviation to the noise model's, and at
    /// least 1. It treats texture as noise.
    clutter_factors: Vec<f64>,
    /// The z-score above which a component is significant.
    pub threshold: f64,
    /// The largest excess over white noise of a fine-scale response that is unlike noise, in the
    /// last pass.
    pub unresolved_excess: f64,
    /// Whether a dense field is being resolved, whose unfitted spots resemble correlated noise.
    is_dense: bool,
    /// The number of tests for a field of Gaussians that may still fail.
    remaining_trial_count: usize,
}

impl<'a> Search<'a> {
    /// Estimates the noise, and a quadratic background unless `anatomy` is given. The error is that
    /// of [`NoiseModel::estimate`].
    pub fn new(settings: SearchSettings<'a>, anatomy: Option<&[f32]>) -> Result<Self, usize> {
        let SearchSettings { frame, geometry, sigma, .. } = settings;
        let (background, baseline, max_width) = match anatomy {
            Some(_) => (BackgroundEstimator::Anatomy, Baseline::Constant, MAX_WIDTH_ON_ANATOMY),
            None => (BackgroundEstimator::Quadratic, Baseline::Quadratic, MAX_WIDTH),
        };
        let max_width = max_width.min(geometry.max_extent / 2.0);
        let mut decomposition =
            Decomposition::new(geometry, frame.values.clone(), baseline, max_width);
        match anatomy {
            Some(anatomy) => {
                decomposition.add_background(anatomy);
                decomposition.correlation.background_error = ANATOMY_ERROR;
            }
            None => decomposition.add_background(&fit_quadratic(&frame.values, geometry)),
        }
        let max_filter_width = (max_width / 1.5).min(geometry.max_extent / 5.0);
        let filter_count = FILTER_WIDTHS.partition_point(|&width| width <= max_filter_width).max(1);
        let mut search = Self {
            settings,
            noise: NoiseModel::estimate(frame, &decomposition, sigma)?,
            decomposition,
            background,
            clutter_factors: vec![1.0; filter_count],
            threshold: 0.0,
            unresolved_excess: 1.0,
            is_dense: false,
            remaining_trial_count: MAX_FAILED_TRIAL_COUNT,
        };
        search.apply_noise_model();
        Ok(search)
    }

    /// Finds the significant components.
    pub fn find_components(&mut self) {
        for pass_index in 0..MAX_PASS_COUNT {
            let initial_count = self.decomposition.components.len();
            self.search_all_scales(pass_index == 0);
            let count = self.decomposition.components.len();
            let is_quadratic = self.background == BackgroundEstimator::Quadratic;
            // Texture yields further candidates in every pass.
            let has_converged = 20 * count.saturating_sub(initial_count) <= count
                || !is_quadratic && pass_index > 0 && !self.is_dense;
            let was_dense = self.is_dense;
            self.is_dense &= !has_converged && pass_index + 2 < MAX_PASS_COUNT;
            if count != initial_count || was_dense {
                self.update_background();
                self.update_noise_model();
                self.update_coarse_clutter_factors();
            }
            log::debug!(
                "pass {pass_index}: {count} components, clutter factors {:.1?}",
                self.clutter_factors
            );
            let has_new_background = !self.is_dense && self.select_low_pass_background();
            if has_converged && !has_new_background {
                break;
            }
            self.decomposition.reset_convergence(0);
            let refinement =
                if self.is_dense { Refinement::Structure } else { Refinement::Parameters };
            self.decomposition.refit_components(refinement, 1);
        }
        self.refit_all_components();
        // The null distribution of each round includes what the earlier ones have rejected.
        let mut has_changed = false;
        for _ in 0..MAX_REJECTION_ROUND_COUNT {
            if self.remove_insignificant_components() == 0 {
                break;
            }
            has_changed = true;
            self.update_background();
            self.update_noise_model();
        }
        if has_changed {
            self.decomposition.reset_convergence(0);
            self.decomposition.refit_components(Refinement::Parameters, 1);
        }
    }

    /// Returns the clutter factor of the filter that is nearest to `width`.
    pub fn get_clutter_factor(&self, width: f64) -> f64 {
        let index = FILTER_WIDTHS.partition_point(|&filter_width| 1.26 * filter_width < width);
        self.clutter_factors[index.min(self.clutter_factors.len() - 1)]
    }

    /// Returns the number of sweeps of model selection. On texture, further ones do not converge.
    fn get_selection_sweep_count(&self) -> usize {
        if self.background == BackgroundEstimator::Quadratic || self.is_dense { 2 } else { 1 }
    }

    fn refit_all_components(&mut self) {
        self.decomposition.reset_convergence(0);
        self.decomposition
            .refit_components(Refinement::Structure, self.get_selection_sweep_count());
    }
}
