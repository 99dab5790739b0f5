//! Finds the voxels of a blurred image that the sensor did not measure faithfully.

use std::sync::Arc;

use pgdl_image::statistics::{
    compute_median, estimate_robust_std, find_min_max, sample_valid_values,
};

use super::operator::Convolution;
use crate::reconstruct::data_term::DataTerm;
use crate::{Device, Grid, Result};

/// An outlier deviates by more than this many sigmas.
const OUTLIER_THRESHOLD: f32 = 6.0;
/// The least sigma in that test, in the units of a data term.
const MIN_SIGMA: f64 = 1e-3;
/// The PSF's stop band holds at least this share of an outlier's deviation from its neighbors.
const MIN_STOP_BAND_SHARE: f32 = 0.3;
const MIN_LINE_LENGTH: usize = 16;
const MAX_STUCK_COUNT: usize = 16;
const MIN_SATURATED_COUNT: usize = 5;

/// Removes the weight of the voxels that deviate from their neighbors in a way that the PSF cannot
/// produce, such as dead columns and clusters of hot voxels. `blurred` has the values of `data`, with
/// the missing ones interpolated. Returns whether there were any.
pub fn remove_outliers(
    device: &Device,
    data: &mut DataTerm,
    blurred: &[f32],
    convolution: &Convolution,
) -> Result<bool> {
    let (grid, mut outlier_count) = (convolution.output_grid, 0);
    let components = convolution.extract_stop_band(device, blurred)?;
    // The stop band also shows the noise if the given sigma is too low.
    let band_sigma = estimate_robust_std(&sample_valid_values(&components));
    let sigma = data.sigma.max(band_sigma).max(MIN_SIGMA) as f32;
    for (index, (weight, component)) in data.weights.iter_mut().zip(components).enumerate() {
        let is_significant =
            |value: f32| value * value * *weight > (OUTLIER_THRESHOLD * sigma).powi(2);
        if is_significant(component)
            && let deviation = blurred[index] - compute_local_median(blurred, grid, index)
            && is_significant(deviation)
            && component / deviation > MIN_STOP_BAND_SHARE
        {
            (*weight, outlier_count) = (0.0, outlier_count + 1);
        }
    }
    log::debug!("{outlier_count} voxels are outliers");
    Ok(outlier_count > 0)
}

/// Removes the weight of each run of constant rows or columns that lies far above or below the lines on
/// both of its sides, if those vary.
pub fn remove_stuck_lines(data: &mut DataTerm, grid: Grid) {
    let (plane_length, threshold) =
        (grid.width * grid.height, 0.5 * OUTLIER_THRESHOLD * data.sigma as f32);
    let planes = data.values.chunks(plane_length).zip(data.weights.chunks_mut(plane_length));
    for (values, weights) in planes.filter(|_| grid.width.min(grid.height) >= MIN_LINE_LENGTH) {
        for [line_count, line_stride, length, stride] in
            [[grid.height, grid.width, grid.width, 1], [grid.width, 1, grid.height, grid.width]]
        {
            let iter_indices =
                |line: usize| (0..length).map(move |index| line * line_stride + index * stride);
            let is_varying = |&line: &usize| {
                iter_indices(line).any(|index| values[index] != values[line * line_stride])
            };
            let varying: Vec<usize> = (0..line_count).filter(is_varying).collect();
            for &[before, after] in varying
                .array_windows()
                .filter(|[before, after]| (2..=MAX_STUCK_COUNT + 1).contains(&(after - before)))
            {
                let [a, b] = [before, after].map(|line| {
                    iter_indices(line).map(|index| values[index]).sum::<f32>() / length as f32
                        - values[(before + 1) * line_stride]
                });
                if a.min(b) > threshold || a.max(b) < -threshold {
                    (before + 1..after)
                        .flat_map(iter_indices)
                        .for_each(|index| weights[index] = 0.0);
                }
            }
        }
    }
}

/// Computes the median of the 3x3 voxels around `index`, in its plane.
fn compute_local_median(values: &[f32], grid: Grid, index: usize) -> f32 {
    let [x, y, z] = grid.unravel_index(index);
    let mut window: Vec<f32> = (y.saturating_sub(1)..grid.height.min(y + 2))
        .flat_map(|y| {
            (x.saturating_sub(1)..grid.width.min(x + 2))
                .map(move |x| values[grid.linear_index([x, y, z])])
        })
        .collect();
    compute_median(&mut window) as f32
}

/// Returns 1 for each value of `data` that is at its maximum, and 0 for the others, if more voxels have
/// the maximum than the next lower value, as when the sensor saturates.
pub fn find_saturated_voxels(data: &DataTerm) -> Option<Arc<[f32]>> {
    let iter_values = || {
        let pairs = data.values.iter().zip(&data.weights);
        pairs.filter(|(_, weight)| **weight > 0.0).map(|(&value, _)| value)
    };
    let (_, max) = find_min_max(iter_values());
    let (_, second) = find_min_max(iter_values().filter(|&value| value < max));
    let [max_count, second_count] =
        [max, second].map(|level| iter_values().filter(|&value| value == level).count());
    (max_count >= MIN_SATURATED_COUNT && (1..max_count).contains(&second_count))
        .then(|| data.values.iter().map(|&value| (value == max).into()).collect())
}
