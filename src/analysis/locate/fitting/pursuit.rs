//! Matching pursuit: fits a Gaussian to the residual at each candidate, and subtracts it.

use rayon::prelude::*;

use super::grouping::schedule_batches;
use super::mixture::Mixture;
use super::window::{Window, compute_window_box};
use super::{Component, Decomposition, Gaussian, Refinement};

/// A candidate must have this fraction of the height of the components in its window. Weaker ones
/// are usually the side lobes of a point spread function.
const MIN_CONTRAST: f64 = 0.05;
/// A Gaussian that outgrows the width of its window by this factor gets a new window.
const MAX_WINDOW_MISMATCH: f64 = 1.7;
/// A Gaussian may exceed its candidate's width by this factor even if it fits poorly.
const MAX_UNVERIFIED_GROWTH: f64 = 2.5;
const MAX_WINDOW_COUNT: usize = 6;
/// A Gaussian fits well if the residual's excess energy is below this fraction of its own.
const MAX_UNEXPLAINED_FRACTION: f64 = 0.05;
/// The number of candidates that [`Decomposition::test_gaussian_field`] fits.
const TRIAL_CANDIDATE_COUNT: usize = 30;

/// The result of fitting a candidate in its first window.
enum InitialFit {
    Rejected,
    Accepted(Gaussian),
    /// The Gaussian needs a larger window.
    Outgrown,
}

impl Decomposition<'_> {
    /// Fits and subtracts each of `candidates` in turn. A candidate is skipped if its z-score under
    /// white noise has fallen below `min_score`, or no longer has the sign of its amplitude.
    pub fn add_candidates(&mut self, candidates: &[Gaussian], min_score: f64) {
        let geometry = self.geometry;
        let compute_box = |candidate: &&Gaussian| compute_window_box(&[**candidate], geometry);
        for batch in schedule_batches(candidates, geometry.grid, compute_box) {
            let classify_fit = |candidate: &&Gaussian| match self
                .fit_candidate(candidate, min_score)
            {
                None => InitialFit::Rejected,
                Some(gaussian) if has_outgrown_window(&gaussian, candidate) => InitialFit::Outgrown,
                Some(gaussian) => InitialFit::Accepted(gaussian),
            };
            let fits: Vec<InitialFit> = batch.par_iter().map(classify_fit).collect();
            let mut has_wide_component = false;
            for (candidate, fit) in batch.into_iter().zip(fits) {
                // A wide component changes the windows of other candidates of its batch.
                let gaussian = match fit {
                    InitialFit::Rejected => None,
                    InitialFit::Accepted(gaussian) if !has_wide_component => Some(gaussian),
                    _ => self.fit_growing_candidate(candidate, min_score),
                };
                if let Some(gaussian) = gaussian.filter(|gaussian| self.is_plausible(gaussian)) {
                    has_wide_component |= gaussian.compute_width()
                        > MAX_UNVERIFIED_GROWTH * candidate.compute_width();
                    self.insert_component(Component { gaussian, is_converged: false });
                }
            }
        }
    }

    /// Tests whether Gaussians explain the residual around the first of `candidates`, up to white
    /// noise. This distinguishes a dense field of spots from texture.
    /// The decomposition is left unchanged.
    pub fn test_gaussian_field(
        &mut self,
        candidates: &[Gaussian],
        min_score: f64,
        refinement: Refinement,
    ) -> bool {
        let Some(origin) = candidates.first().map(|candidate| candidate.center) else {
            return false;
        };
        let mut distances: Vec<f64> =
            candidates.iter().map(|candidate| candidate.center.distance(origin)).collect();
        let rank = TRIAL_CANDIDATE_COUNT.min(candidates.len()) - 1;
        let radius = *distances.select_nth_unstable_by(rank, f64::total_cmp).1;
        let mut nearby = candidates.to_vec();
        nearby.retain(|candidate| candidate.center.distance(origin) <= radius);

        let saved_components = std::mem::take(&mut self.components);
        self.add_candidates(&nearby, min_score);
        self.refit_components(Refinement::Parameters, 1);
        self.refit_components(refinement, 2);
        // The outer components have neighbors that were not fitted.
        self.components.sort_by(|a, b| {
            a.gaussian.center.distance(origin).total_cmp(&b.gaussian.center.distance(origin))
        });
        let inner_components = &self.components[..self.components.len().div_ceil(2)];
        let is_explained = |component: &&Component| {
            let window = Window::from_components(self, &[component.gaussian]);
            fits_window(&Mixture::fit(&[component.gaussian], &window), &window, 1.0)
        };
        let is_field =
            2 * inner_components.iter().filter(is_explained).count() > inner_components.len();
        self.retain_components(&vec![false; self.components.len()]);
        self.components = saved_components;
        is_field
    }

    fn fit_candidate(&self, candidate: &Gaussian, min_score: f64) -> Option<Gaussian> {
        let window = Window::from_residual(self, &[*candidate]);
        let (amplitude, score) = window.regress_amplitude(candidate);
        if score * candidate.amplitude.signum() <= min_score
            || amplitude.abs() < MIN_CONTRAST * f64::from(window.max_signal)
        {
            return None;
        }
        let gaussian = Mixture::fit(&[Gaussian { amplitude, ..*candidate }], &window).gaussians[0];
        (gaussian.amplitude * amplitude > 0.0).then_some(gaussian)
    }

    /// Like [`Self::fit_candidate`], but enlarges the window until it contains the Gaussian.
    fn fit_growing_candidate(&self, candidate: &Gaussian, min_score: f64) -> Option<Gaussian> {
        let (mut previous, mut gaussian) = (*candidate, self.fit_candidate(candidate, min_score)?);
        for _ in 1..MAX_WINDOW_COUNT {
            if !has_outgrown_window(&gaussian, &previous) {
                return Some(gaussian);
            }
            previous = gaussian.with_width(gaussian.compute_width().min(self.max_width));
            let window = Window::from_residual(self, &[previous]);
            let mixture = Mixture::fit(&[previous], &window);
            gaussian = mixture.gaussians[0];
            let is_local =
                gaussian.compute_width() < MAX_UNVERIFIED_GROWTH * candidate.compute_width();
            if gaussian.amplitude * candidate.amplitude <= 0.0
                || !self.is_plausible(&gaussian)
                || !is_local && !fits_window(&mixture, &window, self.white_fraction)
            {
                return None;
            }
        }
        None
    }
}

/// Returns whether `gaussian` is too wide for the window of `previous`.
fn has_outgrown_window(gaussian: &Gaussian, previous: &Gaussian) -> bool {
    gaussian.compute_width() > MAX_WINDOW_MISMATCH * previous.compute_width()
}

/// Returns whether the single Gaussian of `mixture` explains `window` up to white noise of
/// `noise_variance`.
fn fits_window(mixture: &Mixture, window: &Window, noise_variance: f64) -> bool {
    let unexplained_energy = mixture.cost - noise_variance * window.samples.len() as f64;
    let (_, score) = window.regress_amplitude(&mixture.gaussians[0]);
    let energy = window.compute_energy(&mixture.gaussians[0]).min(2.0 * score * score);
    unexplained_energy < MAX_UNEXPLAINED_FRACTION * energy
}
