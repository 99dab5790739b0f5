//! Nonparametric estimates of the noise variance, as a function of the signal and of the position.

use std::collections::BTreeMap;

use super::smoothing::compute_local_means;
use crate::Grid;
use crate::analysis::locate::geometry::{FrameGeometry, VoxelBox};
use crate::analysis::locate::statistics::estimate_clipped_variance;
use crate::analysis::resample::AxisResampler;
use crate::filter::apply_separable_filter;

/// The low bits of an `f32` whose removal leaves its logarithm, in quarters of an octave.
const QUARTER_OCTAVE_SHIFT: u32 = f32::MANTISSA_DIGITS - 3;
/// A bin with fewer samples is pooled with a neighbor.
const MIN_BIN_SIZE: f64 = 16.0;
/// Adjacent bins are pooled unless their variances differ by this many standard errors.
const MIN_BIN_DIFFERENCE_SCORE: f64 = 3.5;
/// The variance of a log variance from `n` adjacent pseudo-residuals is about this over `n`.
const LOG_VARIANCE_DISPERSION: f64 = 7.0;
/// The side length of a tile in voxels, for 1, 2 and 3 dimensions.
const TILE_SIZES: [usize; 3] = [256, 16, 8];
/// The z-score at which the correlation of adjacent tiles' log variances is significant.
const MIN_TILE_CORRELATION_SCORE: f64 = 4.0;

/// Applies second differences along up to two axes (Immerkær, 1996), which suppress smooth signal
/// and preserve the variance of white noise. The result is NaN at borders and near NaN.
pub fn compute_pseudo_residuals(values: &[f32], grid: Grid) -> Vec<f32> {
    let axes: Vec<usize> = (0..3).filter(|&axis| grid.sizes()[axis] >= 5).take(2).collect();
    let kernels = [0, 1, 2].map(|axis| match axes.contains(&axis) {
        true => [1.0, -2.0, 1.0].map(|weight| weight / 6f32.sqrt()).to_vec(),
        false => vec![1.0],
    });
    let (mut pseudo_residuals, _) = apply_separable_filter(values, grid, &kernels, [1; 3]);
    for &axis in &axes {
        let mut steps = [1; 3];
        steps[axis] = grid.sizes()[axis] - 1;
        let faces = VoxelBox { start: [0; 3], end: grid.sizes() }.iter_positions(steps);
        faces.for_each(|position| pseudo_residuals[grid.linear_index(position)] = f32::NAN);
    }
    pseudo_residuals
}

/// The variance of the samples in an interval of the signal.
#[derive(Clone, Copy, Debug)]
struct VarianceBin {
    signal: f64,
    variance: f64,
    count: f64,
}

impl VarianceBin {
    /// Computes the difference between the log variances, in standard errors.
    fn compute_difference_score(&self, other: &Self) -> f64 {
        if self.count.min(other.count) < MIN_BIN_SIZE {
            return 0.0;
        }
        (self.variance / other.variance).ln().abs()
            / (LOG_VARIANCE_DISPERSION * (self.count.recip() + other.count.recip())).sqrt()
    }

    fn pool_with(&self, other: &Self) -> Self {
        let count = self.count + other.count;
        let compute_mean =
            |own: f64, others: f64| (own * self.count + others * other.count) / count;
        Self {
            signal: compute_mean(self.signal, other.signal),
            variance: compute_mean(self.variance, other.variance),
            count,
        }
    }
}

/// A linear piece of a [`VarianceFunction`].
#[derive(Clone, Copy, Debug)]
struct Segment {
    /// The interval of the signal, with `end` exclusive.
    start: f32,
    end: f32,
    /// A signal, and the variance there.
    anchor_signal: f32,
    anchor_variance: f32,
    slope: f32,
}

/// The noise variance as a piecewise linear function of the expected signal. It describes photon,
/// magnitude and clipped noise alike.
#[derive(Clone, Debug)]
pub struct VarianceFunction {
    /// They cover all signals, in increasing order.
    segments: Vec<Segment>,
}

impl VarianceFunction {
    pub fn new_constant(variance: f64) -> Self {
        Self::from_bins(&[VarianceBin { signal: 0.0, variance, count: 1.0 }])
    }

    /// Interpolates between `bins`, which must not be empty. Beyond them, only an increase with the
    /// signal is extrapolated.
    fn from_bins(bins: &[VarianceBin]) -> Self {
        let build_segment = |start: f64, end: f64, anchor: &VarianceBin, slope: f64| Segment {
            start: start as f32,
            end: end as f32,
            anchor_signal: anchor.signal as f32,
            anchor_variance: anchor.variance as f32,
            slope: slope as f32,
        };
        let (first, last) = (&bins[0], &bins[bins.len() - 1]);
        let mut segments = vec![build_segment(f64::NEG_INFINITY, first.signal, first, 0.0)];
        let mut slope = 0.0;
        for [lower, upper] in bins.array_windows() {
            slope = (upper.variance - lower.variance) / (upper.signal - lower.signal);
            segments.push(build_segment(lower.signal, upper.signal, lower, slope));
        }
        segments.push(build_segment(last.signal, f64::INFINITY, last, slope.max(0.0)));
        Self { segments }
    }

    /// Estimates the function from `samples`, each an expected signal and a pseudo-residual. The
    /// bins are narrowest at the signal `origin`, on the scale of the typical `sigma`.
    pub fn estimate(
        samples: impl Iterator<Item = (f32, f32)>,
        origin: f32,
        sigma: f64,
        min_variance: f64,
    ) -> Self {
        let mut groups: BTreeMap<i32, (f64, Vec<f32>)> = BTreeMap::new();
        for (signal, pseudo_residual) in samples {
            let offset = (signal - origin) / sigma as f32;
            let rank = ((1.0 + offset.abs()).to_bits() - 1f32.to_bits()) >> QUARTER_OCTAVE_SHIFT;
            let key = rank.cast_signed() * offset.signum() as i32;
            let (signal_sum, pseudo_residuals) = groups.entry(key).or_default();
            *signal_sum += f64::from(signal);
            pseudo_residuals.push(pseudo_residual);
        }
        let summarize_group = |(signal_sum, pseudo_residuals): (f64, Vec<f32>)| VarianceBin {
            signal: signal_sum / pseudo_residuals.len() as f64,
            variance: estimate_clipped_variance(&pseudo_residuals).max(min_variance),
            count: pseudo_residuals.len() as f64,
        };
        let mut bins: Vec<VarianceBin> = groups.into_values().map(summarize_group).collect();
        while let Some((index, _)) = bins
            .array_windows()
            .map(|[lower, upper]| lower.compute_difference_score(upper))
            .enumerate()
            .filter(|&(_, score)| score < MIN_BIN_DIFFERENCE_SCORE)
            .min_by(|a, b| a.1.total_cmp(&b.1))
        {
            let upper = bins.remove(index + 1);
            bins[index] = bins[index].pool_with(&upper);
        }
        if bins.is_empty() { Self::new_constant(sigma * sigma) } else { Self::from_bins(&bins) }
    }

    /// Replaces each of `signals` by the variance there. NaN is left unchanged.
    pub fn convert_to_variances(&self, signals: &mut [f32]) {
        let mut segment = self.segments[0];
        for signal in signals {
            // Adjacent voxels are mostly in the same segment.
            if *signal < segment.start || *signal >= segment.end {
                let index = self.segments[1..].partition_point(|segment| segment.start <= *signal);
                segment = self.segments[index];
            }
            *signal = segment.anchor_variance + segment.slope * (*signal - segment.anchor_signal);
        }
    }
}

/// Estimates each voxel's factor on the variance, from the `squares` of standardized
/// pseudo-residuals. Returns `None` unless the variances of adjacent tiles are correlated.
pub fn estimate_variance_factors(squares: &[f32], geometry: &FrameGeometry) -> Option<Vec<f32>> {
    /// Limits the influence of outliers on a tile's mean square.
    const MAX_SQUARE: f32 = 36.0;
    /// Keeps the logarithm finite in a tile without noise.
    const MIN_FACTOR: f32 = 0.1;
    let grid = geometry.grid;
    let tile_sizes = grid.sizes().map(|size| size.min(TILE_SIZES[geometry.dimension_count - 1]));
    let tile_grid = Grid::from([0, 1, 2].map(|axis| grid.sizes()[axis].div_ceil(tile_sizes[axis])));
    let mut tiles = vec![(0f32, 0usize); tile_grid.voxel_count()];
    for (row_index, row) in squares.chunks(grid.width).enumerate() {
        let position = grid.unravel_index(row_index * grid.width);
        let first_tile =
            tile_grid.linear_index([0, 1, 2].map(|axis| position[axis] / tile_sizes[axis]));
        for (segment, (sum, count)) in row.chunks(tile_sizes[0]).zip(&mut tiles[first_tile..]) {
            for square in segment.iter().filter(|square| !square.is_nan()) {
                (*sum, *count) = (*sum + square.min(MAX_SQUARE), *count + 1);
            }
        }
    }
    let min_count = tile_sizes.iter().product::<usize>().div_ceil(4);
    let factors: Vec<f32> = tiles
        .into_iter()
        .map(
            |(sum, count)| {
                if count < min_count { f32::NAN } else { (sum / count as f32).max(MIN_FACTOR) }
            },
        )
        .collect();

    let logarithms =
        factors.iter().filter(|factor| !factor.is_nan()).map(|&factor| f64::from(factor).ln());
    let mean = logarithms.clone().sum::<f64>() / logarithms.count() as f64;
    let (mut covariance, mut variance, mut pair_count) = (0.0, 0.0, 0f64);
    for (index, position) in tile_grid.iter_positions().enumerate() {
        for axis in (0..3).filter(|&axis| position[axis] > 0) {
            let [first, second] = [index, index - tile_grid.strides()[axis]]
                .map(|tile| f64::from(factors[tile]).ln() - mean);
            if !(first * second).is_nan() {
                covariance += first * second;
                variance += (first * first).midpoint(second * second);
                pair_count += 1.0;
            }
        }
    }
    (covariance * pair_count.sqrt() > MIN_TILE_CORRELATION_SCORE * variance
        && variance > 1e-4 * pair_count)
        .then(|| {
            let deviations: Vec<f32> = factors.iter().map(|factor| factor - 1.0).collect();
            let smoothed = compute_local_means(&deviations, tile_grid, [0.8; 3]);
            let factors: Vec<f32> = smoothed.iter().map(|deviation| 1.0 + deviation).collect();
            let offsets = tile_sizes.map(|size| (size - 1) as f64 / 2.0);
            let resamplers = AxisResampler::from_strides(tile_grid, grid, tile_sizes, offsets);
            AxisResampler::interpolate_image(&resamplers, &factors, tile_grid)
        })
}
