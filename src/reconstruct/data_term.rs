//! The measurements and their noise, which together define the cost of a residual.

use std::sync::Arc;

use pgdl_core::ensure;

use super::fourier::RealFft;
use crate::error::ReconstructError;
use crate::graph::{Expr, Graph, Shape, Tensor};
use crate::noise::validate_sigma;
use crate::{Grid, Result};

/// Measurements with their noise: the term `rᵀ W r / σ²` for the residual `r = y - Ax`.
#[derive(Clone)]
pub struct DataTerm {
    /// The measurements divided by `scale`, so that their squares stay within the range of `f32`.
    pub(super) values: Vec<f32>,
    /// A power of two, so that the division is exact.
    pub(super) scale: f64,
    /// The inverse variance of each value relative to `sigma`, or 0 if it was not measured.
    pub(super) weights: Vec<f32>,
    /// In the units of `values`.
    pub(super) sigma: f64,
    pub(super) correlation: Option<NoiseCorrelation>,
    /// 1 for each value that is only a lower bound, and 0 for the others.
    pub(super) saturation_mask: Option<Arc<[f32]>>,
}

/// The correlation of the noise between measurements.
#[derive(Clone)]
pub enum NoiseCorrelation {
    /// Stationary noise, whose power in the measured band is `band_power` times its variance. `gains`
    /// are that power divided by the power of each bin.
    Spectrum { fft: RealFft, gains: Arc<[f32]>, band_power: f64 },
    /// An offset that is shared along y, as by the views of one detector. The field is its share of
    /// the variance of the mean along y.
    ColumnOffsets(f64),
}

impl DataTerm {
    /// Creates the term for `measurements` with white Gaussian noise of `sigma`. Values that are not
    /// finite are treated as missing.
    pub fn new(measurements: &[f32], sigma: f64) -> Result<Self> {
        validate_sigma(Some(sigma))?;
        let weights = measurements.iter().map(|value| value.is_finite().into()).collect();
        let values = measurements.iter().map(|&value| if value.is_finite() { value } else { 0.0 });
        let mut term = Self::from_weights(values.collect(), weights);
        term.set_sigma(sigma);
        Ok(term)
    }

    /// Multiplies the inverse variance of each measurement by its entry of `weights`, which should
    /// average about 1.
    pub fn with_weights(mut self, weights: &[f32]) -> Result<Self> {
        ensure!(
            weights.len() == self.weights.len()
                && weights.iter().all(|weight| (0.0..1e12).contains(weight)),
            ReconstructError::InvalidWeights { measurement_count: self.weights.len() }
        );
        self.weights.iter_mut().zip(weights).for_each(|(weight, factor)| *weight *= factor);
        Ok(self)
    }

    /// Creates a noise-free term from finite `values`.
    pub(super) fn from_weights(mut values: Vec<f32>, weights: Vec<f32>) -> Self {
        let peak = values.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
        let scale = f64::from(peak).log2().floor().exp2();
        values.iter_mut().for_each(|value| *value /= scale as f32);
        Self { values, scale, weights, sigma: 0.0, correlation: None, saturation_mask: None }
    }

    /// Sets the noise level, in the units of the measurements.
    pub(super) fn set_sigma(&mut self, sigma: f64) {
        self.sigma = (sigma / self.scale).min(1e3);
    }

    pub(super) fn count_measurements(&self) -> usize {
        self.weights.iter().filter(|&&weight| weight > 0.0).count()
    }

    /// Computes the RMS of the entries of `values` that were measured.
    pub(super) fn compute_rms(&self, values: &[f32]) -> f64 {
        let measured = values.iter().zip(&self.weights).filter(|(_, weight)| **weight > 0.0);
        let sum: f64 = measured.map(|(&value, _)| f64::from(value).powi(2)).sum();
        (sum / self.count_measurements().max(1) as f64).sqrt()
    }

    /// Returns the sigma of white noise that is as strong as this noise in the measured band.
    pub(super) fn get_band_sigma(&self) -> f64 {
        match self.correlation {
            Some(NoiseCorrelation::Spectrum { band_power, .. }) => self.sigma * band_power.sqrt(),
            _ => self.sigma,
        }
    }

    /// Sets to 0 the entries of `residual` whose saturated value the prediction exceeds.
    pub(super) fn clear_saturated_entries(&self, residual: &mut [f32]) {
        for (value, &mask_value) in
            residual.iter_mut().zip(self.saturation_mask.iter().flat_map(|mask| mask.iter()))
        {
            *value -= mask_value * value.min(0.0);
        }
    }

    /// Adds `W * residual`, where `weights` are the diagonal of `W` for uncorrelated noise.
    pub(super) fn add_weighted(
        &self,
        graph: &mut Graph,
        residual: Tensor,
        weights: Tensor,
    ) -> Tensor {
        let Some(correlation) = &self.correlation else { return graph.map(residual * weights) };
        let standardized = graph.map(residual * Expr::from(weights).sqrt());
        let decorrelated = match correlation {
            NoiseCorrelation::Spectrum { fft, gains, .. } => {
                fft.add_filter(graph, standardized, gains, None).into()
            }
            &NoiseCorrelation::ColumnOffsets(fraction) => {
                let shape = Shape::new(1, Grid { height: 1, ..residual.shape().grid }, 1);
                standardized - graph.mean(standardized, shape) * fraction
            }
        };
        graph.map(decorrelated * Expr::from(weights).sqrt())
    }

    /// Returns whether the noise explains all negative values, which cover `grid`, both singly and in
    /// the means of blocks.
    pub(super) fn is_nonnegative(&self, grid: Grid) -> bool {
        const MIN_Z_SCORE: f64 = -6.0;
        // Allows for the rounding of a simulated measurement without noise.
        let sigma = self.get_band_sigma().max(1e-5);
        [1, 4, 16].into_iter().all(|length: usize| {
            let blocks = Grid::from(grid.sizes().map(|size| size.div_ceil(length)));
            let mut sums = vec![[0.0f32; 2]; blocks.voxel_count()];
            for (row, (values, weights)) in
                self.values.chunks(grid.width).zip(self.weights.chunks(grid.width)).enumerate()
            {
                let start = blocks.linear_index([
                    0,
                    row % grid.height / length,
                    row / grid.height / length,
                ]);
                for ([sum, total], (values, weights)) in
                    sums[start..].iter_mut().zip(values.chunks(length).zip(weights.chunks(length)))
                {
                    *sum += values
                        .iter()
                        .zip(weights)
                        .map(|(value, weight)| value * weight)
                        .sum::<f32>();
                    *total += weights.iter().sum::<f32>();
                }
            }
            sums.iter().all(|&[sum, total]| sum >= (MIN_Z_SCORE * sigma) as f32 * total.sqrt())
        })
    }
}
