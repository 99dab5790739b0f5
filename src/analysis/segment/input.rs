//! Prepares a frame for a segmenter: removes hot voxels and padding, and standardizes the values.

use pgdl_image::statistics::{
    compute_quantiles, find_min_max, is_mask_value_set, sample_valid_values,
};

use crate::Grid;
use crate::noise::hot_pixels::find_hot_pixels;

/// Padding lies below the other voxels by at least this fraction of their range.
const MIN_PADDING_GAP: f32 = 0.5;
/// In multiples of the range between the 1st and 99th percentiles.
const MAX_OUTLIER_RANGES: f32 = 150.0;
/// In standard deviations. It keeps a network's activations within the range of 16-bit floats.
const MAX_INPUT_MAGNITUDE: f32 = 1000.0;

/// Returns `frame` with hot voxels replaced, and with NaN in padding and where `mask` is not set.
/// Hot voxels and padding would otherwise dominate the standard deviation.
pub fn preprocess_segmenter_input(frame: &[f32], grid: Grid, mask: Option<&[f32]>) -> Vec<f32> {
    let is_valid = |index: usize| {
        frame[index].is_finite() && mask.is_none_or(|mask| is_mask_value_set(mask[index]))
    };
    let mut values: Vec<f32> = (0..frame.len())
        .map(|index| if is_valid(index) { frame[index] } else { f32::NAN })
        .collect();
    for (index, replacement) in find_hot_pixels(&values, grid) {
        values[index] = replacement;
    }
    if let Some(padding) = find_padding_value(&values, grid) {
        values.iter_mut().filter(|value| **value == padding).for_each(|value| *value = f32::NAN);
    }
    values
}

/// Finds the constant that surrounds a field of view. A constant that covers most of the frame is
/// the background of objects, not padding.
fn find_padding_value(values: &[f32], grid: Grid) -> Option<f32> {
    let get_corner_value = |corner: [usize; 3]| {
        values[grid.linear_index([0, 1, 2].map(|axis| corner[axis] * (grid.sizes()[axis] - 1)))]
    };
    let (candidate, _) = find_min_max(Grid::volume(2, 2, 2).iter_positions().map(get_corner_value));
    let iter_others =
        || values.iter().copied().filter(|&value| value != candidate && !value.is_nan());
    let (min, max) = find_min_max(iter_others());
    // In a piecewise constant image, the darkest region is not padding.
    let has_noise = || {
        let change_count = iter_others().zip(iter_others().skip(1)).filter(|(a, b)| a != b).count();
        2 * change_count > iter_others().count()
    };
    let is_minority =
        || values.iter().filter(|&&value| value == candidate).count() < iter_others().count();
    (min - candidate > MIN_PADDING_GAP * (max - min) && is_minority() && has_noise())
        .then_some(candidate)
}

/// Clips `values` to [`MAX_OUTLIER_RANGES`] beyond their 1st and 99th percentiles, so that a small
/// patch of a sentinel value does not dominate the standard deviation.
pub fn clip_outliers(values: &mut [f32]) {
    let [low, high] =
        compute_quantiles(&mut sample_valid_values(values), [0.01, 0.99]).map(|value| value as f32);
    if low < high {
        let margin = MAX_OUTLIER_RANGES * (high - low);
        values.iter_mut().for_each(|value| *value = value.clamp(low - margin, high + margin));
    }
}

/// Standardizes the input of a segmenter.
#[derive(Clone, Copy)]
pub struct InputNormalization {
    pub mean: f64,
    pub standard_deviation: f64,
}

impl InputNormalization {
    /// Measures the finite `values`.
    pub fn from_values(values: &[f32]) -> Self {
        let iter_finite =
            || values.iter().filter(|value| value.is_finite()).copied().map(f64::from);
        let count = iter_finite().count().max(1) as f64;
        let mean = iter_finite().sum::<f64>() / count;
        let variance = iter_finite().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        Self { mean, standard_deviation: variance.sqrt() }
    }

    /// Standardizes `value`. Returns 0 if it is NaN, or if the image is constant.
    pub fn normalize_value(self, value: f32) -> f32 {
        let normalized = ((f64::from(value) - self.mean) / self.standard_deviation) as f32;
        if normalized.is_nan() {
            0.0
        } else {
            normalized.clamp(-MAX_INPUT_MAGNITUDE, MAX_INPUT_MAGNITUDE)
        }
    }
}
