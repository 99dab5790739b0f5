//! Analyzes a frame before denoising: its invalid voxels, phase wrapping and noise.

use bitcode::{Decode, Encode};
use pgdl_core::ensure;

use super::Denoiser;
use super::estimation::EstimatorPlanes;
use super::excerpt::Excerpt;
use super::normalization::Normalization;
use super::preprocessing::PreprocessingStatistics;
use crate::error::DenoiseError;
use crate::inference::SliceLayout;
use crate::nn::ModelCapabilities;
use crate::noise::invalid_mask::{InvalidMask, count_invalid_voxels, find_invalid_voxels};
use crate::noise::phase::{self, DemodulatedPhase};
use crate::noise::{
    ChunkPlacement, Noise, NoiseDistribution, NoiseEstimationInput, NoiseKind, NoiseMapCalibration,
    dct, estimate_noise, estimate_sparse_poisson_noise, filling,
};
use crate::{Grid, Result};

/// An excerpt with fewer valid voxels has missed a small region of interest.
const MIN_VALID_VOXEL_COUNT: usize = 1 << 16;

/// Prior knowledge about the noise, and the capabilities of the model that will remove it.
#[derive(Clone, Copy, Default)]
pub struct AnalysisOptions {
    pub kind: NoiseKind,
    pub sigma: Option<f64>,
    pub capabilities: ModelCapabilities,
}

impl AnalysisOptions {
    /// Returns whether constant regions may be zero counts.
    pub(super) fn allows_photon_counts(self) -> bool {
        self.sigma.is_none()
            && matches!(self.kind, NoiseKind::Auto | NoiseKind::Correlated | NoiseKind::Poisson)
    }

    /// Returns whether the image may be a wrapped phase.
    pub(super) fn allows_phase(self) -> bool {
        matches!(self.kind, NoiseKind::Auto | NoiseKind::Correlated)
    }
}

/// A frame or a chunk, with its optional mask and noise map.
#[derive(Clone, Copy)]
pub struct FrameInput<'a> {
    pub values: &'a [f32],
    pub slice_layout: SliceLayout,
    /// Voxels where `mask` or `noise_map` is zero are invalid.
    pub mask: Option<&'a [f32]>,
    pub noise_map: Option<&'a [f32]>,
}

impl<'a> FrameInput<'a> {
    pub fn new(values: &'a [f32], slice_layout: SliceLayout) -> Self {
        Self { values, slice_layout, mask: None, noise_map: None }
    }
}

/// The result of analyzing a frame or a chunk.
#[derive(Clone)]
pub struct FrameAnalysis {
    pub grid: Grid,
    pub noise: Noise,
    pub invalid_mask: InvalidMask,
    /// A mask of the axes that is false only for the slice axis of a stack.
    pub(super) spatial_axes: [bool; 3],
    /// Each voxel's factor on sigma, if sigma varies across the frame.
    pub(super) sigma_factors: Option<Vec<f32>>,
    pub(super) capabilities: ModelCapabilities,
    pub(super) placement: ChunkPlacement,
    /// The statistics of the whole frame. If `None`, preprocessing computes them from its input.
    pub(super) preprocessing_statistics: Option<PreprocessingStatistics>,
    /// The memory that the rest of its series occupies while the frame is denoised.
    pub(super) reserved_bytes: usize,
}

/// The frame-wide parameters from which the sigma factors of any chunk are computed.
#[derive(Encode, Decode)]
struct SigmaFactorModel {
    normalization: Normalization,
    plane_offset: usize,
    calibration: NoiseMapCalibration,
}

/// The statistics of a whole frame, estimated from its excerpt.
#[derive(Encode, Decode)]
pub struct ExcerptStatistics {
    pub noise: Noise,
    valid_voxel_count: usize,
    zero_count_value: Option<f32>,
    fill_values: Vec<f32>,
    factor_model: Option<SigmaFactorModel>,
    preprocessing_statistics: Option<PreprocessingStatistics>,
}

impl Denoiser {
    /// Analyzes `frame`. The statistics of a large frame come from its excerpt, unless that fails
    /// or has too few valid voxels.
    pub(crate) fn analyze_frame(
        &mut self,
        frame: FrameInput,
        options: AnalysisOptions,
    ) -> Result<FrameAnalysis> {
        let grid = frame.slice_layout.image_grid();
        let excerpt = Excerpt::from_frame_grid(grid);
        if !excerpt.is_whole_frame() {
            let gather_voxels = |values| excerpt.gather_voxels(values);
            let (mask, noise_map) =
                (frame.mask.map(gather_voxels), frame.noise_map.map(gather_voxels));
            let excerpt_input = FrameInput {
                values: &gather_voxels(frame.values),
                slice_layout: frame.slice_layout.with_image_grid(excerpt.grid()),
                mask: mask.as_deref(),
                noise_map: noise_map.as_deref(),
            };
            if let Ok(statistics) = self.analyze_excerpt(&excerpt, excerpt_input, options)
                && statistics.valid_voxel_count >= MIN_VALID_VOXEL_COUNT
            {
                let placement = ChunkPlacement::from_frame_grid(grid);
                return self.analyze_chunk(frame, statistics, placement, options.capabilities);
            }
        }
        self.analyze_all_voxels(frame, options).map(|(analysis, _)| analysis)
    }

    /// Estimates a frame's statistics from `input`, which contains the voxels that `excerpt`
    /// selects.
    pub(super) fn analyze_excerpt(
        &mut self,
        excerpt: &Excerpt,
        input: FrameInput,
        options: AnalysisOptions,
    ) -> Result<ExcerptStatistics> {
        let mut values = input.values.to_vec();
        excerpt.insert_nan_separators(&mut values);
        let (analysis, factor_model) =
            self.analyze_all_voxels(FrameInput { values: &values, ..input }, options)?;
        let demodulated = analysis.demodulate_phase(&values);
        let values = demodulated.as_ref().map_or(&values, |phase| &phase.residual_phase);
        let preprocessing_statistics =
            analysis.preprocess_with_statistics(values).map(|(_, statistics)| statistics);
        let InvalidMask { is_invalid, zero_count_value, fill_values, .. } = analysis.invalid_mask;
        Ok(ExcerptStatistics {
            noise: analysis.noise,
            valid_voxel_count: is_invalid.len() - count_invalid_voxels(&is_invalid),
            zero_count_value,
            fill_values,
            factor_model,
            preprocessing_statistics,
        })
    }

    /// Analyzes `frame` without subsampling it to an excerpt.
    fn analyze_all_voxels(
        &mut self,
        frame: FrameInput,
        AnalysisOptions { kind, sigma, capabilities }: AnalysisOptions,
    ) -> Result<(FrameAnalysis, Option<SigmaFactorModel>)> {
        let FrameInput { values, slice_layout, mask, noise_map } = frame;
        let grid = slice_layout.image_grid();
        // A model for raw images was trained on their noise as it is, so the input is not whitened.
        let kind = if capabilities.skips_whitening { NoiseKind::White } else { kind };
        let options = AnalysisOptions { kind, sigma, capabilities };
        let mut invalid_mask = find_invalid_voxels(values, grid, options.allows_photon_counts());
        invalid_mask.invalidate_outside_mask(mask);
        invalid_mask.invalidate_outside_mask(noise_map);
        if kind == NoiseKind::Rician {
            validate_magnitude_image(values, &invalid_mask.is_invalid)?;
        }
        let may_be_phase = options.allows_phase() && !invalid_mask.is_piecewise_constant;
        let wrap_interval = may_be_phase
            .then(|| phase::detect_wrap_interval(values, grid, &invalid_mask.is_invalid))
            .flatten();
        let noise = Noise::from_sigma(sigma.unwrap_or(0.0), kind);
        let mut analysis = FrameAnalysis::new(slice_layout, noise, invalid_mask, capabilities);
        analysis.noise.phase = wrap_interval;
        if sigma.is_some() {
            return Ok((analysis, None));
        }
        let demodulated = analysis.demodulate_phase(values);
        let values = demodulated.as_ref().map_or(values, |phase| &phase.residual_phase);
        let factor_model =
            self.estimate_frame_noise(&mut analysis, FrameInput { values, ..frame }, kind)?;
        analysis.noise.phase = wrap_interval;
        Ok((analysis, factor_model))
    }

    /// Sets the noise and the sigma factors of the analysis, unless there is no noise to measure.
    /// Returns a factor model if sigma varies across the frame.
    fn estimate_frame_noise(
        &mut self,
        FrameAnalysis { noise, invalid_mask, sigma_factors, .. }: &mut FrameAnalysis,
        FrameInput { values, slice_layout, noise_map, .. }: FrameInput,
        kind: NoiseKind,
    ) -> Result<Option<SigmaFactorModel>> {
        let grid = slice_layout.image_grid();
        let Some(block_plan) = invalid_mask.build_block_plan(values, grid)? else {
            return Ok(None);
        };
        if let Some(zero_count_value) =
            invalid_mask.zero_count_value.filter(|_| noise_map.is_none())
        {
            *noise =
                estimate_sparse_poisson_noise(values, grid, &block_plan, zero_count_value.into());
            return Ok(None);
        }
        let is_invalid = &mut invalid_mask.is_invalid;
        let Some((normalization, filled)) = Normalization::compute_statistics_and_fill(
            values,
            grid,
            block_plan.block_size,
            is_invalid,
        ) else {
            return Ok(None);
        };
        let plane_offset = EstimatorPlanes::select_plane_offset(slice_layout, is_invalid);
        let planes = EstimatorPlanes::new(slice_layout, [0; 3], plane_offset);
        let mut estimator_output =
            self.infer_cells(&planes, &filled, is_invalid, &normalization)?;
        let input = NoiseEstimationInput {
            values: &filled,
            invalid_mask: is_invalid,
            block_plan: &block_plan,
            kind,
            is_nonnegative: normalization.is_nonnegative,
            noise_map,
        };
        let calibration;
        (*noise, calibration) = estimate_noise(input, &mut estimator_output);
        *sigma_factors =
            calibration.as_ref().map(|calibration| calibration.compute_factors(&estimator_output));
        Ok(calibration.map(|calibration| SigmaFactorModel {
            normalization,
            plane_offset,
            calibration,
        }))
    }

    /// Analyzes the chunk at `placement`, which may be all of a large frame, using the `statistics`
    /// of the frame's excerpt.
    pub(super) fn analyze_chunk(
        &mut self,
        FrameInput { values, slice_layout, mask, noise_map }: FrameInput,
        statistics: ExcerptStatistics,
        placement: ChunkPlacement,
        capabilities: ModelCapabilities,
    ) -> Result<FrameAnalysis> {
        let grid = slice_layout.image_grid();
        let mut invalid_mask = find_invalid_voxels(values, grid, false);
        invalid_mask.flood_fill_from_chunk_faces(values, grid, &statistics.fill_values, placement);
        invalid_mask.unmask_zero_counts(values, statistics.zero_count_value);
        invalid_mask.invalidate_outside_mask(mask);
        invalid_mask.invalidate_outside_mask(noise_map);
        let mut analysis = FrameAnalysis {
            placement,
            preprocessing_statistics: statistics.preprocessing_statistics,
            ..FrameAnalysis::new(slice_layout, statistics.noise, invalid_mask, capabilities)
        };
        if let Some(SigmaFactorModel { normalization, plane_offset, calibration }) =
            statistics.factor_model
        {
            let demodulated = analysis.demodulate_phase(values);
            let values = demodulated.as_ref().map_or(values, |phase| &phase.residual_phase);
            let is_invalid = &mut analysis.invalid_mask.is_invalid;
            normalization.mark_outliers(values, is_invalid);
            let filled = normalization.fill_chunk(values, grid, is_invalid, placement);
            let planes = EstimatorPlanes::new(slice_layout, placement.origin, plane_offset);
            let mut estimator_output =
                self.infer_cells(&planes, &filled, is_invalid, &normalization)?;
            if let Some(noise_map) = noise_map {
                estimator_output.apply_noise_map(noise_map, is_invalid);
            }
            analysis.sigma_factors = Some(calibration.compute_factors(&estimator_output));
        }
        Ok(analysis)
    }
}

/// Checks that at most 5% of the valid voxels are negative. Interpolation leaves a few such voxels.
pub(super) fn validate_magnitude_image(values: &[f32], invalid_mask: &[bool]) -> Result<()> {
    let negative_count = values
        .iter()
        .zip(invalid_mask)
        .filter(|&(&value, &is_invalid)| !is_invalid && value < 0.0)
        .count();
    let valid_count = invalid_mask.len() - count_invalid_voxels(invalid_mask);
    ensure!(
        20 * negative_count <= valid_count,
        DenoiseError::NegativeMagnitudes { negative_count, valid_count }
    );
    Ok(())
}

impl FrameAnalysis {
    pub(super) fn new(
        slice_layout: SliceLayout,
        noise: Noise,
        invalid_mask: InvalidMask,
        capabilities: ModelCapabilities,
    ) -> Self {
        let grid = slice_layout.image_grid();
        Self {
            grid,
            noise,
            invalid_mask,
            spatial_axes: slice_layout.spatial_axes(),
            sigma_factors: None,
            capabilities,
            placement: ChunkPlacement::from_frame_grid(grid),
            preprocessing_statistics: None,
            reserved_bytes: 0,
        }
    }

    /// Returns the factor on sigma at voxel `index`.
    #[inline]
    pub(super) fn get_sigma_factor(&self, index: usize) -> f64 {
        self.sigma_factors.as_ref().map_or(1.0, |factors| factors[index].into())
    }

    /// Demodulates `values` if the frame is a wrapped phase image, and otherwise returns `None`.
    pub fn demodulate_phase(&self, values: &[f32]) -> Option<DemodulatedPhase> {
        self.noise.phase.map(|interval| {
            DemodulatedPhase::new(values, self.grid, &self.invalid_mask.is_invalid, interval)
        })
    }

    /// Computes the noise standard deviation at each voxel of `values`, with 0 at invalid voxels.
    pub fn compute_noise_map(&self, values: &[f32]) -> Vec<f32> {
        let (mut noise_map, is_invalid) = (values.to_vec(), &self.invalid_mask.is_invalid);
        if self.noise.distribution != NoiseDistribution::Gaussian && is_invalid.contains(&false) {
            // Sigma depends on the signal, which is approximated by a local mean.
            filling::fill_invalid_voxels(&mut noise_map, self.grid, is_invalid);
            dct::apply_gaussian_filter(&mut noise_map, self.grid, self.spatial_axes, 1.0);
        }
        for (index, value) in noise_map.iter_mut().enumerate() {
            let sigma = self.get_sigma_factor(index)
                * self.noise.variance_model.compute_standard_deviation((*value).into());
            *value = if is_invalid[index] { 0.0 } else { sigma as f32 };
        }
        noise_map
    }
}
