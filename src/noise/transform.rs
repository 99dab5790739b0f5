//! Variance-stabilizing transforms and their unbiased inverses.

use super::magnitude::MagnitudeBias;
use super::smoothstep;
use super::variance_model::VarianceModel;

/// Applies the Anscombe transform to `photon_count`, extrapolated linearly below
/// `linear_threshold`.
fn apply_anscombe(photon_count: f64, linear_threshold: f64) -> f64 {
    let root = (photon_count.max(linear_threshold) + 0.375).sqrt();
    2.0 * root + (photon_count - linear_threshold).min(0.0) / root
}

/// Computes the Poisson rate whose Anscombe transform has the expected value `mean`, using a
/// closed-form approximation of the exact unbiased inverse.
fn invert_anscombe(mean: f64, linear_threshold: f64) -> f64 {
    let (clamped_mean, sqrt_three_halves) =
        (mean.max(apply_anscombe(linear_threshold, linear_threshold)), 1.5f64.sqrt());
    let reciprocal = clamped_mean.recip();
    let series = reciprocal
        * (sqrt_three_halves / 4.0
            + reciprocal * (-1.375 + reciprocal * 0.625 * sqrt_three_halves));
    let rate = clamped_mean * clamped_mean / 4.0 - 0.125
        + series
        + 0.5 * clamped_mean * (mean - clamped_mean);
    // A rate from -1 to 0 is denoising error, and becomes 0. A lower rate indicates a dead pixel.
    rate.max((rate + 1.0).min(0.0))
}

/// A tabulated transform to unit variance, for magnitudes in units of one real channel's sigma.
pub struct MagnitudeTable {
    bias: MagnitudeBias,
    /// The transform at multiples of [`Self::STEP`]. Beyond the table, it is the identity.
    transformed_values: Vec<f64>,
    /// For increasing signals: the mean transformed magnitude and the mean magnitude.
    means: Vec<[f64; 2]>,
}

impl MagnitudeTable {
    const STEP: f64 = 0.25;
    const TRANSFORMED_COLUMN: usize = 0;
    const MAGNITUDE_COLUMN: usize = 1;

    fn new(bias: MagnitudeBias) -> Self {
        let mut transformed_values: Vec<f64> =
            (0..=256).map(|index| f64::from(index) * Self::STEP).collect();
        for index in (0..transformed_values.len() - 1).rev() {
            let standard_deviation =
                bias.compute_standard_deviation((index as f64 + 0.5) * Self::STEP);
            transformed_values[index] =
                transformed_values[index + 1] - Self::STEP / standard_deviation;
        }
        let mut table = Self { bias, transformed_values, means: Vec::new() };

        // Midpoint quadrature over the noise component parallel to the signal (x), and the norm of
        // the orthogonal components (y).
        let offsets = (-12..12).map(|node| 0.4 * (f64::from(node) + 0.5));
        let parallel_nodes: Vec<[f64; 2]> =
            offsets.clone().map(|x| [x, (-0.5 * x * x).exp()]).collect();
        let mode = (2.0 * bias.coil_count - 2.0).sqrt();
        let compute_chi_density =
            |x: f64| (mode * mode * ((x / mode.max(1.0)).ln() + 0.5) - 0.5 * x * x).exp();
        let radii = offsets.map(|x| x + mode).filter(|&x| x > 0.0);
        let orthogonal_nodes: Vec<[f64; 2]> = radii.map(|x| [x, compute_chi_density(x)]).collect();
        let compute_means = |signal: f64| {
            let mut sums = [0.0; 3];
            for ([x, x_weight], [y, y_weight]) in
                parallel_nodes.iter().flat_map(|x| orthogonal_nodes.iter().map(move |y| (x, y)))
            {
                let (value, weight) = (((signal + x).powi(2) + y * y).sqrt(), x_weight * y_weight);
                sums = [
                    sums[0] + weight * table.transform_value(value),
                    sums[1] + weight * value,
                    sums[2] + weight,
                ];
            }
            [sums[0] / sums[2], sums[1] / sums[2]]
        };
        table.means = (0..32).map(|index| compute_means(f64::from(index * index) / 16.0)).collect();
        table
    }

    fn transform_value(&self, value: f64) -> f64 {
        let index = (value / Self::STEP) as usize;
        match self.transformed_values.get(index..index.saturating_add(2)) {
            Some(&[low, high]) => low + (high - low) * (value / Self::STEP - index as f64),
            _ => value,
        }
    }

    /// Converts `mean` from `source_column` of `means` to the other column, by linear
    /// interpolation. Beyond the table, the columns differ by a constant.
    fn convert_mean(&self, mean: f64, source_column: usize) -> f64 {
        let target_column = 1 - source_column;
        let index = self.means.partition_point(|row| row[source_column] < mean);
        let [low, high] = [index.saturating_sub(1), index.min(self.means.len() - 1)]
            .map(|index| self.means[index]);
        let slope = match high[source_column] > low[source_column] {
            true => {
                (high[target_column] - low[target_column])
                    / (high[source_column] - low[source_column])
            }
            false => 1.0,
        };
        low[target_column] + slope * (mean - low[source_column])
    }
}

/// Removes the signal dependence of a [`VarianceModel`]. Where the noise is `sigma_factor` times
/// the model's, the transformed noise has the standard deviation `sigma_factor`.
pub enum StabilizingTransform {
    Linear { sigma: f64 },
    Anscombe { gain: f64, offset: f64, linear_threshold: f64, sigma_inflation: f64 },
    Magnitude { sigma: f64, table: MagnitudeTable },
}

impl StabilizingTransform {
    pub fn new(variance_model: VarianceModel) -> Self {
        match variance_model {
            VarianceModel::Constant { sigma } => Self::Linear { sigma },
            VarianceModel::Poisson { gain, offset, min_signal } => {
                let linear_threshold = ((min_signal - offset) / gain - 0.375).max(0.0);
                // A camera's read noise has heavier tails than a Gaussian, which would remain as
                // isolated outliers if sigma were not overestimated slightly.
                let sigma_inflation = 1.0 + 0.06 * smoothstep(0.0, 2.0, linear_threshold);
                Self::Anscombe { gain, offset, linear_threshold, sigma_inflation }
            }
            VarianceModel::Magnitude { sigma, bias } => {
                Self::Magnitude { sigma, table: MagnitudeTable::new(bias) }
            }
        }
    }

    #[inline]
    pub fn transform_value(&self, value: f64, sigma_factor: f64) -> f64 {
        match *self {
            Self::Linear { sigma } => value / sigma,
            Self::Anscombe { gain, offset, linear_threshold, sigma_inflation } => {
                apply_anscombe((value - offset) / gain, linear_threshold) / sigma_inflation
            }
            Self::Magnitude { sigma, ref table } => {
                sigma_factor * table.transform_value(value / (sigma * sigma_factor))
            }
        }
    }

    /// Computes the signal whose transformed measurements have the expected value `mean`.
    #[inline]
    pub fn invert_mean(&self, mean: f64, sigma_factor: f64) -> f64 {
        self.invert_mean_with_bias_factor(mean, sigma_factor, sigma_factor)
    }

    /// Runs [`Self::invert_mean`], with a separate factor on the sigma of the magnitude bias.
    #[inline]
    pub fn invert_mean_with_bias_factor(
        &self,
        mean: f64,
        sigma_factor: f64,
        bias_factor: f64,
    ) -> f64 {
        match *self {
            Self::Linear { sigma } => mean * sigma,
            Self::Anscombe { gain, offset, linear_threshold, sigma_inflation } => {
                offset + gain * invert_anscombe(mean * sigma_inflation, linear_threshold)
            }
            Self::Magnitude { sigma, ref table } => {
                let magnitude = sigma_factor
                    * table.convert_mean(mean / sigma_factor, MagnitudeTable::TRANSFORMED_COLUMN);
                sigma * bias_factor * table.bias.remove_bias(magnitude / bias_factor)
            }
        }
    }

    /// Computes the expected transformed measurement of `signal`; the inverse of
    /// [`Self::invert_mean`].
    pub fn compute_transformed_mean(&self, signal: f64, sigma_factor: f64) -> f64 {
        if let Self::Magnitude { sigma, table } = self {
            return sigma_factor
                * table.convert_mean(
                    table.bias.add_bias(signal / (sigma * sigma_factor)),
                    MagnitudeTable::MAGNITUDE_COLUMN,
                );
        }
        // The bias varies slowly, so one step of fixed-point iteration removes it.
        let biased_mean = self.transform_value(signal, sigma_factor);
        2.0 * biased_mean
            - self.transform_value(self.invert_mean(biased_mean, sigma_factor), sigma_factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::SeededRng;

    #[test]
    fn magnitude_transform_gives_unit_variance_and_has_unbiased_inverse() {
        for (coil_count, signal) in [(1, 0.8), (1, 2.0), (1, 70.0), (4, 3.0), (32, 6.0), (32, 40.0)]
        {
            let bias = MagnitudeBias { coil_count: coil_count.into(), correction_weight: 1.0 };
            let transform =
                StabilizingTransform::new(VarianceModel::Magnitude { sigma: 2.0, bias });
            let mut rng = SeededRng::new(1, 0);
            let mut sample_transformed = |_| {
                let orthogonal_energy: f64 =
                    (1..2 * coil_count).map(|_| rng.sample_normal().powi(2)).sum();
                transform.transform_value(
                    2.0 * ((signal + rng.sample_normal()).powi(2) + orthogonal_energy).sqrt(),
                    1.0,
                )
            };
            let values: Vec<f64> = (0..20_000).map(&mut sample_transformed).collect();
            let mean = values.iter().sum::<f64>() / 2e4;
            let standard_deviation =
                (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / 2e4).sqrt();
            let estimate = transform.invert_mean(mean, 1.0) / 2.0;
            assert!(
                (estimate - signal).abs() < 0.05,
                "{estimate} for {signal} with {coil_count} coils"
            );
            assert!(
                (standard_deviation - 1.0).abs() < 0.08,
                "{standard_deviation} at {signal} with {coil_count} coils"
            );
            assert!((transform.compute_transformed_mean(2.0 * estimate, 1.0) - mean).abs() < 1e-6);
        }
    }

    #[test]
    fn inverse_anscombe_is_continuous_at_linear_threshold() {
        for linear_threshold in [0.0, 3.0, 100.0] {
            let [below, above] = [-1e-6, 1e-6].map(|offset| {
                invert_anscombe(
                    apply_anscombe(linear_threshold + offset, linear_threshold),
                    linear_threshold,
                )
            });
            assert!(
                (above - below).abs() < 1e-4 && (above - linear_threshold).abs() < 0.3,
                "{below}, {above}"
            );
        }
    }
}
