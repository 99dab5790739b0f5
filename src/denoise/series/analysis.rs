//! The noise model and invalid samples of a window, and its variance-stabilizing transform.

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use super::matrix::iter_frames_mut;
use crate::Result;
use crate::backend::rows::sample_normal;
use crate::denoise::{FrameAnalysis, FrameInput};
use crate::inference::SliceLayout;
use crate::io::buffer::allocate_zeroed;
use crate::noise::invalid_mask::{InvalidMask, compute_median_and_sample, count_invalid_voxels};
use crate::noise::{Noise, StabilizingTransform, conserve_local_counts};

/// The result of analyzing the frames of a window.
pub struct SeriesAnalysis {
    pub noise: Noise,
    pub slice_layout: SliceLayout,
    /// Each voxel's factor on the sigma of the variance model.
    pub(super) sigma_factors: Vec<f32>,
    /// The factors of the magnitude bias, if they differ. Near the noise floor the stabilized sigma
    /// is up to 12% from 1, which `sigma_factors` compensates.
    pub(super) bias_factors: Option<Vec<f32>>,
    /// A further factor on the sigma of each frame. It is 1, except for unusually noisy frames.
    pub(super) frame_factors: Vec<f32>,
    /// One mask per frame.
    pub(super) invalid_masks: Vec<InvalidMask>,
    /// The voxels that are zero in every frame of the stabilized matrix.
    pub(super) is_excluded: Vec<bool>,
}

impl SeriesAnalysis {
    pub(super) fn count_included_voxels(&self) -> usize {
        self.is_excluded.len() - count_invalid_voxels(&self.is_excluded)
    }

    /// Describes the noise of frame `frame_index` of the window, whose samples are `values`.
    pub fn describe_frame_noise(&self, frame_index: usize, values: &[f32]) -> Noise {
        let (_, sample) =
            compute_median_and_sample(values, &self.invalid_masks[frame_index].is_invalid);
        let mut noise = match sample.len() {
            0 => self.noise.clone(),
            count => self
                .noise
                .with_mean_signal(sample.into_iter().map(f64::from).sum::<f64>() / count as f64),
        };
        noise.sigma *= f64::from(self.frame_factors[frame_index]);
        noise
    }

    /// Returns the analysis of frame `frame_index` of the window, whose samples are `values`.
    pub fn to_frame_analysis(&self, frame_index: usize, values: &[f32]) -> FrameAnalysis {
        let invalid_mask = self.invalid_masks[frame_index].clone();
        self.build_frame_analysis(
            self.describe_frame_noise(frame_index, values),
            invalid_mask,
            self.frame_factors[frame_index],
        )
    }

    /// Returns the analysis of a component image that was multiplied by the sigma factors.
    pub(super) fn to_component_analysis(&self) -> FrameAnalysis {
        let invalid_mask = InvalidMask::from_invalid_voxels(self.is_excluded.clone());
        self.build_frame_analysis(self.noise.to_stabilized(), invalid_mask, 1.0)
    }

    fn build_frame_analysis(
        &self,
        noise: Noise,
        invalid_mask: InvalidMask,
        frame_factor: f32,
    ) -> FrameAnalysis {
        FrameAnalysis {
            sigma_factors: Some(
                self.sigma_factors.iter().map(|factor| factor * frame_factor).collect(),
            ),
            ..FrameAnalysis::new(self.slice_layout, noise, invalid_mask, Default::default())
        }
    }

    #[inline]
    fn stabilize_value(&self, transform: &StabilizingTransform, value: f32, voxel: usize) -> f64 {
        let factor = self.sigma_factors[voxel].into();
        transform.transform_value(value.into(), factor) / factor
    }

    /// Builds the matrix of `frames` with noise of unit variance. An invalid sample is replaced by
    /// the mean of its voxel's valid samples, plus noise.
    pub(super) fn stabilize_frames(&self, frames: &[FrameInput]) -> Result<DMatrix<f32>> {
        let (voxel_count, frame_count) = (self.is_excluded.len(), frames.len());
        let samples = allocate_zeroed(voxel_count * frame_count)?;
        let mut matrix = DMatrix::from_vec(voxel_count, frame_count, samples);
        let transform = StabilizingTransform::new(self.noise.variance_model);
        let frames = iter_frames_mut(&mut matrix).zip(frames).zip(&self.invalid_masks);
        frames.for_each(|((output, frame), mask)| {
            for voxel in (0..voxel_count).filter(|&i| !self.is_excluded[i] && !mask.is_invalid[i]) {
                output[voxel] = self.stabilize_value(&transform, frame.values[voxel], voxel) as f32;
            }
        });
        let valid_counts = count_valid_frames(&self.invalid_masks);
        for (voxel, &valid_count) in valid_counts.iter().enumerate() {
            if self.is_excluded[voxel] || usize::from(valid_count) == frame_count {
                continue;
            }
            let mean = matrix.row(voxel).sum() / f32::from(valid_count);
            for (frame_index, mask) in self.invalid_masks.iter().enumerate() {
                if mask.is_invalid[voxel] {
                    let noise: f32 = sample_normal([frame_index as u32, 2], voxel as u32);
                    matrix[(voxel, frame_index)] = mean + noise;
                }
            }
        }
        if self.frame_factors.iter().any(|&factor| factor != 1.0) {
            // A noisy frame is shrunk towards the weighted mean, until its noise is that of the rest.
            let weights =
                DVector::from_column_slice(&self.frame_factors).map(|factor| factor.powi(-2));
            let means = &matrix * &weights / weights.sum();
            for (mut frame, factor) in matrix.column_iter_mut().zip(&self.frame_factors) {
                frame.axpy(1.0 - factor.recip(), &means, factor.recip());
            }
        }
        Ok(matrix)
    }

    /// Converts `removed`, the noise to subtract from the stabilized `frames`, in place to the
    /// denoised frames.
    pub(super) fn restore_frames(&self, frames: &[FrameInput], removed: &mut DMatrix<f32>) {
        let (grid, axes) = (self.slice_layout.image_grid(), self.slice_layout.spatial_axes());
        let (model, bias_factors) =
            (self.noise.variance_model, self.bias_factors.as_ref().unwrap_or(&self.sigma_factors));
        let transform = StabilizingTransform::new(model);
        let frames =
            iter_frames_mut(removed).zip(frames).zip(&self.invalid_masks).zip(&self.frame_factors);
        frames.for_each(|(((output, &FrameInput { values, .. }), mask), frame_factor)| {
            for (voxel, output) in output.iter_mut().enumerate() {
                let [factor, bias_factor, noise] = [
                    self.sigma_factors[voxel],
                    frame_factor * bias_factors[voxel],
                    frame_factor * *output,
                ]
                .map(f64::from);
                let mean = self.stabilize_value(&transform, values[voxel], voxel) - noise;
                *output = transform.invert_mean_with_bias_factor(mean * factor, factor, bias_factor)
                    as f32;
            }
            conserve_local_counts(model, values, &mask.is_invalid, grid, axes, output);
            mask.restore_unchanged_voxels(values, grid, &mask.is_invalid, output);
        });
    }
}

/// Counts, for each voxel, the `masks` in which it is valid.
pub fn count_valid_frames(masks: &[InvalidMask]) -> Vec<u16> {
    let mut counts = vec![0; masks[0].is_invalid.len()];
    for mask in masks {
        let voxels = counts.iter_mut().zip(&mask.is_invalid);
        voxels.for_each(|(count, &is_invalid)| *count += u16::from(!is_invalid));
    }
    counts
}
