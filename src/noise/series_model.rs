//! Selects the variance model of a series from noise levels that were measured in patches.
//!
//! Each patch has its own factor on sigma, as a random effect. A model is therefore supported by
//! the dependence on the signal within patches, and by a small spread of the factors between them.

use std::f64::consts::SQRT_2;

use pgdl_image::statistics::{compute_median, compute_quantiles};
use rayon::prelude::*;

use super::NoiseKind;
use super::magnitude::MagnitudeBias;
use super::variance_model::VarianceModel;
use crate::least_squares::apply_soft_l1_loss;

/// The relative error of a measured sigma, in addition to its sampling error.
const SYSTEMATIC_ERROR: f64 = 0.03;
/// The model is selected on about this many patches.
const MAX_PATCH_COUNT: usize = 512;
/// The prior standard deviation of the logarithm of a patch's factor.
const LOG_FACTOR_PRIOR_STD: f64 = 0.25;
/// The largest excess of the measured skewness over a magnitude's.
const MAX_EXCESS_SKEWNESS: f64 = 0.22;
/// The smallest SNR of the brightest levels of a magnitude, relative to that of its noise floor.
const MIN_BRIGHT_SNR: f64 = 1.3;
const MAX_COIL_COUNT: f64 = 64.0;

/// The noise of the samples in one patch that have a similar signal.
#[derive(Clone, Copy, Debug)]
pub struct NoiseLevel {
    pub signal: f64,
    pub sigma: f64,
    /// `None` if the residuals do not determine it, as with two frames.
    pub skewness: Option<f64>,
    pub degrees_of_freedom: f64,
}

impl NoiseLevel {
    fn get_relative_error(&self) -> f64 {
        (0.5 / self.degrees_of_freedom).sqrt().hypot(SYSTEMATIC_ERROR)
    }

    fn compute_log_ratio(&self, model: VarianceModel, sigma_factor: f64) -> f64 {
        (self.sigma / model.scale_sigma(sigma_factor).compute_standard_deviation(self.signal)).ln()
    }
}

/// What the values of a series show about its noise, apart from their variance.
#[derive(Clone, Copy)]
pub struct ValueStatistics {
    pub is_nonnegative: bool,
    /// The fraction of the values that equal the smallest one, or are not positive.
    pub minimum_fraction: f64,
    /// The value of a count of zero, if the series has isolated photons.
    pub zero_count_value: Option<f64>,
}

/// Returns whether the signal is often within 2.75 standard deviations of zero, and yet the values
/// do not pile up at their minimum as counts and clipped values do. A magnitude is like that.
fn has_magnitude_tail(patches: &[&[NoiseLevel]], minimum_fraction: f64) -> bool {
    let levels = || patches.iter().copied().flatten();
    let count_expected = |level: &NoiseLevel| {
        let z_score = level.signal / level.sigma;
        f64::from(z_score < 2.75) * level.degrees_of_freedom * 0.5 * libm::erfc(z_score / SQRT_2)
    };
    let expected_fraction = levels().map(count_expected).sum::<f64>()
        / levels().map(|level| level.degrees_of_freedom).sum::<f64>();
    expected_fraction > 3e-4 && minimum_fraction < 0.1 * expected_fraction
}

/// Returns whether `patches` have signals well above the noise floor of `bias`, and whether their
/// noise near that floor is no more skewed than a magnitude's. Speckle has no such signals, and the
/// noise of photomultipliers and EMCCDs is more skewed.
fn has_magnitude_shape(patches: &[&[NoiseLevel]], bias: MagnitudeBias) -> bool {
    let floor_ratio = bias.add_bias(0.0) / bias.compute_standard_deviation(bias.add_bias(0.0));
    let floor_skewness = 0.63 / bias.coil_count.sqrt();
    let levels = patches.iter().copied().flatten().filter(|level| level.skewness.is_some());
    let iter_levels =
        || levels.clone().map(|level| (level.signal / level.sigma / floor_ratio, level));
    let compute_excess = |(relative_snr, level): (f64, &NoiseLevel)| {
        let excess = level.skewness? - floor_skewness * relative_snr.max(1.0).powi(-3);
        (relative_snr < 1.75).then_some(excess as f32)
    };
    let mut excesses: Vec<f32> = iter_levels().filter_map(compute_excess).collect();
    let mut signals: Vec<f64> = iter_levels().map(|(_, level)| level.signal).collect();
    let [bright_signal] = compute_quantiles(&mut signals, [0.98]);
    let bright_levels = iter_levels().filter(|(_, level)| level.signal >= bright_signal);
    let bright_snr =
        compute_median(&mut bright_levels.map(|(snr, _)| snr as f32).collect::<Vec<_>>());
    let excess_skewness = compute_median(&mut excesses);
    log::trace!("{bias:.1?}: excess skewness {excess_skewness:.2}, bright SNR {bright_snr:.2}");
    !excesses.is_empty() && excess_skewness < MAX_EXCESS_SKEWNESS && bright_snr > MIN_BRIGHT_SNR
}

/// Fits the factor on the sigma of `model` to the `levels` of one patch, by Gauss-Newton steps.
pub fn fit_sigma_factor(model: VarianceModel, levels: &[NoiseLevel]) -> f64 {
    const STEP: f64 = 0.05;
    // Only the standard deviation of a magnitude is not proportional to the factor. Near the noise
    // floor it hardly depends on it, so a prior keeps the factor near 1.
    let (iteration_count, prior_weight) = match model {
        VarianceModel::Magnitude { .. } => (4, LOG_FACTOR_PRIOR_STD.powi(-2)),
        _ => (1, 0.0),
    };
    let update_log_factor = |log_factor: f64, _| {
        let (mut gradient, mut curvature) = (-prior_weight * log_factor, prior_weight);
        for level in levels {
            let [misfit, next_misfit] =
                [0.0, STEP].map(|step| level.compute_log_ratio(model, (log_factor + step).exp()));
            let (slope, weight) =
                ((misfit - next_misfit) / STEP, level.get_relative_error().powi(-2));
            gradient += weight * slope * misfit;
            curvature += weight * slope * slope;
        }
        log_factor + gradient / curvature
    };
    (0..iteration_count).fold(0.0, update_log_factor).exp()
}

/// Scales `model` to a median factor of 1 over `patches`. Returns it with its deviance.
fn fit_model(model: VarianceModel, patches: &[&[NoiseLevel]]) -> (VarianceModel, f64) {
    let (mut deviance, mut log_factors) = (0.0, Vec::new());
    for levels in patches {
        let factor = fit_sigma_factor(model, levels);
        log_factors.push(factor.ln() as f32);
        for level in *levels {
            let z_score = level.compute_log_ratio(model, factor) / level.get_relative_error();
            deviance += apply_soft_l1_loss(z_score).powi(2);
        }
    }
    let (median, patch_count) = (compute_median(&mut log_factors), patches.len() as f64);
    let total_deviation: f64 = log_factors.iter().map(|&x| (f64::from(x) - median).abs()).sum();
    deviance += 2.0 * patch_count * (total_deviation / patch_count + SYSTEMATIC_ERROR).ln();
    (model.scale_sigma(median.exp()), if deviance.is_nan() { f64::INFINITY } else { deviance })
}

/// Selects the variance model that `kind` permits and that fits `patches` best. There must be at
/// least one patch, and each must have a level.
pub fn select_series_model(
    patches: &[&[NoiseLevel]],
    kind: NoiseKind,
    ValueStatistics { is_nonnegative, minimum_fraction, zero_count_value }: ValueStatistics,
) -> VarianceModel {
    let step = (patches.len() / MAX_PATCH_COUNT) | 1;
    let patches: Vec<&[NoiseLevel]> = patches.iter().copied().step_by(step).collect();
    let find_quantile = |fraction: f64, get_value: fn(&NoiseLevel) -> f64| {
        let mut values: Vec<f64> = patches.iter().copied().flatten().map(get_value).collect();
        compute_quantiles(&mut values, [fraction])[0]
    };
    let sigma = find_quantile(0.5, |level| level.sigma);
    let [low, high] = [0.0, 0.99].map(|fraction| find_quantile(fraction, |level| level.signal));
    let build_poisson = |offset: f64| VarianceModel::Poisson {
        gain: sigma * sigma / (high - offset),
        offset,
        min_signal: offset,
    };
    if let Some(offset) = zero_count_value.filter(|&offset| high > offset) {
        return fit_model(build_poisson(offset), &patches).0;
    }

    let is_automatic = matches!(kind, NoiseKind::Auto | NoiseKind::Correlated);
    let mut candidates = Vec::new();
    if kind != NoiseKind::Rician {
        candidates.push(VarianceModel::Constant { sigma });
    }
    if (is_automatic || kind == NoiseKind::Poisson) && high > low {
        let offsets = (-30..4).map(|exponent| low - (high - low) * 1.4f64.powi(exponent));
        candidates.extend(offsets.map(build_poisson));
    }
    if is_automatic && is_nonnegative || kind == NoiseKind::Rician {
        let coils = [0.01, 0.05]
            .map(|fraction| find_quantile(fraction, |level| level.signal / level.sigma))
            .map(MagnitudeBias::from_background_ratio);
        let coils =
            coils.into_iter().filter(|bias| (1.5..MAX_COIL_COUNT).contains(&bias.coil_count));
        let biases = coils
            .chain([MagnitudeBias::RICIAN])
            .filter(|&bias| kind == NoiseKind::Rician || has_magnitude_shape(&patches, bias));
        // At the noise floor, the standard deviation is two thirds of sigma.
        let build_magnitudes = |bias| {
            [1.0, 1.22, 1.5].map(|scale| VarianceModel::Magnitude { sigma: scale * sigma, bias })
        };
        candidates.extend(biases.flat_map(build_magnitudes));
    }
    // The errors of the patches are partly systematic, so the penalty grows with their number.
    let parameter_penalty = 8.0 + 0.05 * patches.len() as f64;
    let fit_candidate = |candidate| {
        let (model, deviance) = fit_model(candidate, &patches);
        // A magnitude model changes the mean, so it needs more evidence.
        let parameter_count = match model {
            VarianceModel::Constant { .. } => 0.0,
            VarianceModel::Magnitude { bias: MagnitudeBias::RICIAN, .. } => 1.25,
            VarianceModel::Poisson { .. } => 1.0,
            VarianceModel::Magnitude { .. } => 2.0,
        };
        log::trace!("{model:.4?}: deviance {deviance:.1} on {} patches", patches.len());
        (model, deviance + parameter_count * parameter_penalty)
    };
    let mut fits: Vec<_> = candidates.into_par_iter().map(fit_candidate).collect();
    let first_cost = fits[0].1;
    fits.sort_by(|a, b| a.1.total_cmp(&b.1));
    // At a low SNR a Poisson model fits the variance of a magnitude as well, but not its lower tail.
    // The magnitude must still fit about as well as the first candidate, a constant sigma.
    let is_plausible_magnitude = |(model, cost): &&(VarianceModel, f64)| {
        matches!(model, VarianceModel::Magnitude { .. })
            && *cost < first_cost + 2.0 * parameter_penalty
    };
    let magnitude = fits
        .iter()
        .find(is_plausible_magnitude)
        .filter(|_| has_magnitude_tail(&patches, minimum_fraction));
    magnitude.unwrap_or(&fits[0]).0
}
