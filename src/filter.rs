//! Separable filters on the host.

use rayon::prelude::*;

use crate::Grid;

/// Below this many voxels, the overhead of a parallel task outweighs its benefit.
const MIN_VOXELS_PER_TASK: usize = 1 << 14;

/// Samples a Gaussian of `sigma` voxels with a peak of 1, truncated at three standard deviations.
pub fn build_gaussian_kernel(sigma: f64) -> Vec<f32> {
    let radius = (3.0 * sigma).round() as i32;
    let compute_weight = |offset: i32| {
        if offset == 0 { 1.0 } else { (-0.5 * (f64::from(offset) / sigma).powi(2)).exp() }
    };
    (-radius..=radius).map(|offset| compute_weight(offset) as f32).collect()
}

/// Builds a Gaussian kernel for each axis of `grid`, or the identity for an axis of length 1.
pub fn build_gaussian_kernels(grid: Grid, sigmas: [f64; 3]) -> [Vec<f32>; 3] {
    [0, 1, 2]
        .map(|axis| build_gaussian_kernel(if grid.sizes()[axis] > 1 { sigmas[axis] } else { 0.0 }))
}

/// Computes the response of the separable filter `kernels` to a constant input of 1.
pub fn compute_dc_gain(kernels: &[Vec<f32>; 3]) -> f64 {
    kernels.iter().map(|kernel| f64::from(kernel.iter().sum::<f32>())).product()
}

/// Computes the Gaussian-weighted means of `values`, with zero padding, at every `strides`-th
/// voxel. `widths` are in voxels. Returns the means and their grid.
pub fn apply_gaussian_filter(
    values: &[f32],
    grid: Grid,
    widths: [f64; 3],
    strides: [usize; 3],
) -> (Vec<f32>, Grid) {
    let mut kernels = build_gaussian_kernels(grid, widths);
    let gain = compute_dc_gain(&kernels) as f32;
    kernels[0].iter_mut().for_each(|weight| *weight /= gain);
    apply_separable_filter(values, grid, &kernels, strides)
}

/// Correlates each axis of `values` with its odd-length entry of `kernels`, using zero padding, and
/// subsamples it by its entry of `strides`, starting at index 0. Returns the result and its grid.
pub fn apply_separable_filter(
    values: &[f32],
    grid: Grid,
    kernels: &[Vec<f32>; 3],
    strides: [usize; 3],
) -> (Vec<f32>, Grid) {
    let (values, grid) = filter_axis(values, grid, 2, &kernels[2], strides[2]);
    let (values, grid) = filter_axis(&values, grid, 1, &kernels[1], strides[1]);
    filter_axis(&values, grid, 0, &kernels[0], strides[0])
}

/// Correlates `values` with `kernel` along `axis`, and subsamples that axis by `stride`.
fn filter_axis(
    values: &[f32],
    grid: Grid,
    axis: usize,
    kernel: &[f32],
    stride: usize,
) -> (Vec<f32>, Grid) {
    let mut output_sizes = grid.sizes();
    output_sizes[axis] = output_sizes[axis].div_ceil(stride);
    let output_grid = Grid::from(output_sizes);
    let mut output = vec![0.0; output_grid.voxel_count()];
    let rows = output.par_chunks_mut(output_grid.width).enumerate();
    rows.with_min_len(MIN_VOXELS_PER_TASK.div_ceil(grid.width)).for_each_init(
        Vec::new,
        |padded_row, (row_index, output_row)| {
            let mut position = output_grid.unravel_index(row_index * output_grid.width);
            if axis > 0 {
                let center = position[axis] * stride;
                for (tap, &weight) in kernel.iter().enumerate() {
                    position[axis] = (center + tap).wrapping_sub(kernel.len() / 2);
                    if position[axis] < grid.sizes()[axis] {
                        add_scaled(output_row, &values[grid.linear_index(position)..], weight);
                    }
                }
                return;
            }
            let input_row = &values[grid.linear_index(position)..][..grid.width];
            padded_row.clear();
            padded_row.resize(grid.width + kernel.len(), 0.0);
            kernel
                .iter()
                .rev()
                .enumerate()
                .for_each(|(tap, &weight)| add_scaled(&mut padded_row[tap..], input_row, weight));
            output_row
                .iter_mut()
                .zip(padded_row[kernel.len() / 2..].iter().step_by(stride))
                .for_each(|(target, value)| *target = *value);
        },
    );
    (output, output_grid)
}

/// Computes `destination += weight * source`, over the length of the shorter slice.
pub fn add_scaled(destination: &mut [f32], source: &[f32], weight: f32) {
    destination.iter_mut().zip(source).for_each(|(sum, value)| *sum += weight * value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impulse_response_is_the_product_of_the_kernels_at_any_stride() {
        let (grid, center) = (Grid::volume(9, 5, 4), [4, 0, 2]);
        let impulse: Vec<f32> =
            grid.iter_positions().map(|position| (position == center).into()).collect();
        let kernels = [1.0, 0.7, 2.0].map(build_gaussian_kernel);
        for strides in [[1; 3], [2, 3, 2]] {
            let (response, output_grid) = apply_separable_filter(&impulse, grid, &kernels, strides);
            for (position, actual) in output_grid.iter_positions().zip(response) {
                let get_weight = |axis: usize| {
                    let distance = (position[axis] * strides[axis]).abs_diff(center[axis]);
                    kernels[axis].get(kernels[axis].len() / 2 + distance).copied().unwrap_or(0.0)
                };
                let expected = get_weight(0) * get_weight(1) * get_weight(2);
                assert!((actual - expected).abs() < 1e-6, "{position:?}");
            }
        }
    }
}
