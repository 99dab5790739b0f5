//! Tail probabilities of a matched filter under non-Gaussian noise, by the saddlepoint
//! approximation with the empirical cumulant generating function (CGF).

use pgdl_image::statistics::TARGET_SAMPLE_COUNT;

use crate::analysis::locate::fitting::Decomposition;
use crate::analysis::locate::statistics::{estimate_clipped_variance, iter_sample_indices};

/// Values are winsorized at this many standard deviations, which bounds the influence of one voxel.
const WINSORIZING_LIMIT: f64 = 4.0;
const HISTOGRAM_BIN_COUNT: usize = 64;
/// The CGF is tabulated for arguments up to this magnitude.
const MAX_ARGUMENT: f64 = 16.0;
const TABLE_STEPS_PER_UNIT: f64 = 8.0;
/// The smallest sample from which a distribution is estimated.
const MIN_STRATUM_SIZE: usize = 2000;
/// The largest ratio of the sigmas in a stratum. The skewness of photon noise varies with sigma.
const STRATUM_SIGMA_RATIO: f32 = 1.5;

/// The distribution of the standardized noise in voxels of similar sigma.
pub struct NullDistribution {
    max_sigma: f32,
    /// The mean, in sigmas.
    pub mean: f64,
    /// The standard deviation in sigmas, and at least 1.
    pub std: f64,
    pub skewness: f64,
    /// The mean of the winsorized values, in units of `std`.
    winsorized_mean: f64,
    /// The CGF of the centered, winsorized values over its squared argument.
    cgf_table: Vec<f64>,
}

/// The distributions of the noise of a frame, by increasing sigma.
pub struct StratifiedNull(Vec<NullDistribution>);

impl StratifiedNull {
    /// Estimates the distributions from the residual outside the components of `decomposition`.
    pub fn estimate(decomposition: &Decomposition) -> Self {
        let Decomposition { corrected, residual, inverse_sigmas, .. } = decomposition;
        let collect_samples = |max_signal: f32| -> Vec<(f32, f32)> {
            iter_sample_indices(residual.len(), 4 * TARGET_SAMPLE_COUNT)
                .filter(|&index| {
                    ((corrected[index] - residual[index]) * inverse_sigmas[index]).abs()
                        < max_signal
                })
                .map(|index| {
                    (inverse_sigmas[index].recip(), residual[index] * inverse_sigmas[index])
                })
                .collect()
        };
        let mut samples = collect_samples(1.0);
        if samples.len() < MIN_STRATUM_SIZE / 4 {
            samples = collect_samples(f32::INFINITY);
        }
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut strata, mut remaining) = (Vec::new(), &samples[..]);
        while strata.is_empty() || !remaining.is_empty() {
            let min_sigma = remaining.first().map_or(0.0, |sample| sample.0);
            let size = remaining
                .partition_point(|sample| sample.0 < STRATUM_SIGMA_RATIO * min_sigma)
                .max(MIN_STRATUM_SIZE);
            let size =
                if size + MIN_STRATUM_SIZE > remaining.len() { remaining.len() } else { size };
            let stratum;
            (stratum, remaining) = remaining.split_at(size);
            let max_sigma = remaining.first().map_or(f32::INFINITY, |sample| sample.0);
            strata.push(NullDistribution::from_sample(
                stratum.iter().map(|sample| sample.1).collect(),
                max_sigma,
            ));
        }
        Self(strata)
    }

    /// Returns the distribution of the voxels whose noise has the standard deviation `sigma`.
    pub fn get_distribution(&self, sigma: f64) -> &NullDistribution {
        &self.0[self
            .0
            .partition_point(|stratum| f64::from(stratum.max_sigma) < sigma)
            .min(self.0.len() - 1)]
    }
}

impl NullDistribution {
    fn from_sample(values: Vec<f32>, max_sigma: f32) -> Self {
        let count = values.len().max(1) as f64;
        let std = estimate_clipped_variance(&values).sqrt().max(1.0);
        let limit = 2.0 * WINSORIZING_LIMIT * std;
        let mean =
            values.iter().map(|&value| f64::from(value).clamp(-limit, limit)).sum::<f64>() / count;
        let compute_moment = |order: i32| {
            values
                .iter()
                .map(|&value| (f64::from(value) - mean).clamp(-limit, limit).powi(order))
                .sum::<f64>()
                / count
        };
        let skewness = compute_moment(3) / compute_moment(2).max(1.0).powf(1.5);
        let mut histogram = [(0.0, 0.0); HISTOGRAM_BIN_COUNT + 1];
        for value in values.iter().map(|&value| winsorize((f64::from(value) - mean) / std)) {
            let bin = (value / WINSORIZING_LIMIT).midpoint(1.0) * HISTOGRAM_BIN_COUNT as f64;
            let (sum, bin_count) = &mut histogram[bin as usize];
            (*sum, *bin_count) = (*sum + value, *bin_count + 1.0);
        }
        let winsorized_mean = histogram.iter().map(|(sum, _)| sum).sum::<f64>() / count;
        let evaluate_cgf = |step: usize| {
            // The offset avoids the removable singularity at 0.
            let argument = step as f64 / TABLE_STEPS_PER_UNIT - MAX_ARGUMENT + 1e-3;
            let bins = histogram.iter().filter(|(_, bin_count)| *bin_count > 0.0);
            let terms = bins.map(|(sum, bin_count)| {
                bin_count * (argument * (sum / bin_count - winsorized_mean)).exp()
            });
            (terms.sum::<f64>() / count).max(1.0).ln() / argument.powi(2)
        };
        let cgf_table = (0..=(2.0 * MAX_ARGUMENT * TABLE_STEPS_PER_UNIT) as usize + 1)
            .map(evaluate_cgf)
            .collect();
        Self { max_sigma, mean, std, skewness, winsorized_mean, cgf_table }
    }

    fn evaluate_cgf(&self, argument: f64) -> f64 {
        let position = (argument + MAX_ARGUMENT) * TABLE_STEPS_PER_UNIT;
        let (lower, upper) =
            (self.cgf_table[position as usize], self.cgf_table[position as usize + 1]);
        (lower + position.fract() * (upper - lower)) * argument * argument
    }

    /// Returns whether the weighted sum of the winsorized values is as improbable as a normal
    /// z-score above `threshold`. Each of `terms` is a weight in `[-1, 1]`, and a centered value in
    /// units of `std`.
    pub fn is_significant(&self, terms: &[(f64, f64)], threshold: f64) -> bool {
        let sum: f64 = terms
            .iter()
            .map(|&(weight, value)| weight * (winsorize(value) - self.winsorized_mean))
            .sum();
        let energy: f64 = terms.iter().map(|(weight, _)| weight * weight).sum();
        // The squared z-score is twice the maximum of this function, so any argument bounds it.
        let compute_rate = |argument: f64| {
            argument * sum
                - terms.iter().map(|(weight, _)| self.evaluate_cgf(argument * weight)).sum::<f64>()
        };
        let factors = [1.0, 0.8, 0.64, 0.5, 0.38, 0.28, 0.2, 1.3, 1.8, 3.0];
        let mut arguments =
            factors.into_iter().map(|factor| (factor * sum / energy).min(MAX_ARGUMENT));
        sum > 0.0 && arguments.any(|argument| 2.0 * compute_rate(argument) > threshold * threshold)
    }
}

/// Computes the quantile of a standardized gamma distribution with `skewness` that corresponds to
/// the normal `z_score`, by the Wilson-Hilferty transform.
pub fn compute_gamma_quantile(z_score: f64, skewness: f64) -> f64 {
    let skewness = skewness.max(1e-6);
    2.0 / skewness * ((1.0 + skewness * z_score / 6.0 - skewness * skewness / 36.0).powi(3) - 1.0)
}

fn winsorize(value: f64) -> f64 {
    value.clamp(-WINSORIZING_LIMIT, WINSORIZING_LIMIT)
}
