//! Fits the variance model and the sigma factors of a window to a sample of its frames.

use nalgebra::DMatrix;
use pgdl_image::statistics::{compute_median, find_min_max};

use super::SeriesAnalysis;
use super::analysis::count_valid_frames;
use super::matrix::{TemporalBasis, multiply_matrices};
use super::patch_noise::fit_patches;
use crate::Result;
use crate::denoise::FrameInput;
use crate::inference::SliceLayout;
use crate::noise::invalid_mask::{InvalidMask, compute_median_and_sample, count_invalid_voxels};
use crate::noise::series_model::{
    NoiseLevel, ValueStatistics, fit_sigma_factor, select_series_model,
};
use crate::noise::{Noise, NoiseKind, VarianceModel, compute_correlation_volume, dct, filling};

/// A frame is unusually noisy if its sigma exceeds the median by this factor.
pub const NOISY_FRAME_RATIO: f32 = 1.3;
/// The noise is measured on at most this many evenly spaced frames.
const MAX_SAMPLE_FRAME_COUNT: usize = 48;
/// With fewer voxels that are valid in all sampled frames, frames are denoised independently.
const MIN_VOXEL_COUNT: usize = 256;
/// The sigma factors are averaged over about this many independent samples, for an error of 2%.
const FACTOR_SAMPLE_COUNT: f64 = 1250.0;
/// The standard deviation, in voxels, of the Gaussian that smooths the factors of the magnitude bias.
const BIAS_FILTER_SIGMA: f64 = 3.0;

/// Measures the correlation of adjacent voxels of the zero-mean `image` along each axis. It uses
/// only their signs, so it is unaffected by outliers and by a varying sigma.
fn measure_correlation(image: &[f32], layout: SliceLayout) -> [f64; 3] {
    [0, 1, 2].map(|axis| {
        let pairs = image.iter().zip(&image[layout.image_grid().strides()[axis]..]);
        let signs =
            pairs.filter(|(a, b)| **a != 0.0 && **b != 0.0).map(|(a, b)| (*a > 0.0) == (*b > 0.0));
        let (agreement_count, count) =
            signs.fold((0.5, 1.0), |(sum, count), agrees| (sum + f64::from(agrees), count + 1.0));
        let correlation = (std::f64::consts::PI * (agreement_count / count - 0.5)).sin();
        correlation * f64::from(layout.spatial_axes()[axis])
    })
}

/// The frames on which the noise is measured, and the current estimate for them.
pub struct NoiseSample<'a> {
    pub frames: Vec<FrameInput<'a>>,
    pub analysis: SeriesAnalysis,
}

impl<'a> NoiseSample<'a> {
    /// Selects from `frames` those with a typical number of valid voxels in `masks`. Returns `None`
    /// if too few voxels are valid in all of them.
    pub fn new(frames: &[FrameInput<'a>], masks: &[InvalidMask]) -> Option<Self> {
        let (slice_layout, voxel_count) = (frames[0].slice_layout, frames[0].values.len());
        let count_valid = |mask: &InvalidMask| match mask.is_piecewise_constant {
            true => 0.0,
            false => (voxel_count - count_invalid_voxels(&mask.is_invalid)) as f32,
        };
        let valid_counts: Vec<f32> = masks.iter().map(count_valid).collect();
        let typical_count = compute_median(&mut valid_counts.clone()) as f32;
        let is_repeated =
            |index: usize| index > 0 && frames[index].values == frames[index - 1].values;
        let usable: Vec<usize> = (0..frames.len())
            .filter(|&index| valid_counts[index] > 0.75 * typical_count && !is_repeated(index))
            .collect();
        let sample_count = usable.len().min(MAX_SAMPLE_FRAME_COUNT);
        let indices = (0..sample_count).map(|index| usable[index * usable.len() / sample_count]);
        // Copies of a frame share its noise, which would pass for signal.
        let copies =
            (0..frames.len()).filter(|&index| valid_counts[index] > 0.0 && is_repeated(index));
        if sample_count < 2 || 4 * copies.count() >= frames.len() {
            return None;
        }
        let (frames, invalid_masks): (Vec<_>, Vec<_>) =
            indices.map(|index| (frames[index], masks[index].clone())).unzip();
        let frame_counts = count_valid_frames(&invalid_masks).into_iter();
        let analysis = SeriesAnalysis {
            noise: Noise::new_white(1.0),
            slice_layout,
            sigma_factors: vec![1.0; voxel_count],
            bias_factors: None,
            frame_factors: vec![1.0; sample_count],
            invalid_masks,
            // Up to a tenth of a voxel's samples may be synthetic.
            is_excluded: frame_counts
                .map(|count| 10 * usize::from(count) < 9 * sample_count)
                .collect(),
        };
        let included_count = analysis.count_included_voxels();
        (included_count >= MIN_VOXEL_COUNT && 4.0 * included_count as f32 > typical_count)
            .then_some(Self { frames, analysis })
    }

    /// Samples a few thousand valid values from each frame.
    fn pool_frame_samples(&self) -> Vec<f32> {
        let frames = self.frames.iter().zip(&self.analysis.invalid_masks);
        frames
            .flat_map(|(frame, mask)| compute_median_and_sample(frame.values, &mask.is_invalid).1)
            .collect()
    }

    /// Returns the stabilized matrix and its basis, or `None` if its covariance overflows.
    pub fn decompose_frames(&self) -> Result<Option<(DMatrix<f32>, TemporalBasis)>> {
        let matrix = self.analysis.stabilize_frames(&self.frames)?;
        let basis = TemporalBasis::new(&matrix, self.analysis.count_included_voxels());
        Ok(basis.map(|basis| (matrix, basis)))
    }

    /// Fits the variance model, unless `known_model` is given, and the sigma factors. Returns
    /// whether there is noise to measure.
    pub fn fit_noise(
        &mut self,
        kind: NoiseKind,
        known_model: Option<VarianceModel>,
    ) -> Result<bool> {
        let values = self.pool_frame_samples();
        let mean_signal = values.iter().copied().map(f64::from).sum::<f64>() / values.len() as f64;
        let (min, max) = find_min_max(values.iter().copied());
        let compute_fraction = |predicate: &dyn Fn(f32) -> bool| {
            values.iter().filter(|&&x| predicate(x)).count() as f64 / values.len() as f64
        };
        let statistics = ValueStatistics {
            is_nonnegative: compute_fraction(&|value| value < 0.0) < 0.01,
            minimum_fraction: compute_fraction(&|value| value <= min.max(0.0)),
            zero_count_value: self.analysis.invalid_masks[0].zero_count_value.map(f64::from),
        };
        // The first pass has the image's own variance, in a unit whose square fits in `f32`.
        let unit = (f64::from(max) - f64::from(min)) / 4096.0;
        self.analysis.noise = Noise::new_white(unit);
        // Synthetic noise needs a known sigma, so the model is fitted to voxels that are always valid.
        let frame_counts = count_valid_frames(&self.analysis.invalid_masks).into_iter();
        let is_incomplete =
            frame_counts.map(|count| usize::from(count) < self.frames.len()).collect();
        let is_excluded = std::mem::replace(&mut self.analysis.is_excluded, is_incomplete);
        let Some((matrix, basis)) = self.decompose_frames()? else { return Ok(false) };
        let noise_image =
            multiply_matrices(&matrix, basis.vectors.columns(basis.get_noise_index(), 1));
        drop(matrix);
        let correlation = measure_correlation(noise_image.as_slice(), self.analysis.slice_layout);
        let correlation_volume = compute_correlation_volume(correlation);
        if !self.fit_variance_model(
            kind,
            statistics,
            known_model,
            mean_signal,
            correlation_volume,
        )? {
            return Ok(false);
        }
        match self.analysis.noise.variance_model {
            // The low-rank fit absorbs the brightest frames until their variance is stabilized.
            VarianceModel::Poisson { .. } => {
                self.fit_variance_model(
                    NoiseKind::Poisson,
                    statistics,
                    known_model,
                    mean_signal,
                    correlation_volume,
                )?;
            }
            VarianceModel::Magnitude { .. } => {
                let (mut factors, layout) =
                    (self.analysis.sigma_factors.clone(), self.analysis.slice_layout);
                filling::fill_invalid_voxels(
                    &mut factors,
                    layout.image_grid(),
                    &self.analysis.is_excluded,
                );
                dct::apply_gaussian_filter(
                    &mut factors,
                    layout.image_grid(),
                    layout.spatial_axes(),
                    BIAS_FILTER_SIGMA,
                );
                self.analysis.bias_factors = Some(factors);
            }
            VarianceModel::Constant { .. } => {}
        }
        self.analysis.is_excluded = is_excluded;
        for _ in 0..2 {
            self.refine_sigma_factors(correlation_volume)?;
        }
        Ok(true)
    }

    /// Selects the variance model, unless `known_model` is given, and fits a sigma factor to each
    /// patch. Returns whether any patch has noise.
    fn fit_variance_model(
        &mut self,
        kind: NoiseKind,
        statistics: ValueStatistics,
        known_model: Option<VarianceModel>,
        mean_signal: f64,
        correlation_volume: f64,
    ) -> Result<bool> {
        let patches = self.measure_noise_levels(correlation_volume)?;
        if patches.is_empty() {
            return Ok(false);
        }
        let levels: Vec<_> = patches.iter().map(|(_, levels)| &levels[..]).collect();
        let model = known_model.unwrap_or_else(|| select_series_model(&levels, kind, statistics));
        self.analysis.noise = Noise::from_variance_model(model, mean_signal);
        self.analysis.sigma_factors.fill(1.0);
        for (voxels, levels) in patches {
            let factor = fit_sigma_factor(model, &levels) as f32;
            voxels.into_iter().for_each(|voxel| self.analysis.sigma_factors[voxel] = factor);
        }
        Ok(true)
    }

    /// Lists the voxels of each patch that has noise, with its noise levels in the image's units.
    fn measure_noise_levels(
        &self,
        correlation_volume: f64,
    ) -> Result<Vec<(Vec<usize>, Vec<NoiseLevel>)>> {
        let (analysis, matrix) = (&self.analysis, self.analysis.stabilize_frames(&self.frames)?);
        let mut patches = fit_patches(&matrix, analysis, correlation_volume, |fit| {
            let factors = fit.voxels.iter().map(|&voxel| f64::from(analysis.sigma_factors[voxel]));
            let model = analysis.noise.variance_model;
            let local_model = model.scale_sigma(factors.sum::<f64>() / fit.voxels.len() as f64);
            let mut levels = fit.measure_levels(&self.frames, correlation_volume);
            for NoiseLevel { signal, sigma, .. } in &mut levels {
                *sigma *= local_model.compute_standard_deviation(*signal)
                    / model.compute_stabilized_sigma(*signal);
            }
            (fit.voxels, levels)
        });
        patches.retain(|(_, levels)| !levels.is_empty());
        Ok(patches)
    }

    /// Measures the noise of the stabilized frames, and updates the sigma factors to make it 1.
    fn refine_sigma_factors(&mut self, correlation_volume: f64) -> Result<()> {
        let matrix = self.analysis.stabilize_frames(&self.frames)?;
        let patches = fit_patches(&matrix, &self.analysis, correlation_volume, |fit| {
            (fit.list_voxel_residuals(), fit.voxels)
        });
        let SeriesAnalysis { slice_layout, sigma_factors, .. } = &mut self.analysis;
        let (grid, axes) = (slice_layout.image_grid(), slice_layout.spatial_axes());
        let [mut energies, mut weights] = [(); 2].map(|()| vec![0.0; grid.voxel_count()]);
        for (residuals, voxels) in patches {
            let pairs = residuals.into_iter().zip(voxels).filter(|([energy, _], _)| *energy > 0.0);
            for ([energy, degrees_of_freedom], voxel) in pairs {
                energies[voxel] = energy as f32 * sigma_factors[voxel].powi(2);
                weights[voxel] = degrees_of_freedom as f32;
            }
        }
        // A Gaussian window of standard deviation s averages (2 s sqrt(pi))^d voxels.
        let window_volume =
            FACTOR_SAMPLE_COUNT * correlation_volume / (self.frames.len() - 1) as f64;
        let window_sigma = window_volume.powf(1.0 / slice_layout.dimension_count() as f64)
            / (2.0 * std::f64::consts::PI.sqrt());
        let is_unmeasured: Vec<bool> = weights.iter().map(|&weight| weight < 0.01).collect();
        if !is_unmeasured.contains(&false) {
            return Ok(());
        }
        for values in [&mut energies, &mut weights] {
            dct::apply_gaussian_filter(values, grid, axes, window_sigma.max(1.0));
        }
        for ((factor, energy), weight) in sigma_factors.iter_mut().zip(energies).zip(weights) {
            *factor = (energy / weight.max(1e-6)).sqrt().max(0.01);
        }
        filling::fill_invalid_voxels(sigma_factors, grid, &is_unmeasured);
        Ok(())
    }

    /// Scales the sigma factors so that the root mean square of sigma over the frames is that of
    /// their noise maps. Unusually noisy frames do not count.
    pub fn match_noise_maps(&mut self) {
        let list_variances = |frame_index: usize| {
            let frame = self.frames[frame_index];
            let estimates = self
                .analysis
                .to_frame_analysis(frame_index, frame.values)
                .compute_noise_map(frame.values);
            let sigmas = frame.noise_map.unwrap_or_default().iter().zip(estimates);
            sigmas.map(|(&given, estimate)| {
                [if estimate > 0.0 { given } else { 0.0 }, estimate].map(|x| f64::from(x).powi(2))
            })
        };
        let add_variances = |[a, b]: [f64; 2], [c, d]: [f64; 2]| [a + c, b + d];
        let compute_ratio = |frame_index| {
            let [given, estimated] = list_variances(frame_index).fold([0.0; 2], add_variances);
            (given / estimated).sqrt() as f32
        };
        let ratios: Vec<f32> = (0..self.frames.len()).map(compute_ratio).collect();
        let max_ratio = NOISY_FRAME_RATIO * compute_median(&mut ratios.clone()) as f32;
        let mut sums = vec![[0.0; 2]; self.analysis.sigma_factors.len()];
        for frame_index in (0..ratios.len()).filter(|&index| ratios[index] <= max_ratio) {
            sums.iter_mut()
                .zip(list_variances(frame_index))
                .for_each(|(sum, pair)| *sum = add_variances(*sum, pair));
        }
        let SeriesAnalysis { sigma_factors, bias_factors, .. } = &mut self.analysis;
        for factors in bias_factors.iter_mut().chain([sigma_factors]) {
            let voxels = factors.iter_mut().zip(&sums).filter(|(_, [_, sum])| *sum > 0.0);
            for (factor, [given_sum, estimated_sum]) in voxels {
                *factor *= (given_sum / estimated_sum).sqrt() as f32;
            }
        }
    }
}
