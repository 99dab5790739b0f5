//! Basic statistics of samples.

use rayon::prelude::*;

/// The sample size at which the statistics of a frame are precise enough.
pub const TARGET_SAMPLE_COUNT: usize = 1 << 14;

/// Returns whether `mask_value` selects its voxel, which it does unless it is zero or NaN.
#[inline]
pub fn is_mask_value_set(mask_value: f32) -> bool {
    mask_value.abs() > 0.0
}

/// Finds the minimum and maximum of `values`, ignoring NaN.
pub fn find_min_max(values: impl IntoIterator<Item = f32>) -> (f32, f32) {
    values
        .into_iter()
        .fold((f32::MAX, f32::MIN), |(min, max), value| (min.min(value), max.max(value)))
}

/// Sorts `values`, and returns the least positive difference between two of them, or 0.
pub fn find_level_spacing(values: &mut [f32]) -> f64 {
    values.sort_unstable_by(f32::total_cmp);
    let gaps = values.array_windows().map(|[low, high]| high - low).filter(|&gap| gap > 0.0);
    gaps.reduce(f32::min).unwrap_or(0.0).into()
}

/// Computes the upper median of `values`, reordering them. Returns 0 if there are none.
pub fn compute_median(values: &mut [f32]) -> f64 {
    if values.is_empty() {
        0.0
    } else {
        (*values.select_nth_unstable_by(values.len() / 2, f32::total_cmp).1).into()
    }
}

/// Subsamples the `values` that are not NaN, to about [`TARGET_SAMPLE_COUNT`] of them.
pub fn sample_valid_values(values: &[f32]) -> Vec<f32> {
    let valid_values = values.iter().copied().filter(|value| !value.is_nan());
    let step = (valid_values.clone().count() / TARGET_SAMPLE_COUNT) | 1;
    valid_values.step_by(step).collect()
}

/// Computes the quantiles of `values` at `fractions` without interpolation, reordering them. Returns
/// 0 if there are none.
pub fn compute_quantiles<T: Copy + Into<f64>, const N: usize>(
    values: &mut [T],
    fractions: [f64; N],
) -> [f64; N] {
    let compare = |&a: &T, &b: &T| f64::total_cmp(&a.into(), &b.into());
    fractions.map(|fraction| match values.len() {
        0 => 0.0,
        count => {
            let rank = ((fraction * count as f64) as usize).min(count - 1);
            (*values.select_nth_unstable_by(rank, compare).1).into()
        }
    })
}

/// Estimates the standard deviation of zero-mean Gaussian `values` that contain outliers, by two
/// iterations of sigma clipping that start from the median absolute deviation.
pub fn estimate_robust_std(values: &[f32]) -> f64 {
    /// The clipping threshold, in standard deviations.
    const CLIP_THRESHOLD: f64 = 3.0;
    /// The variance of a standard normal distribution truncated at `CLIP_THRESHOLD`.
    const CLIPPED_VARIANCE: f64 = 0.973_337;
    /// The median absolute deviation of a standard normal distribution.
    const NORMAL_MAD: f64 = 0.6745;

    let compute_inlier_rms = |threshold: f64| {
        let inliers =
            values.iter().map(|&value| f64::from(value)).filter(|value| value.abs() <= threshold);
        let (sum, count) =
            inliers.fold((0.0, 0.0), |(sum, count), value| (sum + value * value, count + 1.0));
        (sum / f64::max(count, 1.0)).sqrt()
    };
    let initial_sigma =
        compute_median(&mut values.iter().map(|value| value.abs()).collect::<Vec<_>>())
            / NORMAL_MAD;
    if initial_sigma == 0.0 {
        // Most values are 0, as at low photon counts.
        return compute_inlier_rms(f64::MAX);
    }
    (0..2).fold(initial_sigma, |sigma, _| {
        compute_inlier_rms(CLIP_THRESHOLD * sigma) / CLIPPED_VARIANCE.sqrt()
    })
}

/// Sums `compute_term` over `values` in parallel, in an order that is independent of the thread
/// count.
pub fn sum_deterministic(values: &[f32], compute_term: impl Fn(f32) -> f64 + Sync) -> f64 {
    let sum_chunk = |chunk: &[f32]| chunk.iter().map(|&value| compute_term(value)).sum::<f64>();
    values.par_chunks(1 << 16).map(sum_chunk).collect::<Vec<_>>().into_iter().sum()
}
