//! Gaussian smoothing of a frame with invalid voxels, at reduced resolution.

use crate::Grid;
use crate::analysis::locate::statistics::replace_nan_with_zero;
use crate::analysis::resample::AxisResampler;
use crate::filter::apply_gaussian_filter;

/// Computes the Gaussian-weighted means of the `values` that are not NaN, by normalized
/// convolution. `widths` are in voxels. The mean is 0 far from any such value.
pub fn compute_local_means(values: &[f32], grid: Grid, widths: [f64; 3]) -> Vec<f32> {
    let strides = widths.map(|width| ((width / 2.0) as usize).max(1));
    let filter_mapped_values = |map_value: fn(f32) -> f32| {
        let mapped: Vec<f32> = values.iter().map(|&value| map_value(value)).collect();
        apply_gaussian_filter(&mapped, grid, widths, strides)
    };
    let (mut means, coarse_grid) = filter_mapped_values(replace_nan_with_zero);
    let (weights, _) = filter_mapped_values(|value| f32::from(!value.is_nan()));
    means.iter_mut().zip(weights).for_each(|(mean, weight)| *mean /= weight.max(1e-6));
    if strides == [1; 3] {
        return means;
    }
    let resamplers = AxisResampler::from_strides(coarse_grid, grid, strides, [0.0; 3]);
    AxisResampler::interpolate_image(&resamplers, &means, coarse_grid)
}
