//! The measured voxels of an image, and the interpolation of the others.

use pgdl_core::ensure;
use pgdl_image::statistics::is_mask_value_set;

use super::data_term::DataTerm;
use crate::error::ReconstructError;
use crate::filter::{apply_separable_filter, build_gaussian_kernels, compute_dc_gain};
use crate::noise::{dct, filling, hot_pixels};
use crate::{Grid, Image, Result};

/// Returns the data term of one frame of `image`, without its noise, and the indices of its hot
/// voxels. A voxel has no weight if it is not finite, is hot or is set in `missing`.
pub fn read_measured_voxels(
    image: &Image,
    frame_index: usize,
    missing: Option<&Image>,
) -> Result<(DataTerm, Vec<usize>)> {
    let mut values = image.get_broadcast_frame(frame_index).to_vec();
    let mask_frame = missing.map(|mask| mask.get_broadcast_frame(frame_index));
    for (index, value) in values.iter_mut().enumerate() {
        if value.is_infinite() || mask_frame.is_some_and(|mask| is_mask_value_set(mask[index])) {
            *value = f32::NAN;
        }
    }
    let hot_voxels = hot_pixels::find_hot_pixels(&values, image.grid());
    let hot_voxel_indices: Vec<usize> = hot_voxels.into_iter().map(|(index, _)| index).collect();
    hot_voxel_indices.iter().for_each(|&index| values[index] = f32::NAN);
    let data = DataTerm::new(&values, 0.0)?;
    ensure!(data.count_measurements() > 0, ReconstructError::NoMeasuredVoxels { frame_index });
    Ok((data, hot_voxel_indices))
}

/// Returns the values of `data`, with those of no weight filled by normalized Gaussian convolution.
/// Far from any measured voxel, a coarser fill takes over.
pub fn interpolate_missing(data: &DataTerm, grid: Grid) -> Vec<f32> {
    let is_missing: Vec<bool> = data.weights.iter().map(|&weight| weight == 0.0).collect();
    if !is_missing.contains(&true) {
        return data.values.clone();
    }
    let indicator: Vec<f32> = is_missing.iter().map(|&is_missing| (!is_missing).into()).collect();
    let mut values: Vec<f32> = data.values.iter().zip(&indicator).map(|(a, b)| a * b).collect();
    let kernels = build_gaussian_kernels(grid, [0.9; 3]);
    let [sums, weights] = [&values, &indicator]
        .map(|values| apply_separable_filter(values, grid, &kernels, [1; 3]).0);
    let mut coarse_fill = values.clone();
    filling::fill_invalid_voxels(&mut coarse_fill, grid, &is_missing);
    dct::apply_gaussian_filter(&mut coarse_fill, grid, [true; 3], 2.0);
    let coarse_weight = 0.002 * compute_dc_gain(&kernels) as f32;
    for index in (0..values.len()).filter(|&index| is_missing[index]) {
        values[index] =
            (sums[index] + coarse_weight * coarse_fill[index]) / (weights[index] + coarse_weight);
    }
    values
}
