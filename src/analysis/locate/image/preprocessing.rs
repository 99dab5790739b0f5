//! Excludes the voxels of a frame that are no measurements, and normalizes the others.

use std::borrow::Cow;

use pgdl_image::statistics::{
    compute_median, find_level_spacing, find_min_max, is_mask_value_set, sample_valid_values,
};

use super::variance::compute_pseudo_residuals;
use crate::Grid;
use crate::analysis::coordinates::{flood_fill, iter_face_neighbors};
use crate::noise::hot_pixels::{find_hot_pixels, is_inlier};
use crate::noise::invalid_mask::find_invalid_voxels;

/// The range of a normalized frame.
const NORMALIZED_RANGE: f64 = 100.0;
/// The rounding noise of a fit in single precision, as a fraction of the range.
const RELATIVE_ROUNDING_SIGMA: f64 = 1e-6;
/// The sigma of a frame without noise, as a fraction of its range. No model of it is more exact.
const RELATIVE_MODEL_SIGMA: f64 = 1e-4;
/// Spots fade into a clipped background with a step below this fraction of the range.
const MAX_CLIPPED_STEP: f64 = 0.15;
/// Spots on a clipped background cover less than this fraction of the frame.
const MAX_SPOT_COVERAGE: f64 = 0.25;

/// A frame is saturated if this many voxels have the maximum, and the quantization noise is below
/// this fraction of the range.
const MIN_SATURATED_COUNT: usize = 5;
const MAX_SATURATED_STEP: f64 = 0.005;
/// A constant region at the maximum is padding, and not saturation, beyond this fraction.
const MAX_SATURATED_COVERAGE: f64 = 0.1;

/// A frame whose values range from 0 to [`NORMALIZED_RANGE`], and are NaN where invalid.
pub struct NormalizedFrame {
    pub values: Vec<f32>,
    /// The size of one normalized unit, in the image's units. It is 0 for a constant frame.
    pub scale: f64,
    pub valid_count: usize,
    /// The lower limit of the noise standard deviation, in normalized units.
    pub min_sigma: f64,
    /// The value at which the detector saturates, or infinity.
    pub saturation_level: f32,
}

impl NormalizedFrame {
    pub fn new(frame: &[f32], grid: Grid, mask: Option<&[f32]>) -> Self {
        let mut values = mask_invalid_voxels(frame, grid, mask);
        let (min, max) = find_min_max(values.iter().copied());
        let scale = (f64::from(max) - f64::from(min)).max(0.0) / NORMALIZED_RANGE;
        if scale > 0.0 {
            values
                .iter_mut()
                .for_each(|value| *value = ((f64::from(*value) - f64::from(min)) / scale) as f32);
        }
        let quantization_sigma = estimate_quantization_step(&values) / 12f64.sqrt();
        let is_saturated = quantization_sigma < MAX_SATURATED_STEP * NORMALIZED_RANGE
            && values.iter().filter(|&&value| value >= NORMALIZED_RANGE as f32).count()
                >= MIN_SATURATED_COUNT;
        let relative_min_sigma =
            if has_noise(&values, grid) { RELATIVE_ROUNDING_SIGMA } else { RELATIVE_MODEL_SIGMA };
        Self {
            saturation_level: if is_saturated { NORMALIZED_RANGE as f32 } else { f32::INFINITY },
            valid_count: values.iter().filter(|value| !value.is_nan()).count(),
            min_sigma: quantization_sigma.max(relative_min_sigma * NORMALIZED_RANGE),
            values,
            scale,
        }
    }

    /// Returns `values` with NaN where the frame is saturated.
    pub fn mask_saturated_voxels<'a>(&self, values: &'a [f32]) -> Cow<'a, [f32]> {
        if self.saturation_level.is_infinite() {
            return values.into();
        }
        let pairs = values.iter().zip(&self.values);
        pairs
            .map(|(&value, &level)| if level < self.saturation_level { value } else { f32::NAN })
            .collect()
    }
}

/// Returns whether the median absolute pseudo-residual of the normalized `values` exceeds rounding.
fn has_noise(values: &[f32], grid: Grid) -> bool {
    let mut magnitudes = sample_valid_values(&compute_pseudo_residuals(values, grid));
    magnitudes.iter_mut().for_each(|value| *value = value.abs());
    compute_median(&mut magnitudes) > RELATIVE_ROUNDING_SIGMA * NORMALIZED_RANGE
}

/// Estimates the smallest change that the normalized `values` register: the spacing of their
/// levels, or the height of isolated events if most values are clipped to 0.
fn estimate_quantization_step(values: &[f32]) -> f64 {
    const MIN_EVENT_COUNT: usize = 16;
    let mut sample = sample_valid_values(values);
    let level_spacing = find_level_spacing(&mut sample);
    if sample.get(sample.len() / 2) != Some(&0.0) {
        return level_spacing;
    }
    let events = values
        .array_windows()
        .filter(|&&[left, value, right]| left == 0.0 && value > 0.0 && right == 0.0);
    let mut heights: Vec<f32> = events.map(|&[_, height, _]| height).collect();
    if heights.len() < MIN_EVENT_COUNT { level_spacing } else { compute_median(&mut heights) }
}

/// Returns `frame` with NaN outside `mask`, at hot voxels and plateaus, and in padded regions.
fn mask_invalid_voxels(frame: &[f32], grid: Grid, mask: Option<&[f32]>) -> Vec<f32> {
    let apply_mask = |is_invalid: &dyn Fn(usize) -> bool| {
        let is_masked = |index: usize| mask.is_some_and(|mask| !is_mask_value_set(mask[index]));
        let mut values: Vec<f32> = (0..frame.len())
            .map(
                |index| if is_invalid(index) || is_masked(index) { f32::NAN } else { frame[index] },
            )
            .collect();
        find_hot_pixels(&values, grid).into_iter().for_each(|(index, _)| values[index] = f32::NAN);
        for level in <[f32; 2]>::from(find_min_max(values.iter().copied())) {
            if is_rare_level(&values, level) {
                mask_hot_plateaus(&mut values, level, grid);
            }
        }
        values
    };
    let mut invalid_mask = find_invalid_voxels(frame, grid, true);
    let (_, max) = find_min_max(frame.iter().copied().filter(|value| value.is_finite()));
    if is_rare_level(frame, max) {
        invalid_mask
            .is_invalid
            .iter_mut()
            .zip(frame)
            .for_each(|(is_invalid, &value)| *is_invalid &= value != max);
    }
    let is_invalid = &invalid_mask.is_invalid;
    let values = apply_mask(&|index| is_invalid[index]);
    let is_padding = !invalid_mask.is_piecewise_constant && has_padding(frame, is_invalid, &values);
    match invalid_mask.fill_values.is_empty() || is_padding {
        true => values,
        false => apply_mask(&|index| !frame[index].is_finite()),
    }
}

/// Sets to NaN each connected region of the value `level` that is hot: it lies as far outside the
/// range of its neighbors as a hot voxel does. The flanks of a saturated spot have a larger range.
fn mask_hot_plateaus(values: &mut [f32], level: f32, grid: Grid) {
    let mut is_unvisited: Vec<bool> = values.iter().map(|&value| value == level).collect();
    for seed_index in 0..values.len() {
        if !is_unvisited[seed_index] {
            continue;
        }
        let plateau =
            flood_fill(grid, seed_index, |index| std::mem::take(&mut is_unvisited[index]));
        let iter_neighbors = |index: usize| iter_face_neighbors(grid, index);
        let neighbor_values = (plateau.iter().flat_map(|&index| iter_neighbors(index)))
            .filter(|&index| values[index] != level)
            .flat_map(|index| iter_neighbors(index).chain([index]))
            .map(|index| values[index]);
        let (min, max) = find_min_max(neighbor_values.filter(|&value| value != level));
        let is_hot = min < max && !is_inlier(level, (min, max));
        if is_hot && plateau.len() > 1 {
            plateau.into_iter().for_each(|index| values[index] = f32::NAN);
        }
    }
}

/// Returns whether `level` is too rare in `values` to be padding or a clipped background.
fn is_rare_level(values: &[f32], level: f32) -> bool {
    let count = values.iter().filter(|&&value| value == level).count();
    (count as f64) < MAX_SATURATED_COVERAGE * values.len() as f64
}

/// Returns whether the constant regions in `is_invalid` are padding, which ends in a step, and not
/// a noise-free or clipped background. `values` is `frame` without them.
fn has_padding(frame: &[f32], is_invalid: &[bool], values: &[f32]) -> bool {
    let boundaries = (1..frame.len()).filter(|&index| is_invalid[index] != is_invalid[index - 1]);
    let mut steps: Vec<f32> =
        boundaries.map(|index| (frame[index] - frame[index - 1]).abs()).collect();
    steps.retain(|step| step.is_finite());
    let (min, max) = find_min_max(values.iter().copied());
    let coverage =
        is_invalid.iter().filter(|&&is_invalid| !is_invalid).count() as f64 / frame.len() as f64;
    let max_step =
        if coverage < MAX_SPOT_COVERAGE { MAX_CLIPPED_STEP } else { 0.1 * RELATIVE_MODEL_SIGMA };
    min < max && (steps.is_empty() || compute_median(&mut steps) > max_step * f64::from(max - min))
}
