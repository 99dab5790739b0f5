//! Monte Carlo estimation of the standard error of each denoised voxel.
//!
//! A probe is weak noise that is added to the input, and the response is the resulting change in
//! the output. By Tweedie's formula, the squared error of the minimum mean squared error (MMSE)
//! denoiser is the covariance of probe and response. That estimate is too noisy per voxel, so it
//! only sets the scale over a wide window, and the squared response provides the spatial detail.

use super::AssessedFrame;
use super::series::AssessedSeries;
use crate::io::buffer::allocate_zeroed;
use crate::{Denoiser, Image, Result};

const PROBE_COUNT: u32 = 4;
/// The standard deviation of a probe, in units of sigma. It is small because a network treats even
/// a few percent of excess noise as texture.
pub(super) const PROBE_AMPLITUDE: f32 = 0.05;
/// The variance is multiplied by `(squared_response / pivot)^exponent`, because it is otherwise
/// underestimated in textures and overestimated in flat regions. Fitted on 2D and 3D phantoms.
const CALIBRATION_EXPONENTS_AND_PIVOTS: [(f32, f32); 2] = [(0.2, 0.004), (0.35, 0.015)];
/// The standard deviation, in voxels, of the narrow Gaussian window.
pub(super) const DETAIL_WINDOW_SIGMA: f64 = 1.0;
/// The standard deviation, in voxels, of the wide Gaussian window in 2D and in 3D.
const SCALE_WINDOW_SIGMAS: [f64; 2] = [12.0, 6.0];

/// Estimates the standard error of each voxel that `denoiser` produces from `image`, in the image's
/// units. It is NaN for voxels that are passed through unchanged or inpainted.
///
/// For 90% of the voxels, the true value should lie within 1.645 standard errors of the result.
pub fn estimate_uncertainty(denoiser: &Denoiser, image: &Image) -> Result<Image> {
    let denoiser = &mut denoiser.with_f32_precision();
    let session = denoiser.start_session(&image.header().without_alpha())?;
    let (mut samples, voxel_count) =
        (allocate_zeroed(image.samples().len())?, image.grid().voxel_count());
    for window in session.iter_windows() {
        let frames = session.list_frames(image.samples(), 0, &window);
        let mut errors = Vec::new();
        if let Some(analysis) = denoiser.analyze_window(&session, &window, &frames)? {
            errors = AssessedSeries::new(denoiser, &frames, analysis)?
                .estimate_standard_errors(denoiser)?;
        } else {
            for &frame in &frames {
                errors.extend(AssessedFrame::new(denoiser, frame)?.estimate_standard_errors()?);
            }
        }
        for (frame_index, errors) in window.frame_indices.iter().zip(errors.chunks(voxel_count)) {
            samples[frame_index * voxel_count..][..voxel_count].copy_from_slice(errors);
        }
    }
    Ok(image.with_derived_samples(samples)?)
}

impl AssessedFrame<'_> {
    /// Estimates each voxel's standard error in the image's units, and NaN where sigma is 0.
    pub(super) fn estimate_standard_errors(&mut self) -> Result<Vec<f32>> {
        let relative_errors = self.estimate_relative_errors()?;
        let standard_errors = relative_errors
            .into_iter()
            .zip(&self.noise_map)
            .map(|(error, &sigma)| if sigma > 0.0 { error * sigma } else { f32::NAN });
        Ok(standard_errors.collect())
    }

    /// Estimates each voxel's standard error in units of its sigma.
    fn estimate_relative_errors(&mut self) -> Result<Vec<f32>> {
        let grid = self.analysis.grid;
        let mut squared_responses = vec![0.0; grid.voxel_count()];
        let mut covariances = vec![0.0; grid.voxel_count()];
        for probe_index in 0..PROBE_COUNT {
            let probe = self.analysis.noise.sample_unit_noise(grid, probe_index);
            let perturbed_output =
                self.denoise_values(&self.perturb_input(|index| PROBE_AMPLITUDE * probe[index]))?;
            let responses = self
                .compute_normalized_difference(perturbed_output)
                .into_iter()
                .map(|difference| difference / PROBE_AMPLITUDE);
            for (index, (response, probe_value)) in responses.zip(probe).enumerate() {
                squared_responses[index] += response * response / PROBE_COUNT as f32;
                covariances[index] += response * probe_value / PROBE_COUNT as f32;
            }
        }
        let dimension_index = self.slice_layout.dimension_count() - 2;
        let scale_window_sigma = SCALE_WINDOW_SIGMAS[dimension_index];
        let (exponent, pivot) = CALIBRATION_EXPONENTS_AND_PIVOTS[dimension_index];
        let scales = self
            .apply_gaussian_filter(covariances, scale_window_sigma)
            .into_iter()
            .zip(self.apply_gaussian_filter(squared_responses.clone(), scale_window_sigma))
            .map(|(covariance, mean_square)| (covariance / mean_square.max(1e-9)).clamp(1.0, 30.0));
        // Normalized convolution excludes the voxels without noise from the local mean.
        let valid_fractions = self.apply_gaussian_filter(
            self.noise_map.iter().map(|&sigma| f32::from(sigma > 0.0)).collect(),
            DETAIL_WINDOW_SIGMA,
        );
        let local_mean_squares = self
            .apply_gaussian_filter(squared_responses, DETAIL_WINDOW_SIGMA)
            .into_iter()
            .zip(valid_fractions)
            .map(|(mean_square, valid_fraction)| (mean_square / valid_fraction.max(1e-3)).max(0.0));
        let errors = scales.zip(local_mean_squares).map(|(scale, mean_square)| {
            let variance = scale * mean_square;
            (variance * (mean_square / pivot).powf(exponent)).min(1.0).sqrt()
        });
        Ok(errors.collect())
    }
}
