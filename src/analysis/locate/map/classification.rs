//! Recognizes a map of z or t statistics from its values.

use std::f64::consts::TAU;

use pgdl_image::statistics::{
    TARGET_SAMPLE_COUNT, compute_quantiles, estimate_robust_std, sample_valid_values,
};

use super::distribution::{StatisticDistribution, bisect_interval};
use crate::Grid;
use crate::analysis::locate::statistics::iter_sample_indices;

/// The range of the thresholds of published maps, from a one-sided p of 0.05.
const THRESHOLD_RANGE: std::ops::Range<f64> = 1.6..12.0;
/// The largest plausible median magnitude of the values above a threshold.
const MAX_THRESHOLDED_MEDIAN: f64 = 20.0;
/// The range of half the distance between the 16% and 84% quantiles of a map, with its signal.
const SPREAD_RANGE: std::ops::Range<f64> = 0.6..5.0;
/// The largest spread that a map without widespread signal has by chance.
const MAX_NULL_SPREAD: f64 = 1.5;
/// The largest standard deviation of a difference of adjacent voxels, over the square root of 2.
/// That is 1 for independent z-scores, and signal raises it.
const MAX_ROUGHNESS: f64 = 2.0;
/// The roughness of a map with correlated noise, relative to its spread, is below this.
const MAX_RELATIVE_ROUGHNESS: f64 = 0.93;
/// The smallest fraction of a volume that lies outside a brain mask.
const MIN_OUTSIDE_FRACTION: f64 = 0.1;
/// A map has widespread signal if this fraction of its values exceeds the conventional threshold.
const MIN_ACTIVE_FRACTION: f64 = 0.02;
/// The largest Kolmogorov distance of a one-sided map's lower half from a truncated normal
/// distribution. Signal distorts the upper half.
const MAX_KOLMOGOROV_DISTANCE: f64 = 0.06;
/// A one-sided map reaches zero at least this often, relative to a Gaussian random field. An image
/// reaches it only at the outline of its object.
const MIN_RELATIVE_CROSSING_RATE: f64 = 0.75;

/// The statistics of a frame by which a map is recognized.
pub struct ValueStatistics {
    /// The smallest magnitude that is not 0.
    pub min_magnitude: f64,
    median_magnitude: f64,
    /// The 5%, 16%, 50%, 84% and 95% quantiles of the values that are not 0.
    quantiles: [f64; 5],
    /// The fraction of voxels in runs of 0 or NaN.
    outside_fraction: f64,
    active_fraction: f64,
    roughness: f64,
    /// Whether the values are several multiples of `min_magnitude`, as photon counts are.
    is_quantized: bool,
    /// Whether most of the values that are not 0 are isolated, as clipped noise is.
    is_scattered: bool,
    is_volume: bool,
    /// The standard deviation of the Gaussian random field of which the values are one tail, if they
    /// are: a map whose values below a low threshold, such as 0, were replaced by 0.
    one_sided_spread: Option<f64>,
}

impl ValueStatistics {
    /// Returns `None` if all `values` are 0 or not finite.
    pub fn new(values: &[f32], grid: Grid) -> Option<Self> {
        let inside: Vec<f32> =
            values.iter().map(|&value| if value.is_normal() { value } else { f32::NAN }).collect();
        let mut sample = sample_valid_values(&inside);
        let mut magnitudes: Vec<f32> = sample.iter().map(|value| value.abs()).collect();
        let min_magnitude = inside
            .iter()
            .map(|value| value.abs())
            .reduce(f32::min)
            .filter(|value| !value.is_nan())?;
        let (mut differences, mut run_count, mut boundary_count, mut pair_count) =
            (Vec::new(), 0.0, 0, 0.0);
        for index in iter_sample_indices(values.len() - 1, TARGET_SAMPLE_COUNT) {
            match [inside[index], inside[index + 1]].map(f32::is_nan) {
                [true, true] => run_count += 1.0,
                [false, false] => differences.push(inside[index + 1] - inside[index]),
                _ => boundary_count += 1,
            }
            pair_count += 1.0;
        }
        let is_multiple = |magnitude: &f32| {
            (magnitude / min_magnitude - (magnitude / min_magnitude).round()).abs() < 1e-3
        };
        let active_count = magnitudes
            .iter()
            .filter(|&&magnitude| f64::from(magnitude) > super::DEFAULT_THRESHOLD)
            .count();
        let roughness = estimate_robust_std(&differences) / 2f64.sqrt();
        let crossing_rate = boundary_count as f64 / (boundary_count + 2 * differences.len()) as f64;
        let has_one_sign = sample.iter().all(|value| value.signum() == sample[0].signum());
        let one_sided_spread = (has_one_sign && f64::from(min_magnitude) < THRESHOLD_RANGE.start)
            .then(|| {
                fit_field_tail(&mut magnitudes, min_magnitude.into(), roughness, crossing_rate)
            })
            .flatten();
        Some(Self {
            one_sided_spread,
            min_magnitude: min_magnitude.into(),
            is_quantized: magnitudes.iter().all(is_multiple)
                && magnitudes.iter().any(|&magnitude| magnitude > min_magnitude),
            median_magnitude: compute_quantiles(&mut magnitudes, [0.5])[0],
            quantiles: compute_quantiles(&mut sample, [0.05, 0.16, 0.5, 0.84, 0.95]),
            outside_fraction: run_count / f64::max(pair_count, 1.0),
            active_fraction: active_count as f64 / sample.len() as f64,
            roughness,
            is_scattered: boundary_count > 10 * differences.len(),
            is_volume: grid.sizes().iter().all(|&size| size > 1),
        })
    }

    /// Returns whether the values below some threshold were replaced by 0.
    pub fn is_thresholded(&self) -> bool {
        self.outside_fraction > 0.25 && self.min_magnitude >= THRESHOLD_RANGE.start
    }

    /// Returns whether 0 also marks voxels inside the brain: below a threshold, or of the other sign.
    pub fn is_censored(&self) -> bool {
        self.is_thresholded() || self.one_sided_spread.is_some()
    }

    /// Returns whether 0 can be the background: it is among the values, or near their median.
    pub fn has_zero_background(&self) -> bool {
        let [low, .., high] = self.quantiles;
        self.is_thresholded()
            || self.outside_fraction > 0.5
            || low < 0.0 && high > 0.0
            || self.median_magnitude < super::DEFAULT_THRESHOLD
    }

    /// Warns if the spread is too large for z-scores without signal. Widespread signal and another
    /// unit, as in a contrast map, cannot be told apart.
    pub fn warn_if_overdispersed(&self) {
        let [_, low, _, high, _] = self.quantiles;
        let spread = self.one_sided_spread.unwrap_or((high - low) / 2.0);
        if !self.is_thresholded() && spread > MAX_NULL_SPREAD {
            log::warn!(
                "the values are treated as z-scores, but their standard deviation is about \
                 {spread:.1}; unless signal causes that, set the `sigma` option"
            );
        }
    }

    /// Returns whether the values look like z or t statistics.
    ///
    /// Standard normal noise with a few peaks can also be an image, so an unthresholded map needs
    /// further evidence: a brain mask, or correlated noise with widespread signal or in a volume
    /// that `has_orientation`.
    pub fn is_statistical_map(&self, has_orientation: bool) -> bool {
        if self.is_thresholded() {
            return THRESHOLD_RANGE.contains(&self.min_magnitude)
                && self.median_magnitude < MAX_THRESHOLDED_MEDIAN
                && !self.is_quantized
                && !self.is_scattered;
        }
        let [lowest, low, median, high, highest] = self.quantiles;
        let spread = (high - low) / 2.0;
        let is_standardized = SPREAD_RANGE.contains(&spread)
            && median.abs() < 1.5 * spread
            && lowest < -0.5
            && highest > 0.5
            && self.roughness < MAX_ROUGHNESS;
        let is_correlated = self.roughness < MAX_RELATIVE_ROUGHNESS * spread;
        if self.one_sided_spread.is_some() {
            return is_correlated && self.is_volume;
        }
        // A symmetric map with a larger spread is more likely noise of another sigma.
        let has_widespread_signal =
            self.active_fraction > MIN_ACTIVE_FRACTION && spread < 3.0 && self.roughness < 0.75;
        is_standardized
            && (self.is_volume && self.outside_fraction > MIN_OUTSIDE_FRACTION
                || is_correlated && (has_widespread_signal || self.is_volume && has_orientation))
    }
}

/// Fits a normal distribution of mean 0, truncated at `threshold`, to the median of `magnitudes`.
/// Returns its standard deviation if they can be the tail of a Gaussian random field of `roughness`.
/// `crossing_rate` is the fraction of their neighbors that are below `threshold`.
fn fit_field_tail(
    magnitudes: &mut [f32],
    threshold: f64,
    roughness: f64,
    crossing_rate: f64,
) -> Option<f64> {
    const FRACTIONS: [f64; 5] = [0.1, 0.2, 0.3, 0.4, 0.5];
    let compute_tail = |score: f64| StatisticDistribution::Normal.compute_tail_probability(score);
    let compute_cdf = |value: f64, spread: f64| {
        1.0 - compute_tail(value / spread) / compute_tail(threshold / spread)
    };
    let quantiles @ [.., median] = compute_quantiles(magnitudes, FRACTIONS);
    let spread = bisect_interval(SPREAD_RANGE, |spread| compute_cdf(median, spread) > 0.5);
    let is_normal = (quantiles.into_iter().zip(FRACTIONS)).all(|(quantile, fraction)| {
        (compute_cdf(quantile, spread) - fraction).abs() < MAX_KOLMOGOROV_DISTANCE
    });
    // Rice's formula for the level crossings between adjacent voxels.
    let (score, correlation) = (threshold / spread, (1.0 - (roughness / spread).powi(2)).max(0.0));
    let expected_rate =
        correlation.acos() / TAU * (-0.5 * score * score).exp() / compute_tail(score);
    (is_normal && crossing_rate > MIN_RELATIVE_CROSSING_RATE * expected_rate).then_some(spread)
}
