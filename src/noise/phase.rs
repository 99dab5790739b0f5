//! Detects wrapped phase images, and demodulates them to images without wraps.

use std::f32::consts::TAU;

use pgdl_image::statistics::find_min_max;
use rayon::prelude::*;

use super::dct;
use crate::Grid;
use crate::inference::MIN_VOLUME_EXTENT;

/// The standard deviation, in voxels, of the Gaussian filter that gives the carrier phase.
pub const CARRIER_FILTER_SIGMA: f64 = 2.5;

/// Returns the minimum and maximum of `values` if they are a phase that wraps around that interval.
///
/// At a wrap, adjacent voxels differ by nearly the whole interval, but modulo the interval by no
/// more than the surrounding pairs do. At an edge between two plateaus the wrapped difference is
/// larger, unless both plateaus are clipped.
pub fn detect_wrap_interval(values: &[f32], grid: Grid, invalid_mask: &[bool]) -> Option<[f32; 2]> {
    let iter_valid = || {
        values
            .iter()
            .zip(invalid_mask)
            .filter(|(_, is_invalid)| !**is_invalid)
            .map(|(&value, _)| value)
    };
    let (min, max) = find_min_max(iter_valid());
    let period = max - min;
    let count_row_jumps = |(row_index, row): (usize, &[f32])| {
        let (mut jump_count, mut smooth_count, mut wrap_count) = (0usize, 0usize, 0usize);
        for (axis, stride) in grid.strides().into_iter().enumerate() {
            let row_start = row_index * grid.width;
            let neighbors = values.get(row_start + stride..).unwrap_or_default();
            let jumps = row
                .iter()
                .zip(neighbors)
                .enumerate()
                .filter(|(_, (a, b))| (*a - *b).abs() > 0.5 * period);
            for index in jumps.map(|(x, _)| row_start + x) {
                let coordinate = grid.unravel_index(index)[axis];
                if coordinate < 3 || coordinate + 4 >= grid.sizes()[axis] {
                    continue;
                }
                let window: [usize; 8] =
                    std::array::from_fn(|offset| index + offset * stride - 3 * stride);
                if window.iter().any(|&index| invalid_mask[index]) {
                    continue;
                }
                // Pair 3 of the window is the jump.
                let compute_step = |pair: usize| {
                    wrap_difference(values[window[pair + 1]] - values[window[pair]], period).abs()
                };
                let max_other_step =
                    [0, 1, 2, 4, 5, 6].map(compute_step).into_iter().fold(0.0, f32::max);
                let is_smooth = max_other_step.max(compute_step(3)) < period / 6.0;
                jump_count += 1;
                smooth_count += usize::from(is_smooth);
                wrap_count += usize::from(is_smooth && compute_step(3) <= max_other_step);
            }
        }
        [jump_count, smooth_count, wrap_count]
    };
    let row_counts =
        values.par_chunks(grid.width).enumerate().with_min_len(64).map(count_row_jumps);
    let [jump_count, smooth_count, wrap_count] =
        row_counts.reduce(|| [0; 3], |a, b| [0, 1, 2].map(|index| a[index] + b[index]));
    (wrap_count >= 16 && 50 * wrap_count > jump_count && 3 * wrap_count > smooth_count)
        .then_some(())?;

    // Hot pixels also jump by the whole interval, but a phase occupies both halves of it.
    let upper_fraction = iter_valid().filter(|&value| value > min.midpoint(max)).count() as f64
        / iter_valid().count() as f64;
    (0.02..0.98).contains(&upper_fraction).then_some(())?;

    // The values of a phase are as dense at the wrap as beside it. The noise of two plateaus
    // instead thins out towards both ends of the interval.
    let count_near_ends = |fraction: f32| {
        let count_near =
            |end: f32| iter_valid().filter(|value| (value - end).abs() < fraction * period).count();
        count_near(min).min(count_near(max))
    };
    (64 * count_near_ends(1.0 / 128.0) >= count_near_ends(1.0 / 8.0)).then_some(())?;

    let count_endpoints =
        |low: f32, high: f32| iter_valid().filter(|&value| value == low || value == high).count();
    let (inner_min, inner_max) =
        find_min_max(iter_valid().filter(|&value| min < value && value < max));
    // Dead or saturated pixels accumulate at an endpoint, or lie far from all other values.
    let is_clipped = (inner_min - min).max(max - inner_max) > period / 6.0
        || count_endpoints(min, max) > 8 + 3 * count_endpoints(inner_min, inner_max);
    (!is_clipped).then_some([min, max])
}

/// Reduces `difference` modulo `period` to the value nearest to 0.
pub fn wrap_difference(difference: f32, period: f32) -> f32 {
    difference - period * (difference / period).round()
}

/// A phase image minus its smooth carrier phase. The residual has no wraps.
pub struct DemodulatedPhase {
    interval: [f32; 2],
    pub residual_phase: Vec<f32>,
}

impl DemodulatedPhase {
    /// Demodulates `values`, which wrap around `interval`. Invalid voxels keep their values.
    pub fn new(
        values: &[f32],
        grid: Grid,
        invalid_mask: &[bool],
        interval @ [min, max]: [f32; 2],
    ) -> Self {
        let period = max - min;
        let [cosines, sines] = [f32::cos, f32::sin].map(|project_angle| {
            let project_voxel = |(value, &is_invalid): (&f32, &bool)| {
                if is_invalid { 0.0 } else { project_angle((value - min) / period * TAU) }
            };
            let mut component: Vec<f32> =
                values.par_iter().zip(invalid_mask).map(project_voxel).collect();
            let axes = grid.sizes().map(|size| size >= MIN_VOLUME_EXTENT);
            dct::apply_gaussian_filter(&mut component, grid, axes, CARRIER_FILTER_SIGMA);
            component
        });
        let demodulate_voxel = |index: usize| match invalid_mask[index] {
            true => values[index],
            false => wrap_difference(
                values[index] - min - sines[index].atan2(cosines[index]) / TAU * period,
                period,
            ),
        };
        Self {
            interval,
            residual_phase: (0..values.len()).into_par_iter().map(demodulate_voxel).collect(),
        }
    }

    /// Adds the carrier of the `noisy` phase to the `denoised` residual, and wraps the sum.
    pub fn restore_carrier(&self, noisy: &[f32], invalid_mask: &[bool], denoised: &mut [f32]) {
        let [min, max] = self.interval;
        for (index, value) in
            denoised.iter_mut().enumerate().filter(|(index, _)| !invalid_mask[*index])
        {
            *value = min
                + (noisy[index] + *value - self.residual_phase[index] - min).rem_euclid(max - min);
        }
    }
}
