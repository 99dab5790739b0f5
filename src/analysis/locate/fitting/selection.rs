//! Selects the number and the shapes of the Gaussians in a window by likelihood-ratio tests.

use super::mixture::Mixture;
use super::window::Window;
use super::{Decomposition, Gaussian};

/// The decrease in chi-square that justifies an anisotropic Gaussian. Noise exceeds it with a
/// probability of about 0.001 in 3D.
const ANISOTROPY_PENALTY: f64 = 20.0;
/// A more complex model must remove this fraction of the lack of fit that it leaves.
const MISFIT_PENALTY: f64 = 0.2;
/// The factor on that penalty for a second Gaussian, since real point spread functions are skewed.
const PAIR_PENALTY_FACTOR: f64 = 8.0;
/// A reduced chi-square above this is lack of fit.
const MAX_NOISE_CHI_SQUARE: f64 = 1.2;
/// A Gaussian is not split if the penalty for lack of fit exceeds this fraction of its energy.
const MAX_SPLIT_MISFIT: f64 = 0.02;
/// A more elongated Gaussian is not compared with an isotropic one again.
const MAX_TESTED_ELONGATION: f64 = 1.5;
/// The score statistic above which an anisotropic Gaussian is worth fitting.
const MIN_ANISOTROPY_SCORE: f64 = 10.0;
/// Gaussians of one sign that are closer, in their mean width, are indistinguishable from one.
const MIN_SEPARATION: f64 = 1.2;
/// Gaussians of opposite signs that are closer, in their mean width, mostly cancel.
const MIN_OPPOSITE_SEPARATION: f64 = 2.0;
/// Gaussians that are closer, in their mean width, are compared with one anisotropic Gaussian.
const MAX_MERGE_SEPARATION: f64 = 3.0;
/// A Gaussian with a lower z-score is removed from its mixture.
const MIN_RETAINED_SCORE: f64 = 2.5;
/// The z-score that each part of a split Gaussian must have.
const MIN_SPLIT_SCORE: f64 = 4.0;

/// Computes the distance between `first` and `second` in their mean width.
fn compute_separation(first: &Gaussian, second: &Gaussian) -> f64 {
    first.center.distance(second.center) / first.compute_width().midpoint(second.compute_width())
}

/// Splits `gaussian` into two isotropic Gaussians along its major axis.
fn split_gaussian(gaussian: &Gaussian) -> [Gaussian; 2] {
    let axes = gaussian.compute_principal_axes();
    let shift = 0.85 * (axes.max_width.powi(2) - axes.min_width.powi(2)).sqrt() * axes.major_axis;
    [shift, -shift].map(|shift| Gaussian {
        amplitude: 0.7 * gaussian.amplitude,
        center: gaussian.center + shift,
        ..gaussian.with_width(axes.min_width)
    })
}

/// Returns an initial estimate of the anisotropic Gaussian that replaces `first` and `second`.
fn merge_gaussians(first: &Gaussian, second: &Gaussian) -> Gaussian {
    let fraction = second.amplitude / (first.amplitude + second.amplitude);
    Gaussian {
        amplitude: 0.7 * (first.amplitude + second.amplitude),
        center: first.center.lerp(second.center, fraction),
        is_isotropic: false,
        ..first.with_width(1.15 * first.compute_width().midpoint(second.compute_width()))
    }
}

/// The model selection for one window.
pub struct ModelSelector<'a> {
    pub decomposition: &'a Decomposition<'a>,
    pub window: &'a Window,
}

impl ModelSelector<'_> {
    /// Removes the Gaussians of `mixture` that are insignificant, implausible or unresolved.
    pub fn prune_mixture(&self, mut mixture: Mixture) -> Mixture {
        loop {
            let redundant = (0..mixture.gaussians.len())
                .filter(|&index| !self.is_supported(&mixture, index, MIN_RETAINED_SCORE))
                .map(|index| (self.compute_score(&mixture.gaussians[index]), index));
            let Some((_, index)) = redundant.min_by(|a, b| a.0.total_cmp(&b.0)) else {
                return mixture;
            };
            mixture.gaussians.remove(index);
            if !mixture.gaussians.is_empty() {
                mixture = Mixture::fit(&mixture.gaussians, self.window);
            }
        }
    }

    /// Merges, splits or reshapes the Gaussians of `mixture` where that lowers the penalized cost.
    pub fn select_model(&self, mut mixture: Mixture) -> Mixture {
        if let Some(merged) = self.merge_closest_pair(&mixture) {
            return merged;
        }
        for index in (0..mixture.gaussians.len()).rev() {
            mixture = self.reshape_gaussian(&mixture, index).unwrap_or(mixture);
        }
        mixture
    }

    /// Fits `mixture` without the Gaussians at `removed_indices`, and with `added` appended.
    fn fit_replacement(
        &self,
        mixture: &Mixture,
        removed_indices: &[usize],
        added: &[Gaussian],
    ) -> Mixture {
        let retained =
            (0..mixture.gaussians.len()).filter(|index| !removed_indices.contains(index));
        let gaussians: Vec<Gaussian> =
            retained.map(|index| mixture.gaussians[index]).chain(added.iter().copied()).collect();
        Mixture::fit(&gaussians, self.window)
    }

    /// Computes the change in cost that corresponds to a change of 1 in a chi-square statistic,
    /// for a test of the shape of `gaussian`. It allows for correlated noise and for lack of fit.
    fn compute_cost_scale(&self, mixture: &Mixture, gaussian: &Gaussian) -> f64 {
        self.decomposition.compute_variance_inflation(gaussian.compute_width() / 2.0)
            * mixture.compute_reduced_chi_square(self.window).max(1.0)
    }

    /// Computes the penalty of a more complex `mixture` that still fits poorly. Without it, any
    /// other shape would be approximated by ever more Gaussians.
    fn compute_misfit_penalty(&self, mixture: &Mixture) -> f64 {
        let excess = mixture.compute_reduced_chi_square(self.window) - MAX_NOISE_CHI_SQUARE;
        MISFIT_PENALTY * excess.max(0.0) * self.window.voxel_count as f64
    }

    /// Compares two isotropic Gaussians with one anisotropic Gaussian by Akaike's criterion. They
    /// have equally many parameters in 3D, where a tie favors the pair.
    fn is_pair_preferred(&self, pair: &Mixture, single: &Mixture, cost_scale: f64) -> bool {
        let extra_parameter_count =
            pair.count_parameters() as f64 - single.count_parameters() as f64;
        pair.cost
            + 2.0 * (extra_parameter_count - 1.0) * cost_scale
            + PAIR_PENALTY_FACTOR * self.compute_misfit_penalty(pair)
            < single.cost
    }

    fn merge_closest_pair(&self, mixture: &Mixture) -> Option<Mixture> {
        let gaussians = &mixture.gaussians;
        let (_, first, second) = (0..gaussians.len())
            .flat_map(|first| (0..first).map(move |second| (first, second)))
            .filter(|&(first, second)| {
                gaussians[first].amplitude * gaussians[second].amplitude > 0.0
            })
            .map(|(first, second)| {
                (compute_separation(&gaussians[first], &gaussians[second]), first, second)
            })
            .filter(|&(separation, ..)| separation < MAX_MERGE_SEPARATION)
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        let initial = merge_gaussians(&gaussians[first], &gaussians[second]);
        let merged = self.fit_replacement(mixture, &[first, second], &[initial]);
        let cost_scale = self.compute_cost_scale(mixture, &gaussians[first]);
        (!self.is_pair_preferred(mixture, &merged, cost_scale)
            && self.is_valid(&merged, MIN_RETAINED_SCORE))
        .then_some(merged)
    }

    /// Selects an isotropic Gaussian, an anisotropic one or a pair for the Gaussian at `index`.
    /// Returns `None` to keep `mixture`.
    fn reshape_gaussian(&self, mixture: &Mixture, index: usize) -> Option<Mixture> {
        let gaussian = mixture.gaussians[index];
        let cost_scale = self.compute_cost_scale(mixture, &gaussian);
        let is_significant = |isotropic: &Mixture, anisotropic: &Mixture| {
            isotropic.cost - anisotropic.cost - self.compute_misfit_penalty(anisotropic)
                > ANISOTROPY_PENALTY * self.compute_cost_scale(anisotropic, &gaussian)
        };
        let fit_pair = |single: &Mixture, index: usize| {
            if self.compute_misfit_penalty(single)
                > MAX_SPLIT_MISFIT * self.window.compute_energy(&gaussian)
            {
                return None;
            }
            let pair =
                self.fit_replacement(single, &[index], &split_gaussian(&single.gaussians[index]));
            let cost_scale = self.compute_cost_scale(single, &gaussian);
            (self.is_pair_preferred(&pair, single, cost_scale)
                && self.is_valid(&pair, MIN_SPLIT_SCORE))
            .then_some(pair)
        };
        if !gaussian.is_isotropic {
            let axes = gaussian.compute_principal_axes();
            if axes.max_width > MAX_TESTED_ELONGATION * axes.min_width {
                return fit_pair(mixture, index);
            }
            let initial = gaussian.with_width(gaussian.compute_width());
            let isotropic = self.fit_replacement(mixture, &[index], &[initial]);
            return if is_significant(&isotropic, mixture) {
                fit_pair(mixture, index)
            } else {
                Some(isotropic)
            };
        }
        if self.compute_anisotropy_score(mixture, &gaussian)
            < MIN_ANISOTROPY_SCORE * cost_scale + 0.25 * self.compute_misfit_penalty(mixture)
        {
            return None;
        }
        let single = self.fit_replacement(
            mixture,
            &[index],
            &[Gaussian { is_isotropic: false, ..gaussian }],
        );
        if !is_significant(mixture, &single) {
            return None;
        }
        fit_pair(&single, single.gaussians.len() - 1)
            .or_else(|| self.is_valid(&single, MIN_RETAINED_SCORE).then_some(single))
    }

    /// Computes the score statistic for anisotropy of the isotropic `gaussian`: the energy of the
    /// residuals in its orthogonal quadrupole moments.
    fn compute_anisotropy_score(&self, mixture: &Mixture, gaussian: &Gaussian) -> f64 {
        let moment_count = [0, 2, 5][gaussian.dimension_count - 1];
        let (mut products, mut energies) = ([0.0; 5], [f64::MIN_POSITIVE; 5]);
        let samples = &self.window.samples;
        let terms = samples.compute_profile(gaussian).into_iter().zip(&mixture.residuals);
        for (offset, (value, &residual)) in samples.iter_whitened_offsets(gaussian).zip(terms) {
            let [x, y, z] = offset.as_dvec3().to_array();
            let (value, residual) = (f64::from(value), f64::from(residual));
            let moments = [x * y, x * x - y * y, x * z, y * z, 2.0 * z * z - x * x - y * y];
            for (index, moment) in moments.into_iter().enumerate() {
                products[index] += value * moment * residual;
                energies[index] += (value * moment).powi(2);
            }
        }
        (0..moment_count).map(|index| products[index].powi(2) / energies[index]).sum()
    }

    /// Computes the magnitude of the z-score that a matched filter gives for `gaussian` alone.
    fn compute_score(&self, gaussian: &Gaussian) -> f64 {
        let inflation = self.decomposition.compute_variance_inflation(gaussian.compute_width());
        (self.window.compute_energy(gaussian) / inflation).sqrt()
    }

    fn is_valid(&self, mixture: &Mixture, min_score: f64) -> bool {
        (0..mixture.gaussians.len()).all(|index| self.is_supported(mixture, index, min_score))
    }

    /// Returns whether the Gaussian at `index` is plausible, has a z-score above `min_score`, and
    /// is resolved from the others.
    fn is_supported(&self, mixture: &Mixture, index: usize, min_score: f64) -> bool {
        let gaussian = &mixture.gaussians[index];
        let is_resolved = |(other_index, other): (usize, &Gaussian)| {
            let has_same_sign = gaussian.amplitude * other.amplitude > 0.0;
            let limit = if has_same_sign { MIN_SEPARATION } else { MIN_OPPOSITE_SEPARATION };
            other_index == index || compute_separation(gaussian, other) > limit
        };
        self.decomposition.is_plausible(gaussian)
            && mixture.gaussians.iter().enumerate().all(is_resolved)
            && self.compute_score(gaussian) > min_score
    }
}
