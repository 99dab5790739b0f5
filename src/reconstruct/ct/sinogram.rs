//! A sinogram in the projector's order, and the estimation of its noise.

use pgdl_image::statistics::{compute_median, compute_quantiles, estimate_robust_std};
use rayon::prelude::*;

use crate::Grid;

/// Limits the estimated ratio of the noise variances of the darkest and the brightest rays.
const MAX_VARIANCE_RATIO: f64 = 100.0;
/// Limits the logarithm of the ratio between two weights.
const MAX_VARIANCE_EXPONENT: f32 = 10.0;
const SIXTH_DIFFERENCE_KERNEL: [f32; 7] = [1.0, -6.0, 15.0, -20.0, 15.0, -6.0, 1.0];

/// Line integrals with detectors along x, views along y and slices along z.
#[derive(Clone)]
pub struct Sinogram {
    pub grid: Grid,
    /// All finite. Those of no weight are interpolated.
    pub values: Vec<f32>,
    /// The relative inverse variance of each value, or 0 if it is missing.
    pub weights: Vec<f32>,
}

impl Sinogram {
    /// Treats the `values` that are not finite as missing.
    pub fn new(grid: Grid, values: Vec<f32>) -> Self {
        let weights = values.iter().map(|value| value.is_finite().into()).collect();
        let mut sinogram = Self { grid, values, weights };
        sinogram.interpolate_missing();
        sinogram
    }

    pub fn get_slice_length(&self) -> usize {
        self.grid.width * self.grid.height
    }

    /// Returns a high quantile of the absolute values, which outliers do not affect.
    pub fn estimate_peak(&self) -> f64 {
        let mut magnitudes: Vec<f32> = self
            .values
            .iter()
            .step_by((self.values.len() >> 16) | 1)
            .map(|value| value.abs())
            .collect();
        compute_quantiles(&mut magnitudes, [0.99])[0]
    }

    /// Replaces the values of no weight by linear interpolation along the detector. A view without any
    /// weight repeats the one before it.
    pub fn interpolate_missing(&mut self) {
        let (width, length) = (self.grid.width, self.get_slice_length());
        self.values.par_chunks_mut(length).zip(self.weights.par_chunks(length)).for_each(
            |(slice, weights)| {
                for (start, weights) in (0..)
                    .step_by(width)
                    .zip(weights.chunks(width))
                    .filter(|(_, weights)| weights.contains(&0.0))
                {
                    let (earlier_views, view) = slice.split_at_mut(start);
                    let valid: Vec<usize> =
                        (0..width).filter(|&index| weights[index] > 0.0).collect();
                    for index in (0..width).filter(|&index| weights[index] == 0.0) {
                        let rank = valid.partition_point(|&other| other < index);
                        view[index] = match (valid[..rank].last(), valid.get(rank)) {
                            (Some(&left), Some(&right)) => {
                                view[left]
                                    + (view[right] - view[left]) * (index - left) as f32
                                        / (right - left) as f32
                            }
                            (Some(&nearest), None) | (None, Some(&nearest)) => view[nearest],
                            (None, None) => start
                                .checked_sub(width)
                                .map_or(0.0, |previous| earlier_views[previous + index]),
                        };
                    }
                }
            },
        );
    }

    /// Returns the mean of the central slices, at most `max_count`, as a sinogram of one slice.
    pub fn average_slices(&self, max_count: usize) -> Vec<f32> {
        let (count, mut means) =
            (self.grid.depth.min(max_count), vec![0.0; self.get_slice_length()]);
        for slice in self.values.chunks(means.len()).skip((self.grid.depth - count) / 2).take(count)
        {
            crate::filter::add_scaled(&mut means, slice, (count as f32).recip());
        }
        means
    }

    /// Samples the sixth differences along the detector, weighted and scaled to the noise's sigma. Each
    /// comes with the mean of its values.
    fn sample_differences(&self) -> Vec<[f32; 2]> {
        let (width, length) = (self.grid.width, SIXTH_DIFFERENCE_KERNEL.len());
        let norm = SIXTH_DIFFERENCE_KERNEL.iter().map(|tap| tap * tap).sum::<f32>().sqrt();
        let starts = (0..self.values.len())
            .step_by((self.values.len() >> 16) | 1)
            .filter(|start| start % width + length <= width);
        let differences =
            starts.filter(|&start| !self.weights[start..][..length].contains(&0.0)).map(|start| {
                let window = &self.values[start..][..length];
                let sum: f32 = window
                    .iter()
                    .zip(SIXTH_DIFFERENCE_KERNEL)
                    .map(|(value, tap)| value * tap)
                    .sum();
                [
                    sum * self.weights[start + length / 2].sqrt() / norm,
                    window.iter().sum::<f32>() / length as f32,
                ]
            });
        differences.filter(|&[difference, _]| difference != 0.0).collect()
    }

    /// Estimates the sigma at a weight of 1 from sixth differences along the detector.
    pub fn estimate_local_sigma(&self) -> f64 {
        estimate_robust_std(
            &self
                .sample_differences()
                .into_iter()
                .map(|[difference, _]| difference)
                .collect::<Vec<_>>(),
        )
    }

    /// Computes an upper bound on the sigma from the variance of the view sums, which are equal for a
    /// parallel beam without noise. Unlike differences, it is not raised by edges.
    fn compute_sigma_bound(&self) -> f64 {
        let Grid { width, height: view_count, depth } = self.grid;
        let sums: Vec<f64> = self
            .values
            .chunks(width)
            .map(|view| view.iter().copied().map(f64::from).sum())
            .collect();
        let sum_squared_deviations = |sums: &[f64]| {
            let mean = sums.iter().sum::<f64>() / view_count as f64;
            sums.iter().map(|sum| (sum - mean).powi(2)).sum::<f64>()
        };
        let degrees_of_freedom = (sums.len() - depth) as f64;
        let variance = sums.chunks(view_count).map(sum_squared_deviations).sum::<f64>()
            / degrees_of_freedom
            / width as f64;
        // With few views this estimate is imprecise, so its upper confidence bound is used.
        variance.sqrt() * (1.0 + 2.0 / degrees_of_freedom.sqrt())
    }

    pub fn estimate_sigma(&self) -> f64 {
        self.estimate_local_sigma().min(self.compute_sigma_bound())
    }

    /// Estimates the `b` of a noise variance that is proportional to `exp(b * value)`, as after the
    /// logarithm of counts. Returns 0 unless the noise clearly grows with the value.
    pub fn estimate_variance_slope(&self) -> f64 {
        let mut differences = self.sample_differences();
        differences.sort_by(|a, b| a[1].total_cmp(&b[1]));
        let count = differences.len() / 4;
        let [(low_sigma, low_value), (high_sigma, high_value)] =
            [&differences[..count], &differences[differences.len() - count..]].map(|bin| {
                let (differences, mut values): (Vec<_>, Vec<_>) =
                    bin.iter().map(|&[difference, value]| (difference, value)).unzip();
                (estimate_robust_std(&differences), compute_median(&mut values))
            });
        if count < 100 || high_sigma <= 1.3 * low_sigma || high_value <= low_value {
            return 0.0;
        }
        let slope = (high_sigma / low_sigma).powi(2).min(MAX_VARIANCE_RATIO).ln()
            / (high_value - low_value);
        // Edges also raise the differences, but not the variance of the view sums.
        let compute_ratio = |&[_, value]: &[f32; 2]| (slope * (f64::from(value) - low_value)).exp();
        let mean_ratio =
            differences.iter().map(compute_ratio).sum::<f64>() / differences.len() as f64;
        if self.compute_sigma_bound() > 0.7 * low_sigma * mean_ratio.sqrt() { slope } else { 0.0 }
    }

    /// Multiplies the weights by `exp(-slope * value)`, and scales them to a mean of 1 in the object.
    pub fn apply_variance_slope(&mut self, slope: f64) {
        let (mut weighted_sum, mut total) = (0.0, 0.0);
        for (view, weights) in
            self.values.chunks(self.grid.width).zip(self.weights.chunks_mut(self.grid.width))
        {
            for (index, weight) in weights.iter_mut().enumerate() {
                // The local mean keeps a weight nearly independent of its own noise.
                let window = &view[index.saturating_sub(2)..view.len().min(index + 3)];
                let value = (window.iter().sum::<f32>() / window.len() as f32).max(0.0);
                *weight *= (-(slope as f32 * value).min(MAX_VARIANCE_EXPONENT)).exp();
                (weighted_sum, total) =
                    (weighted_sum + f64::from(*weight * value), total + f64::from(value));
            }
        }
        let scale = if weighted_sum > 0.0 { total / weighted_sum } else { 1.0 };
        self.weights.iter_mut().for_each(|weight| *weight *= scale as f32);
    }
}
