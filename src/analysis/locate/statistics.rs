//! Subsampling and robust statistics.

use pgdl_image::statistics::{compute_median, estimate_robust_std};

use crate::Grid;

/// Yields at least `target_count` evenly spaced indices below `count`, or all of them. The step is
/// prime, so that it rarely divides the width of an image.
pub fn iter_sample_indices(count: usize, target_count: usize) -> impl Iterator<Item = usize> {
    const STEPS: [usize; 15] =
        [1, 3, 5, 7, 13, 31, 61, 127, 251, 509, 1021, 2039, 4093, 16381, 65521];
    (0..count).step_by(STEPS.into_iter().rfind(|step| step * target_count <= count).unwrap_or(1))
}

/// Yields the positions of the first voxels of evenly spaced rows of `grid`, which have at least
/// `target_count` voxels in all, or of all rows.
pub fn iter_sample_rows(grid: Grid, target_count: usize) -> impl Iterator<Item = [usize; 3]> {
    const MIN_ROW_COUNT: usize = 48;
    let target_row_count = target_count.div_ceil(grid.width).max(MIN_ROW_COUNT);
    iter_sample_indices(grid.voxel_count() / grid.width, target_row_count)
        .map(move |row_index| grid.unravel_index(row_index * grid.width))
}

/// Estimates the variance about the median of noise that may be skewed, among `values` that may
/// contain signal. The mean square is used if skewness can explain its excess over the robust
/// estimate, which is otherwise used.
pub fn estimate_centered_variance(mut values: Vec<f32>) -> f64 {
    /// The ratio is about 2 for the exponential distribution of single-look speckle intensity, and
    /// lower for any other number of looks. The rest allows for sampling error.
    const MAX_NOISE_VARIANCE_RATIO: f64 = 3.0;
    let median = compute_median(&mut values);
    values.iter_mut().for_each(|value| *value -= median as f32);
    let (variance, robust_variance) =
        (estimate_clipped_variance(&values), estimate_robust_std(&values).powi(2));
    if variance < MAX_NOISE_VARIANCE_RATIO * robust_variance { variance } else { robust_variance }
}

/// Estimates the variance of zero-mean `values` by sigma clipping from their mean square. Unlike
/// the median absolute deviation, this is nearly unbiased for discrete and skewed noise.
pub fn estimate_clipped_variance(values: &[f32]) -> f64 {
    /// The square of the clipping threshold, in variances.
    const CLIP_THRESHOLD: f64 = 16.0;
    const MAX_ITERATION_COUNT: usize = 5;
    let mut variance = f64::INFINITY;
    for _ in 0..MAX_ITERATION_COUNT {
        let squares = values.iter().map(|&value| f64::from(value).powi(2));
        let (sum, count) = squares
            .filter(|&square| square <= CLIP_THRESHOLD * variance)
            .fold((0.0, 0), |(sum, count), square| (sum + square, count + 1));
        let previous_variance = std::mem::replace(&mut variance, sum / count.max(1) as f64);
        if variance >= 0.99 * previous_variance {
            break;
        }
    }
    variance
}

/// Returns `value`, or 0 if it is NaN.
pub fn replace_nan_with_zero(value: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value }
}
