//! Estimates one noise model for the frames of a window, from their redundancy.

use pgdl_image::statistics::compute_median;
use rayon::prelude::*;

use super::SeriesAnalysis;
use super::analysis::count_valid_frames;
use super::matrix::multiply_matrices;
use super::noise_sample::{NOISY_FRAME_RATIO, NoiseSample};
use super::redundancy::{bound_frame_sigmas, has_redundant_frames, has_static_scene};
use crate::Result;
use crate::denoise::analysis::validate_magnitude_image;
use crate::denoise::{AnalysisOptions, Denoiser, FrameAnalysis, FrameInput};
use crate::noise::invalid_mask::{InvalidMask, find_invalid_voxels};
use crate::noise::{Noise, NoiseKind, VarianceModel, phase};

/// Sigma may exceed the single-image estimate for a weak component by this factor.
const SINGLE_IMAGE_TOLERANCE: f32 = 1.1;
/// By the Marchenko-Pastur law, the lower quartile of the variances of pure noise is below 1 by this
/// multiple of the square root of the aspect ratio.
const LOWER_QUARTILE_SLOPE: f32 = 0.8;
/// At low counts the stabilized variance falls below 1. This bound on the sigma factor keeps
/// single photons from standing out of the noise.
const MIN_POISSON_FACTOR: f32 = 0.35;
/// Beyond this variance of a component, in units of the noise's, `f32` does not resolve the noise
/// in the covariance matrix.
const MAX_COMPONENT_VARIANCE: f64 = 1e7;

/// Finds the invalid voxels of each of `frames`. Zero counts in one frame are zero counts in all.
fn find_invalid_masks(frames: &[FrameInput], options: AnalysisOptions) -> Result<Vec<InvalidMask>> {
    let grid = frames[0].slice_layout.image_grid();
    let find_mask = |frame: &FrameInput| {
        find_invalid_voxels(frame.values, grid, options.allows_photon_counts())
    };
    let mut masks: Vec<InvalidMask> = frames.par_iter().map(find_mask).collect();
    let zero_count_value = masks.iter().find_map(|mask| mask.zero_count_value);
    for (mask, frame) in masks.iter_mut().zip(frames) {
        mask.unmask_zero_counts(frame.values, zero_count_value);
        mask.invalidate_outside_mask(frame.mask);
        mask.invalidate_outside_mask(frame.noise_map);
        if options.kind == NoiseKind::Rician {
            validate_magnitude_image(frame.values, &mask.is_invalid)?;
        }
    }
    Ok(masks)
}

impl Denoiser {
    /// Analyzes the `frames` of a window. Returns `None` if they should be denoised independently.
    /// `known_model` is the variance model of an earlier window of the same series.
    pub(crate) fn analyze_series(
        &mut self,
        frames: &[FrameInput],
        known_model: Option<VarianceModel>,
    ) -> Result<Option<SeriesAnalysis>> {
        let options @ AnalysisOptions { kind, sigma, .. } = self.get_analysis_options();
        if frames.len() < 2 || sigma == Some(0.0) {
            return Ok(None);
        }
        let invalid_masks = find_invalid_masks(frames, options)?;
        let Some(mut sample) = NoiseSample::new(frames, &invalid_masks) else { return Ok(None) };
        let (first_frame, is_excluded) = (sample.frames[0].values, &sample.analysis.is_excluded);
        let grid = sample.analysis.slice_layout.image_grid();
        if options.allows_phase()
            && phase::detect_wrap_interval(first_frame, grid, is_excluded).is_some()
        {
            return Ok(None);
        }
        if let Some(sigma) = sigma {
            sample.analysis.noise = Noise::from_sigma(sigma, kind);
        } else if !(sample.fit_noise(kind, known_model)?
            && self.analyze_weak_component(&mut sample, kind)?)
        {
            return Ok(None);
        }
        let is_joint = sample.decompose_frames()?.is_some_and(|(matrix, basis)| {
            basis.variances[1] < MAX_COMPONENT_VARIANCE
                && has_redundant_frames(&matrix, &basis, &sample.analysis)
        });
        if !is_joint {
            return Ok(None);
        }
        let is_excluded =
            count_valid_frames(&invalid_masks).into_iter().map(|count| count == 0).collect();
        let frame_factors = vec![1.0; frames.len()];
        let mut analysis =
            SeriesAnalysis { is_excluded, invalid_masks, frame_factors, ..sample.analysis };
        if sigma.is_none() {
            analysis.frame_factors = self.estimate_frame_factors(frames, &analysis)?;
        }
        Ok(Some(analysis))
    }

    /// Runs the single-image estimator on `image`, a stabilized frame or component of `analysis`.
    fn analyze_stabilized_image(
        &mut self,
        image: &[f32],
        analysis: &SeriesAnalysis,
        kind: NoiseKind,
    ) -> Result<FrameAnalysis> {
        let mask: Vec<f32> =
            analysis.is_excluded.iter().map(|&is_excluded| f32::from(!is_excluded)).collect();
        let input =
            FrameInput { mask: Some(&mask), ..FrameInput::new(image, analysis.slice_layout) };
        self.analyze_frame(input, AnalysisOptions { kind, ..Default::default() })
    }

    /// Estimates each frame's factor on sigma. It exceeds 1 only if both the redundancy and the
    /// single-image estimator find the frame unusually noisy.
    fn estimate_frame_factors(
        &mut self,
        frames: &[FrameInput],
        analysis: &SeriesAnalysis,
    ) -> Result<Vec<f32>> {
        let (matrix, mut factors) = (analysis.stabilize_frames(frames)?, vec![1.0; frames.len()]);
        let bounds = bound_frame_sigmas(&matrix, analysis).unwrap_or_default();
        let median = compute_median(&mut bounds.clone()) as f32;
        for (index, bound) in
            bounds.into_iter().enumerate().filter(|(_, bound)| *bound > NOISY_FRAME_RATIO * median)
        {
            let image = self.analyze_stabilized_image(
                matrix.column(index).as_slice(),
                analysis,
                NoiseKind::Gaussian,
            )?;
            let factor =
                (bound / median.min(1.0)).min(SINGLE_IMAGE_TOLERANCE * image.noise.sigma as f32);
            factors[index] = if factor > NOISY_FRAME_RATIO { factor } else { 1.0 };
        }
        Ok(factors)
    }

    /// Runs the single-image estimator on a weak component of `sample`. That gives the noise
    /// spectrum, and lowers sigma where the patches mistook fast-changing texture for noise.
    /// Returns whether the estimator found noise.
    fn analyze_weak_component(
        &mut self,
        sample: &mut NoiseSample,
        kind: NoiseKind,
    ) -> Result<bool> {
        let Some((matrix, basis)) = sample.decompose_frames()? else { return Ok(false) };
        let [mean_image, image] = [0, basis.get_noise_index()]
            .map(|index| multiply_matrices(&matrix, basis.vectors.columns(index, 1)));
        drop(matrix);
        let is_static = has_static_scene(&mean_image, &basis, &sample.analysis);
        let image_kind = match kind {
            NoiseKind::Correlated | NoiseKind::White => kind,
            _ if is_static => NoiseKind::Correlated,
            _ => NoiseKind::Gaussian,
        };
        let image_analysis =
            self.analyze_stabilized_image(image.as_slice(), &sample.analysis, image_kind)?;
        log::debug!("a weak component of the stabilized series has {}", image_analysis.noise);
        let aspect_ratio =
            sample.frames.len() as f32 / sample.analysis.count_included_voxels() as f32;
        let tolerance =
            SINGLE_IMAGE_TOLERANCE / (1.0 - LOWER_QUARTILE_SLOPE * aspect_ratio.sqrt()).sqrt();
        let factors = &mut sample.analysis.sigma_factors;
        if !is_static {
            for (factor, sigma) in
                factors.iter_mut().zip(image_analysis.compute_noise_map(image.as_slice()))
            {
                let sigma = if sigma > 0.0 { sigma } else { image_analysis.noise.sigma as f32 };
                *factor *= (tolerance * sigma).min(1.0);
            }
        }
        if image_analysis.noise.sigma == 0.0 {
            return Ok(false);
        }
        if let VarianceModel::Poisson { .. } = sample.analysis.noise.variance_model {
            factors.iter_mut().for_each(|factor| *factor = factor.max(MIN_POISSON_FACTOR));
        }
        if sample.frames[0].noise_map.is_some() {
            sample.match_noise_maps();
        }
        let SeriesAnalysis { noise, sigma_factors, bias_factors, is_excluded, .. } =
            &mut sample.analysis;
        if kind == NoiseKind::White {
            let median = compute_median(&mut sigma_factors.clone());
            sigma_factors.fill(median as f32);
        }
        noise.describe_series(
            bias_factors.as_ref().unwrap_or(sigma_factors),
            is_excluded,
            &image_analysis.noise,
        );
        Ok(true)
    }
}
