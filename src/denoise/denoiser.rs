//! The public denoising API.

use std::borrow::Cow;

use pgdl_core::ensure;

use super::estimation::{EstimatorPlanes, NoiseEstimator};
use super::normalization::Normalization;
use super::{AnalysisOptions, DenoiseOptions, FrameAnalysis};
use crate::error::DenoiseError;
use crate::inference::{
    ModelChoice, NetworkInput, ProgramCache, ProgramKey, SliceLayout, WhiteNoiseDenoiser,
    select_precision,
};
use crate::io::Header;
use crate::io::buffer::allocate_zeroed;
use crate::nn::Model;
use crate::noise::cells::EstimatorOutput;
use crate::noise::{Noise, NoiseKind, validate_sigma};
use crate::{Device, Image, Precision, Result};

/// A denoised image.
#[derive(Clone, Debug)]
pub struct Denoised {
    /// The result, with the input's axes, geometry and units.
    pub image: Image,
    /// The noise that was removed from each frame.
    pub noise: Vec<Noise>,
    /// The standard deviation of that noise in each frame.
    pub sigma: Vec<f64>,
    /// The number of frames that were denoised jointly with others of their series.
    pub joint_frame_count: usize,
}

/// Estimates the standard deviation of each frame's noise, in the image's units.
///
/// The result is 0 for a piecewise constant image, which has no measurable noise.
pub fn estimate_sigma(image: &Image) -> Result<Vec<f64>> {
    let mut sigmas = vec![0.0; image.frames().len()];
    Denoiser::new(&Device::cpu(), DenoiseOptions::default())
        .visit_frame_analyses(image, |frame_index, analysis| {
            sigmas[frame_index] = analysis.noise.sigma
        })?;
    Ok(sigmas)
}

/// Validates `noise_map`, and converts it to the memory order of the image that `header` describes.
pub(super) fn align_noise_map(noise_map: &Image, header: &Header) -> Result<Image> {
    if let Some(&value) =
        noise_map.samples().iter().find(|value| **value < 0.0 || value.is_infinite())
    {
        return Err(DenoiseError::InvalidNoiseMapValue { value }.into());
    }
    Ok(noise_map.align_map_to(header, "noise map").map(Cow::into_owned)?)
}

/// Removes noise from `image`. For many images, or for progress reports, use a
/// [`Denoiser`].
pub fn denoise(device: &Device, image: &Image, options: &DenoiseOptions) -> Result<Denoised> {
    Denoiser::new(device, options.clone()).denoise(image)
}

/// A reusable denoiser, which caches its compiled network for the next image of the same size.
pub struct Denoiser {
    options: DenoiseOptions,
    pub(super) network: WhiteNoiseDenoiser,
    estimator: ProgramCache<NoiseEstimator>,
}

impl Denoiser {
    /// Creates a denoiser. Compilation is deferred until the first image.
    pub fn new(device: &Device, options: DenoiseOptions) -> Self {
        let network = WhiteNoiseDenoiser::new(
            device,
            options.model.clone(),
            options.precision,
            options.memory_budget_bytes,
        );
        Self { options, network, estimator: ProgramCache::default() }
    }

    /// Returns the current options.
    pub fn options(&self) -> &DenoiseOptions {
        &self.options
    }

    /// Replaces the options. The compiled network is kept if the model and memory budget are
    /// unchanged.
    pub fn set_options(&mut self, options: DenoiseOptions) {
        if (&options.model, options.memory_budget_bytes)
            != (&self.options.model, self.options.memory_budget_bytes)
        {
            *self = Self::new(self.network.device(), options);
            return;
        }
        self.network.precision = options.precision;
        self.options = options;
    }

    /// Creates a denoiser with the same options and with `model`, which was
    /// [adapted](crate::train::Adaptation) from this denoiser's model.
    pub fn with_adapted_model(&self, model: Model) -> Self {
        let is_general =
            matches!(self.options.model, ModelChoice::General | ModelChoice::Adapted(_));
        let model = if is_general { ModelChoice::Adapted(model) } else { model.into() };
        Self::new(self.network.device(), DenoiseOptions { model, ..self.options.clone() })
    }

    /// Creates an `f32` copy of this denoiser, whose rounding error does not mask the response to a
    /// small perturbation.
    pub(crate) fn with_f32_precision(&self) -> Self {
        Self::new(
            self.network.device(),
            DenoiseOptions { precision: Some(Precision::F32), ..self.options.clone() },
        )
    }

    /// Denoises `image`, with the frames of a series jointly. NaN, infinities, constant regions and hot pixels are
    /// unchanged.
    pub fn denoise(&mut self, image: &Image) -> Result<Denoised> {
        self.denoise_with_progress(image, |_| ())
    }

    /// Runs [`Denoiser::denoise`], and calls `report_progress` with the completed fraction after
    /// each tile.
    pub fn denoise_with_progress(
        &mut self,
        image: &Image,
        report_progress: impl FnMut(f64),
    ) -> Result<Denoised> {
        let header = image.header().without_alpha();
        let mut session = self.start_session(&header)?;
        let samples = self.denoise_next_frames(&mut session, image.samples(), report_progress)?;
        let (mut image, joint_frame_count) =
            (image.with_samples(samples)?, session.get_joint_frame_count());
        image.append_history("denoise", self.options.to_history_json());
        let noise = session.into_noise();
        Ok(Denoised {
            image,
            sigma: noise.iter().map(|noise| noise.sigma).collect(),
            noise,
            joint_frame_count,
        })
    }

    pub(super) fn validate_options(&self) -> Result<()> {
        let AnalysisOptions { kind, sigma, capabilities } = self.get_analysis_options();
        validate_sigma(sigma)?;
        ensure!(sigma.is_none() || kind != NoiseKind::Poisson, DenoiseError::SigmaWithPoissonNoise);
        if self.options.noise_map.is_some() {
            self.validate_noise_map_options()?;
        }
        ensure!(!capabilities.needs_sigma || sigma.is_some(), DenoiseError::MissingSigma);
        Ok(())
    }

    /// Checks that the other options are compatible with a noise map.
    pub(super) fn validate_noise_map_options(&self) -> Result<()> {
        let AnalysisOptions { kind, sigma, capabilities } = self.get_analysis_options();
        ensure!(
            sigma.is_none() && kind != NoiseKind::White && !capabilities.skips_whitening,
            DenoiseError::NoiseMapConflict
        );
        Ok(())
    }

    pub(crate) fn get_analysis_options(&self) -> AnalysisOptions {
        let DenoiseOptions { noise, sigma, model, .. } = &self.options;
        AnalysisOptions { kind: *noise, sigma: *sigma, capabilities: model.get_capabilities() }
    }

    /// Calls `visit_frame` with the index of each frame of `image`, and the analysis with which it
    /// would be denoised.
    fn visit_frame_analyses(
        &mut self,
        image: &Image,
        mut visit_frame: impl FnMut(usize, FrameAnalysis),
    ) -> Result<()> {
        let session = self.start_session(&image.header().without_alpha())?;
        for window in session.iter_windows() {
            let frames = session.list_frames(image.samples(), 0, &window);
            let series = self.analyze_window(&session, &window, &frames)?;
            for (position, &frame_index) in window.frame_indices.iter().enumerate() {
                let analysis = match &series {
                    Some(series) => series.to_frame_analysis(position, frames[position].values),
                    None => self.analyze_frame(frames[position], self.get_analysis_options())?,
                };
                visit_frame(frame_index, analysis);
            }
        }
        Ok(())
    }

    /// Estimates each voxel's noise standard deviation, in the image's units, with 0 for voxels
    /// that denoising leaves unchanged. The result can be passed as [`DenoiseOptions::noise_map`].
    pub fn estimate_noise_map(&mut self, image: &Image) -> Result<Image> {
        let (mut samples, voxel_count) =
            (allocate_zeroed(image.samples().len())?, image.grid().voxel_count());
        self.visit_frame_analyses(image, |frame_index, analysis| {
            let sigmas = analysis.compute_noise_map(image.get_broadcast_frame(frame_index));
            samples[frame_index * voxel_count..][..voxel_count].copy_from_slice(&sigmas);
        })?;
        let mut noise_map = image.with_derived_samples(samples)?;
        noise_map.append_history("noise map", self.options.to_history_json());
        Ok(noise_map)
    }

    /// Denoises `values` into `output` using `analysis`, which may come from other values on the
    /// same grid.
    pub(crate) fn denoise_frame(
        &mut self,
        values: &[f32],
        analysis: &FrameAnalysis,
        slice_layout: SliceLayout,
        output: &mut [f32],
        report_progress: impl FnMut(f64),
    ) -> Result<()> {
        let demodulated = analysis.demodulate_phase(values);
        let input = demodulated.as_ref().map_or(values, |phase| &phase.residual_phase);
        let Some(preprocessed) = analysis.preprocess_frame(input) else {
            output.copy_from_slice(values);
            return Ok(());
        };
        self.network.compute_corrections(
            &NetworkInput {
                reserved_bytes: analysis.reserved_bytes,
                ..preprocessed.as_network_input()
            },
            slice_layout,
            output,
            report_progress,
        )?;
        analysis.apply_corrections(input, &preprocessed, output);
        let passthrough_mask = preprocessed.passthrough_mask;
        if let Some(phase) = demodulated {
            phase.restore_carrier(values, &passthrough_mask, output);
        }
        analysis.invalid_mask.restore_unchanged_voxels(
            values,
            analysis.grid,
            &passthrough_mask,
            output,
        );
        Ok(())
    }

    /// Runs the noise estimator on `values`, whose invalid voxels must be filled. Large programs
    /// are freed before and after, so that the estimator and the denoiser together stay near the
    /// budget.
    pub(super) fn infer_cells(
        &mut self,
        planes: &EstimatorPlanes,
        values: &[f32],
        invalid_mask: &[bool],
        normalization: &Normalization,
    ) -> Result<EstimatorOutput> {
        // A software adapter would compile the estimator's kernels for minutes.
        let is_software =
            self.network.device().adapter_info().is_some_and(|adapter| !adapter.is_hardware());
        let device = if is_software { Device::cpu() } else { self.network.device().clone() };
        let precision = select_precision(&device, self.options.precision, normalization.needs_f32);
        let budget_bytes = self.network.get_memory_budget_bytes(0);
        self.release_large_program(0);
        let key = ProgramKey { grid: planes.grid, dimension_count: 2, precision };
        let model = self.options.model.get_estimator();
        let estimator = self.estimator.get_or_compile(key, || {
            NoiseEstimator::new(model, key.grid, &device, precision, budget_bytes)
        })?;
        let result = estimator.infer_cells(planes, values, invalid_mask, normalization);
        self.estimator.release_if(|estimator| estimator.get_size_bytes() >= budget_bytes / 4);
        result
    }

    /// Frees the network's program if it takes over half of the memory budget that `reserved_bytes`
    /// leave.
    pub(super) fn release_large_program(&mut self, reserved_bytes: usize) {
        self.network
            .release_program_larger_than(self.network.get_memory_budget_bytes(reserved_bytes) / 2);
    }

    /// Returns the network that denoises the preprocessed frames.
    pub(crate) fn network(&self) -> &WhiteNoiseDenoiser {
        &self.network
    }
}
