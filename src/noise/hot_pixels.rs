//! Detects hot pixels: isolated outliers caused by a defective sensor element or a cosmic ray.

use pgdl_image::statistics::find_min_max;
use rayon::prelude::*;

use crate::Grid;

/// A hot pixel lies outside the range of its neighbors by more than this multiple of that range.
/// In pure noise that is about 40 sigma, and the peak of a blurred point source never reaches it.
const OUTLIER_RANGE_FACTOR: f32 = 10.0;
/// The largest distance of a neighbor along each axis, in voxels.
const NEIGHBORHOOD_RADIUS: usize = 2;
/// With fewer neighbors, their range could be small by chance.
const MIN_NEIGHBOR_COUNT: usize = 8;

/// Returns whether `value` is not a hot pixel among neighbors that range from `min` to `max`.
pub fn is_inlier(value: f32, (min, max): (f32, f32)) -> bool {
    f32::max(value - max, min - value) <= OUTLIER_RANGE_FACTOR * (max - min)
}

/// Returns the index of each hot pixel, with the midrange of its neighbors as a replacement value.
/// NaN neighbors are ignored.
pub fn find_hot_pixels(values: &[f32], grid: Grid) -> Vec<(usize, f32)> {
    let detect_hot_pixel = |index: usize| {
        let (value, position) = (values[index], grid.unravel_index(index));
        let [x_range, y_range, z_range] = [0, 1, 2].map(|axis| {
            position[axis].saturating_sub(NEIGHBORHOOD_RADIUS)
                ..(position[axis] + NEIGHBORHOOD_RADIUS + 1).min(grid.sizes()[axis])
        });
        let (mut neighbor_count, (mut min, mut max)) = (0, find_min_max([]));
        for (y, z) in z_range.flat_map(|z| y_range.clone().map(move |y| (y, z))) {
            for neighbor in x_range.clone().map(|x| grid.linear_index([x, y, z])) {
                if neighbor != index && !values[neighbor].is_nan() {
                    neighbor_count += 1;
                    (min, max) = (min.min(values[neighbor]), max.max(values[neighbor]));
                    // Further neighbors can only widen the range.
                    if is_inlier(value, (min, max)) {
                        return None;
                    }
                }
            }
        }
        (neighbor_count >= MIN_NEIGHBOR_COUNT && min < max).then(|| (index, min.midpoint(max)))
    };
    let scan_row = |(row_index, row): (usize, &[f32])| {
        // The two adjacent voxels in the row suffice to rule out nearly every candidate.
        let is_row_inlier = |x: usize| match row.get(x.wrapping_sub(1)..x.saturating_add(2)) {
            Some(&[left, value, right]) => is_inlier(value, find_min_max([left, right])),
            _ => false,
        };
        let candidates = (0..row.len()).filter(|&x| !row[x].is_nan() && !is_row_inlier(x));
        candidates.filter_map(|x| detect_hot_pixel(row_index * grid.width + x)).collect::<Vec<_>>()
    };
    values.par_chunks(grid.width).enumerate().with_min_len(64).flat_map_iter(scan_row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::rows::sample_normal;

    #[test]
    fn detects_spikes_but_not_noise_edges_or_blurred_points() {
        for grid in [Grid::plane(200, 200), Grid::volume(30, 30, 30)] {
            let compute_value = |(index, position): (u32, [usize; 3])| {
                let squared_offsets =
                    (0..grid.dimension_count()).map(|axis| position[axis].abs_diff(8).pow(2));
                let blurred_point = 1e6 * (-2.0 * squared_offsets.sum::<usize>() as f32).exp();
                blurred_point
                    + 1e3 * f32::from(position[0] > 20)
                    + sample_normal::<f32>([1, 2], index)
            };
            let mut values: Vec<f32> =
                (0..).zip(grid.iter_positions()).map(compute_value).collect();
            assert_eq!(find_hot_pixels(&values, grid), []);
            values.iter_mut().step_by(7).for_each(|value| *value = f32::NAN);
            let spike_indices = [1, grid.linear_index([15, 16, 0]), grid.voxel_count() - 2];
            spike_indices
                .iter()
                .zip([100.0, -100.0, 1e30])
                .for_each(|(&index, spike)| values[index] = spike);
            let (indices, replacements): (Vec<_>, Vec<_>) =
                find_hot_pixels(&values, grid).into_iter().unzip();
            assert_eq!(indices, spike_indices);
            assert!(
                replacements[0].abs() < 3.0 && (replacements[2] - 1e3).abs() < 3.0,
                "{replacements:?}"
            );
        }
    }
}
