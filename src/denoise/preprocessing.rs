//! Transforms a frame so that its noise is white with a constant sigma, and transforms the
//! network's corrections back.

use std::borrow::Cow;

use pgdl_image::statistics::sum_deterministic;
use rayon::prelude::*;

use super::FrameAnalysis;
use crate::backend::rows::sample_normal;
use crate::inference::{MAX_MIXED_CONTRAST, NetworkInput};
use crate::noise::filling::{self, CoarseFill};
use crate::noise::invalid_mask::{compute_median_and_sample, count_invalid_voxels, mark_outliers};
use crate::noise::{ChunkPlacement, StabilizingTransform, conserve_local_counts, dct};

/// The largest contrast, in sigmas, on which pure denoising models are trained. A higher contrast
/// causes artifacts over a wide area.
pub const MAX_CONTRAST: f64 = 150.0;
/// Up to this fraction of the voxels may exceed [`MAX_CONTRAST`], and are passed through unchanged.
/// A larger fraction enables range folding.
pub const MAX_OUTLIER_FRACTION: f64 = 0.005;
/// Beyond this many sigmas, `f32` no longer resolves the noise.
pub const MAX_RESOLVED_CONTRAST: f64 = 1e6;

/// The frame-wide statistics that preprocessing needs in addition to the noise.
#[derive(Clone, bitcode::Encode, bitcode::Decode)]
pub struct PreprocessingStatistics {
    median: f64,
    mean: f64,
    /// Voxels further than this many sigmas from the median are outliers.
    outlier_threshold: f64,
    uses_range_folding: bool,
    needs_f32: bool,
    coarse_fill: CoarseFill,
}

/// A frame with white noise of constant sigma, whose invalid voxels are filled.
pub struct PreprocessedFrame<'a> {
    pub values: Cow<'a, [f32]>,
    pub mean: f64,
    pub sigma: f64,
    /// Whether the contrast exceeds the network's input range.
    pub uses_range_folding: bool,
    /// Whether the contrast is too high for mixed precision.
    pub needs_f32: bool,
    /// The voxels that are copied unchanged to the output.
    pub passthrough_mask: Vec<bool>,
}

impl PreprocessedFrame<'_> {
    pub fn as_network_input(&self) -> NetworkInput<'_> {
        let Self { ref values, mean, sigma, uses_range_folding, needs_f32, .. } = *self;
        NetworkInput { values, mean, sigma, uses_range_folding, needs_f32, reserved_bytes: 0 }
    }

    /// Sets `corrections` to 0 within `passthrough_mask`.
    pub fn zero_passthrough_voxels(&self, corrections: &mut [f32]) {
        corrections
            .iter_mut()
            .zip(&*self.passthrough_mask)
            .for_each(|(correction, &is_passthrough)| *correction *= f32::from(!is_passthrough));
    }
}

impl FrameAnalysis {
    /// Converts `values` to a network input. Returns `None` if there is no noise to remove.
    pub fn preprocess_frame<'a>(&'a self, values: &'a [f32]) -> Option<PreprocessedFrame<'a>> {
        self.preprocess_with_statistics(values).map(|(preprocessed, _)| preprocessed)
    }

    /// Runs [`Self::preprocess_frame`], and also returns the statistics for reuse on chunks.
    pub(super) fn preprocess_with_statistics<'a>(
        &'a self,
        values: &'a [f32],
    ) -> Option<(PreprocessedFrame<'a>, PreprocessingStatistics)> {
        let Self { grid, ref noise, capabilities, placement, .. } = *self;
        let precomputed = self.preprocessing_statistics.as_ref();
        if noise.sigma == 0.0 {
            return None;
        }
        let (mut filled, sigma) = match noise.is_white() {
            true => (Cow::Borrowed(values), noise.sigma),
            false => (Cow::Owned(self.stabilize_variance(values)), 1.0),
        };
        let mut passthrough_mask = self.invalid_mask.is_invalid.clone();
        let (median, needs_range_folding) = match precomputed {
            Some(statistics) => (statistics.median, statistics.uses_range_folding),
            None => compute_median_and_folding(&filled, &passthrough_mask, sigma),
        };
        let mut uses_range_folding = needs_range_folding && !capabilities.is_restoration_model;
        let outlier_threshold = match precomputed {
            Some(statistics) => statistics.outlier_threshold,
            None if uses_range_folding => MAX_RESOLVED_CONTRAST,
            None => MAX_CONTRAST,
        };
        if !capabilities.is_restoration_model {
            mark_outliers(&filled, median, outlier_threshold * sigma, &mut passthrough_mask);
        }
        let passthrough_count = count_invalid_voxels(&passthrough_mask);
        if passthrough_count == values.len()
            && !(capabilities.inpaints_missing_voxels && precomputed.is_some())
        {
            return None;
        }
        let mut coarse_fill = CoarseFill::from_constant(median);
        match precomputed {
            _ if passthrough_count == 0 => {}
            Some(statistics) => statistics.coarse_fill.fill_chunk(
                filled.to_mut(),
                grid,
                &passthrough_mask,
                placement,
            ),
            None => {
                coarse_fill = filling::fill_invalid_voxels(filled.to_mut(), grid, &passthrough_mask)
            }
        }
        if let Some(sigma_factors) = &self.sigma_factors {
            self.normalize_high_frequencies(filled.to_mut(), sigma_factors);
            uses_range_folding |= precomputed.is_none()
                && !capabilities.is_restoration_model
                && compute_median_and_folding(&filled, &passthrough_mask, sigma).1;
        }
        if !noise.is_white() {
            noise.apply_whitening_filter(filled.to_mut(), grid);
        }
        if passthrough_count > 0 {
            self.add_synthetic_noise(filled.to_mut(), &passthrough_mask, sigma);
        }
        let mean = match precomputed {
            Some(statistics) => statistics.mean,
            None if capabilities.inpaints_missing_voxels => {
                compute_mean_excluding_nan(&filled, values)
            }
            None => sum_deterministic(&filled, f64::from) / values.len() as f64,
        };
        if capabilities.inpaints_missing_voxels {
            // An inpainting model predicts the NaN voxels, and expects them to be set to the mean.
            let voxels = filled.to_mut().iter_mut().zip(&mut passthrough_mask).zip(values);
            voxels.filter(|(_, value)| value.is_nan()).for_each(|((filled, is_passthrough), _)| {
                (*filled, *is_passthrough) = (mean as f32, false)
            });
        }
        let exceeds_mixed_range =
            |value: f32| (f64::from(value) - mean).abs() > MAX_MIXED_CONTRAST * sigma;
        let needs_f32 = match precomputed {
            Some(statistics) => statistics.needs_f32,
            None => {
                !uses_range_folding
                    && sum_deterministic(&filled, |value| exceeds_mixed_range(value).into()) > 0.0
            }
        };
        let statistics = PreprocessingStatistics {
            median,
            mean,
            outlier_threshold,
            uses_range_folding,
            needs_f32,
            coarse_fill,
        };
        let preprocessed = PreprocessedFrame {
            values: filled,
            mean,
            sigma,
            uses_range_folding,
            needs_f32,
            passthrough_mask,
        };
        Some((preprocessed, statistics))
    }

    /// Adds white noise of `sigma` to `values` within `mask`, so that filled regions have the same
    /// noise level as the rest. Each sample depends only on the voxel's index in the whole frame.
    fn add_synthetic_noise(&self, values: &mut [f32], mask: &[bool], sigma: f64) {
        let (grid, ChunkPlacement { frame_grid, origin }) = (self.grid, self.placement);
        let rows = values.par_chunks_mut(grid.width).zip(mask.par_chunks(grid.width));
        rows.enumerate().with_min_len(32).for_each(|(row_index, (row, row_mask))| {
            let position = grid.unravel_index(row_index * grid.width);
            let row_start =
                frame_grid.linear_index([0, 1, 2].map(|axis| origin[axis] + position[axis]));
            let voxels = (row_start..).zip(row.iter_mut().zip(row_mask));
            for (index, (value, _)) in voxels.filter(|(_, (_, is_masked))| **is_masked) {
                *value += sigma as f32 * sample_normal::<f32>([0, 0], index as u32);
            }
        });
    }

    /// Applies the variance-stabilizing transform to `values`, centered on the mean signal. The
    /// noise standard deviation of each voxel then equals its sigma factor.
    fn stabilize_variance(&self, values: &[f32]) -> Vec<f32> {
        let transform = StabilizingTransform::new(self.noise.variance_model);
        let center = transform.transform_value(self.noise.mean_signal, 1.0);
        let transform_voxel = |(index, &value): (usize, &f32)| {
            (transform.transform_value(value.into(), self.get_sigma_factor(index)) - center) as f32
        };
        values.par_iter().enumerate().with_min_len(1 << 14).map(transform_voxel).collect()
    }

    /// Divides the high-pass component of `values` by `sigma_factors`. The local mean is preserved,
    /// so that an error in a factor does not convert brightness into contrast.
    fn normalize_high_frequencies(&self, values: &mut [f32], sigma_factors: &[f32]) {
        let mut local_means = values.to_vec();
        dct::apply_gaussian_filter(&mut local_means, self.grid, self.spatial_axes, 3.0);
        let voxels =
            values.par_iter_mut().zip(local_means).zip(sigma_factors).with_min_len(1 << 14);
        voxels.for_each(|((value, local_mean), factor)| {
            *value = local_mean + (*value - local_mean) / factor
        });
    }

    /// Computes the network output for `preprocessed`, which derives from `noisy`, that
    /// postprocessing would convert to `clean`. Unless the noise is white, voxels without a target
    /// are NaN.
    pub fn compute_training_target(
        &self,
        noisy: &[f32],
        preprocessed: &PreprocessedFrame,
        clean: &[f32],
    ) -> Vec<f32> {
        if self.noise.is_white() {
            return clean.to_vec();
        }
        let transform = StabilizingTransform::new(self.noise.variance_model);
        let compute_correction = |index: usize| {
            let factor = self.get_sigma_factor(index);
            let expected = transform.compute_transformed_mean(clean[index].into(), factor);
            ((expected - transform.transform_value(noisy[index].into(), factor)) / factor) as f32
        };
        let has_target =
            |index: usize| !preprocessed.passthrough_mask[index] && clean[index].is_finite();
        let mut corrections: Vec<f32> = (0..noisy.len())
            .map(|index| if has_target(index) { compute_correction(index) } else { 0.0 })
            .collect();
        self.noise.apply_whitening_filter(&mut corrections, self.grid);
        let compute_target = |(index, (value, correction)): (usize, (&f32, f32))| {
            if has_target(index) { value + correction } else { f32::NAN }
        };
        preprocessed.values.iter().zip(corrections).enumerate().map(compute_target).collect()
    }

    /// Converts `corrections` to `preprocessed`, in units of its sigma, in place to the denoised
    /// version of `noisy`.
    pub(super) fn apply_corrections(
        &self,
        noisy: &[f32],
        preprocessed: &PreprocessedFrame,
        corrections: &mut [f32],
    ) {
        if self.noise.is_white() {
            let voxels =
                corrections.par_iter_mut().zip(&*preprocessed.values).with_min_len(1 << 14);
            voxels.for_each(|(output, value)| {
                *output = value + (f64::from(*output) * preprocessed.sigma) as f32
            });
            return;
        }
        preprocessed.zero_passthrough_voxels(corrections);
        self.noise.apply_coloring_filter(corrections, self.grid);
        let transform = StabilizingTransform::new(self.noise.variance_model);
        let voxels = corrections.par_iter_mut().zip(noisy).enumerate().with_min_len(1 << 14);
        voxels.for_each(|(index, (output, &value))| {
            let factor = self.get_sigma_factor(index);
            let mean =
                transform.transform_value(value.into(), factor) + f64::from(*output) * factor;
            *output = transform.invert_mean(mean, factor) as f32;
        });
        if !self.capabilities.is_restoration_model {
            conserve_local_counts(
                self.noise.variance_model,
                noisy,
                &preprocessed.passthrough_mask,
                self.grid,
                self.spatial_axes,
                corrections,
            );
        }
    }
}

/// Returns the median of the valid `values`, and whether so many lie more than [`MAX_CONTRAST`]
/// sigmas from it that the frame needs range folding.
fn compute_median_and_folding(values: &[f32], invalid_mask: &[bool], sigma: f64) -> (f64, bool) {
    let (median, sample) = compute_median_and_sample(values, invalid_mask);
    let distances = sample.iter().map(|&value| (f64::from(value) - median).abs() / sigma);
    let outlier_count = distances
        .filter(|distance| (MAX_CONTRAST..MAX_RESOLVED_CONTRAST).contains(distance))
        .count();
    (median, outlier_count as f64 > MAX_OUTLIER_FRACTION * sample.len() as f64)
}

/// Computes the mean of `filled` over the voxels where `original` is not NaN.
fn compute_mean_excluding_nan(filled: &[f32], original: &[f32]) -> f64 {
    let iter_measured = || filled.iter().zip(original).filter(|(_, value)| !value.is_nan());
    iter_measured().map(|(&filled, _)| f64::from(filled)).sum::<f64>()
        / iter_measured().count() as f64
}
