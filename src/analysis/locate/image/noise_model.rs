//! The noise of a frame, estimated from the residual of its decomposition.

use pgdl_image::statistics::{TARGET_SAMPLE_COUNT, compute_quantiles, sample_valid_values};
use rayon::prelude::*;

use super::preprocessing::NormalizedFrame;
use super::variance::{VarianceFunction, compute_pseudo_residuals, estimate_variance_factors};
use crate::Grid;
use crate::analysis::locate::fitting::Decomposition;
use crate::analysis::locate::statistics::{
    estimate_centered_variance, estimate_clipped_variance, iter_sample_indices, iter_sample_rows,
};

/// With fewer pseudo-residuals, the noise cannot be estimated.
pub const MIN_NOISE_SAMPLE_COUNT: usize = 32;
/// Edges alone can make adjacent voxels appear this correlated.
const MIN_CORRELATION: f64 = 0.06;
const MAX_CORRELATION: f64 = 0.98;
/// Above this correlation, differences of adjacent voxels determine the variance poorly.
const STRONG_CORRELATION: f64 = 0.5;
/// The factor on the reciprocal sigma of a saturated voxel, which only bounds its component.
const SATURATED_WEIGHT: f32 = 0.01;
/// The smallest sigma of such a voxel in normalized units, which is 1% of the range.
const MIN_SATURATED_SIGMA: f32 = 1.0;
/// If the variance exceeds that of the pseudo-residuals by more than this factor, their
/// variation is mostly signal, and the variance is taken as constant.
const MAX_LOCAL_VARIANCE_RATIO: f64 = 10.0;
/// The number of voxels of a parallel task.
const CHUNK_SIZE: usize = 1 << 13;
const SECOND_DIFFERENCE: [f32; 3] = [1.0, -2.0, 1.0];

/// The variance of the noise as a function of the signal and the position, and its correlation.
#[derive(Clone)]
pub struct NoiseModel {
    function: VarianceFunction,
    /// Each voxel's factor on the variance, if that varies across the frame.
    variance_factors: Option<Vec<f32>>,
    /// The variance relative to that of the pseudo-residuals, which omit correlated noise.
    variance_ratio: f64,
    /// The smallest standard deviation of `function` times `variance_factors`.
    min_sigma: f64,
    /// The typical standard deviation.
    pub sigma: f64,
    /// The correlation of adjacent voxels along each grid axis.
    pub correlation: [f64; 3],
}

impl NoiseModel {
    /// Estimates the noise from the residual of `decomposition`. A `known_sigma` replaces the
    /// variance. Returns the number of pseudo-residuals as the error if they are too few.
    pub fn estimate(
        frame: &NormalizedFrame,
        decomposition: &Decomposition,
        known_sigma: Option<f64>,
    ) -> Result<Self, usize> {
        let mut model = match known_sigma {
            Some(sigma) => {
                Self::from_function(VarianceFunction::new_constant(sigma * sigma), sigma, sigma)
            }
            None => Self::estimate_variance(frame, decomposition)?,
        };
        let mut variance_ratio = model.update_correlation(frame, decomposition);
        if variance_ratio > MAX_LOCAL_VARIANCE_RATIO && known_sigma.is_none() {
            model = Self::from_function(
                VarianceFunction::new_constant(model.sigma.powi(2)),
                model.sigma,
                frame.min_sigma,
            );
            variance_ratio = model.update_correlation(frame, decomposition);
        }
        if known_sigma.is_none() {
            model.variance_ratio = variance_ratio;
            model.sigma *= variance_ratio.sqrt();
        }
        Ok(model)
    }

    /// Estimates the correlation. Returns the variance of the residual relative to the model's.
    fn update_correlation(
        &mut self,
        frame: &NormalizedFrame,
        decomposition: &Decomposition,
    ) -> f64 {
        let mut standardized = self.compute_inverse_sigmas(frame, decomposition);
        standardized
            .iter_mut()
            .zip(&decomposition.residual)
            .for_each(|(target, value)| *target *= value);
        let min_variance = (frame.min_sigma / self.sigma).powi(2);
        let variance_ratio;
        (self.correlation, variance_ratio) =
            estimate_correlation(&standardized, decomposition.geometry.grid, min_variance);
        variance_ratio
    }

    fn from_function(function: VarianceFunction, sigma: f64, min_sigma: f64) -> Self {
        Self {
            function,
            variance_factors: None,
            variance_ratio: 1.0,
            min_sigma,
            sigma,
            correlation: [0.0; 3],
        }
    }

    /// Estimates the variance of the pseudo-residuals.
    fn estimate_variance(
        frame: &NormalizedFrame,
        decomposition: &Decomposition,
    ) -> Result<Self, usize> {
        let Decomposition { geometry, corrected, residual, .. } = decomposition;
        let mut pseudo_residuals =
            compute_pseudo_residuals(&frame.mask_saturated_voxels(residual), geometry.grid);
        let sample = sample_valid_values(&pseudo_residuals);
        if sample.len() < MIN_NOISE_SAMPLE_COUNT {
            return Err(sample.len());
        }
        let sigma = estimate_clipped_variance(&sample).sqrt().max(frame.min_sigma);
        let backgrounds = iter_sample_indices(residual.len(), 1 << 12)
            .map(|index| frame.values[index] - corrected[index]);
        let [origin] = compute_quantiles(
            &mut backgrounds.filter(|value| !value.is_nan()).collect::<Vec<_>>(),
            [0.01],
        );

        // The voxels of components are subsampled separately, because they may be few.
        let is_component = |index: usize| (corrected[index] - residual[index]).abs() > sigma as f32;
        let component_indices: Vec<usize> =
            (0..residual.len()).filter(|&index| is_component(index)).collect();
        let indices = iter_sample_indices(residual.len(), TARGET_SAMPLE_COUNT)
            .filter(|&index| !is_component(index))
            .chain(
                iter_sample_indices(component_indices.len(), TARGET_SAMPLE_COUNT)
                    .map(|rank| component_indices[rank]),
            );
        let samples = indices
            .map(|index| (frame.values[index] - residual[index], pseudo_residuals[index]))
            .filter(|(_, value)| !value.is_nan());
        let function =
            VarianceFunction::estimate(samples, origin as f32, sigma, frame.min_sigma.powi(2));
        pseudo_residuals.par_chunks_mut(CHUNK_SIZE).enumerate().for_each(|(chunk_index, chunk)| {
            let start = chunk_index * CHUNK_SIZE;
            let mut variances = vec![0.0; chunk.len()];
            write_signals(&mut variances, &frame.values[start..], &residual[start..]);
            function.convert_to_variances(&mut variances);
            chunk
                .iter_mut()
                .zip(variances)
                .for_each(|(value, variance)| *value *= *value / variance);
        });
        let variance_factors = estimate_variance_factors(&pseudo_residuals, geometry);
        Ok(Self { variance_factors, ..Self::from_function(function, sigma, frame.min_sigma) })
    }

    /// Computes the standard deviation at the voxel `index`, if its expected value is `signal`.
    pub fn compute_sigma(&self, index: usize, signal: f32) -> f64 {
        let mut values = [signal];
        self.convert_to_sigmas(index, &mut values);
        values[0].into()
    }

    /// Replaces the expected `values` of the voxels from `first_index` on by their standard
    /// deviations.
    fn convert_to_sigmas(&self, first_index: usize, values: &mut [f32]) {
        self.function.convert_to_variances(values);
        if let Some(factors) = &self.variance_factors {
            values
                .iter_mut()
                .zip(&factors[first_index..])
                .for_each(|(value, factor)| *value *= factor);
        }
        let (min_variance, ratio) = (self.min_sigma.powi(2) as f32, self.variance_ratio as f32);
        values.iter_mut().for_each(|value| *value = (value.max(min_variance) * ratio).sqrt());
    }

    /// Computes the reciprocal standard deviation of each voxel, at the value that `decomposition`
    /// predicts for it.
    pub fn compute_inverse_sigmas(
        &self,
        frame: &NormalizedFrame,
        decomposition: &Decomposition,
    ) -> Vec<f32> {
        let mut inverse_sigmas = vec![0.0; frame.values.len()];
        inverse_sigmas.par_chunks_mut(CHUNK_SIZE).enumerate().for_each(|(chunk_index, chunk)| {
            let start = chunk_index * CHUNK_SIZE;
            let [values, corrected, residual] =
                [&frame.values, &decomposition.corrected, &decomposition.residual]
                    .map(|values| &values[start..][..chunk.len()]);
            write_signals(chunk, values, residual);
            self.convert_to_sigmas(start, chunk);
            for (index, target) in chunk.iter_mut().enumerate() {
                let is_saturated = values[index] >= frame.saturation_level;
                let is_modeled = residual[index] < 0.5 * corrected[index];
                let saturated_sigma = (*target / SATURATED_WEIGHT).max(MIN_SATURATED_SIGMA);
                *target = if is_saturated & is_modeled { saturated_sigma } else { *target }.recip();
            }
        });
        inverse_sigmas
    }

    /// Reduces the model to the white noise that the pseudo-residuals show.
    pub fn remove_correlation(&mut self) {
        self.sigma /= self.variance_ratio.sqrt();
        (self.variance_ratio, self.correlation) = (1.0, [0.0; 3]);
    }

    /// Returns the fraction of the variance that the pseudo-residuals show to be white noise.
    pub fn get_white_fraction(&self) -> f64 {
        self.variance_ratio.recip().min(1.0)
    }
}

/// Sets `signals` to the expected values: `values` minus their `residuals`.
fn write_signals(signals: &mut [f32], values: &[f32], residuals: &[f32]) {
    for (signal, (value, residual)) in signals.iter_mut().zip(values.iter().zip(residuals)) {
        *signal = value - residual;
    }
}

/// Estimates the variance of a finite difference of `values` along `axis`, whose taps are `lag`
/// voxels apart. Returns it relative to the gain for white noise, and the number of samples.
fn estimate_difference_variance(
    values: &[f32],
    grid: Grid,
    axis: usize,
    lag: usize,
    taps: &[f32],
) -> (f64, usize) {
    let stride = lag * grid.strides()[axis];
    let mut start_counts = grid.sizes();
    start_counts[axis] = start_counts[axis].saturating_sub(lag * (taps.len() - 1));
    let mut differences = Vec::new();
    for row in
        iter_sample_rows(grid, TARGET_SAMPLE_COUNT).filter(|row| row[axis] < start_counts[axis])
    {
        let offset = differences.len();
        differences.resize(offset + start_counts[0], 0.0);
        for (tap, weight) in taps.iter().enumerate() {
            let source = &values[grid.linear_index(row) + tap * stride..];
            differences[offset..]
                .iter_mut()
                .zip(source)
                .for_each(|(sum, value)| *sum += weight * value);
        }
    }
    differences.retain(|difference| !difference.is_nan());
    let gain: f32 = taps.iter().map(|weight| weight * weight).sum();
    (estimate_clipped_variance(&differences) / f64::from(gain), differences.len())
}

/// Estimates the correlation of adjacent `values` along each axis from their variograms of second
/// differences, and their variance if they are correlated, or else 1.
fn estimate_correlation(values: &[f32], grid: Grid, min_variance: f64) -> ([f64; 3], f64) {
    // The relative variance of a second difference whose adjacent taps have this correlation.
    let compute_variogram =
        |correlation: f64| 1.0 - (4.0 * correlation - correlation.powi(4)) / 3.0;
    let (mut correlations, mut variance_sum, mut total_count) = ([0.0; 3], 0.0, 0.0);
    for (axis, correlation) in correlations.iter_mut().enumerate() {
        let [(near_variance, _), (far_variance, count)] = [1, 2]
            .map(|lag| estimate_difference_variance(values, grid, axis, lag, &SECOND_DIFFERENCE));
        let (near_variance, count) = (near_variance.max(min_variance), count as f64);
        let estimate = (1..=1000)
            .map(|step| MAX_CORRELATION * f64::from(step) / 1000.0)
            .take_while(|&trial| {
                near_variance * compute_variogram(trial.powi(4))
                    < far_variance * compute_variogram(trial)
            })
            .last();
        *correlation = estimate
            .filter(|&estimate| estimate > MIN_CORRELATION + 3.0 / count.sqrt())
            .unwrap_or(0.0);
        variance_sum += count * near_variance / compute_variogram(*correlation);
        total_count += count;
    }
    if correlations == [0.0; 3] {
        return (correlations, 1.0);
    }
    let mut variance = variance_sum / total_count;
    if correlations.iter().any(|&correlation| correlation > STRONG_CORRELATION) {
        // Under skewed noise, only a mean square is comparable with the semivariances.
        let total_variance = estimate_centered_variance(sample_valid_values(values));
        variance = total_variance.clamp(0.25 * variance, 4.0 * variance).max(min_variance);
        for (axis, correlation) in
            correlations.iter_mut().enumerate().filter(|(_, value)| **value > 0.0)
        {
            let (semivariance, _) =
                estimate_difference_variance(values, grid, axis, 1, &[-1.0, 1.0]);
            *correlation = (1.0 - semivariance / variance).clamp(0.0, MAX_CORRELATION);
        }
    }
    (correlations, variance)
}
