//! Quality control of the frames of a series that are denoised jointly.

use maud::{Html, html};
use pgdl_image::statistics::compute_median;
use serde::Serialize;

use super::uncertainty::{DETAIL_WINDOW_SIGMA, PROBE_AMPLITUDE};
use crate::denoise::{FrameInput, RETAINED_NOISE_FRACTION, SeriesAnalysis};
use crate::noise::dct;
use crate::report::{ColorScale, LineChart, OrthogonalViews};
use crate::{Denoiser, Image, Result};

/// The temporal signal-to-noise ratio (SNR) of a series: each voxel's mean over its standard
/// deviation, as the median over the voxels that are brighter than the average.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TemporalSnr {
    /// The number of frames that were measured.
    pub frame_count: usize,
    /// The ratio of the input.
    pub input: f64,
    /// The ratio of the result.
    pub denoised: f64,
}

/// The frames of a window and their jointly denoised result.
pub(super) struct AssessedSeries<'a> {
    frames: &'a [FrameInput<'a>],
    pub analysis: SeriesAnalysis,
    /// The samples of all frames, as are `noise_maps`.
    pub denoised: Vec<f32>,
    noise_maps: Vec<f32>,
}

/// Computes the mean and the temporal SNR of each voxel of `frames`.
fn compute_temporal_snr(frames: &[&[f32]]) -> (Vec<f32>, Vec<f32>) {
    let measure_voxel = |voxel: usize| {
        let values = frames.iter().map(|frame| f64::from(frame[voxel]));
        let mean = values.clone().sum::<f64>() / frames.len() as f64;
        let variance = values.map(|x| (x - mean).powi(2)).sum::<f64>() / (frames.len() - 1) as f64;
        (mean as f32, if variance > 0.0 { (mean / variance.sqrt()) as f32 } else { f32::NAN })
    };
    (0..frames[0].len()).map(measure_voxel).unzip()
}

impl<'a> AssessedSeries<'a> {
    pub fn new(
        denoiser: &mut Denoiser,
        frames: &'a [FrameInput<'a>],
        analysis: SeriesAnalysis,
    ) -> Result<Self> {
        pgdl_core::ensure_memory(5 * frames.len() * size_of_val(frames[0].values))?;
        let compute_noise_map = |(index, frame): (usize, &FrameInput)| {
            analysis.to_frame_analysis(index, frame.values).compute_noise_map(frame.values)
        };
        let noise_maps = frames.iter().enumerate().flat_map(compute_noise_map).collect();
        let denoised = denoiser.denoise_series(frames, &analysis, &mut |_| ())?;
        Ok(Self { frames, analysis, denoised, noise_maps })
    }

    /// Estimates the standard error of each sample from the response to one probe, as for a single
    /// frame. The covariance of probe and response is averaged over the frames.
    pub fn estimate_standard_errors(&self, denoiser: &mut Denoiser) -> Result<Vec<f32>> {
        let (layout, voxel_count) = (self.analysis.slice_layout, self.frames[0].values.len());
        let sample_probe =
            |index: usize| self.analysis.noise.sample_unit_noise(layout.image_grid(), index as u32);
        let apply_window = |values: &mut [f32]| {
            dct::apply_gaussian_filter(
                values,
                layout.image_grid(),
                layout.spatial_axes(),
                DETAIL_WINDOW_SIGMA,
            )
        };
        let probes = (0..self.frames.len()).flat_map(sample_probe).zip(&self.noise_maps);
        let inputs = self.frames.iter().flat_map(|frame| frame.values).zip(probes);
        let perturbed: Vec<f32> =
            inputs.map(|(value, (probe, sigma))| value + PROBE_AMPLITUDE * sigma * probe).collect();
        let frames = self.frames.iter().zip(perturbed.chunks(voxel_count));
        let frames: Vec<FrameInput> =
            frames.map(|(&frame, values)| FrameInput { values, ..frame }).collect();
        let mut responses = denoiser.denoise_series(&frames, &self.analysis, &mut |_| ())?;
        for ((response, denoised), &sigma) in
            responses.iter_mut().zip(&self.denoised).zip(&self.noise_maps)
        {
            *response =
                if sigma > 0.0 { (*response - denoised) / (PROBE_AMPLITUDE * sigma) } else { 0.0 };
        }
        let mut covariances = vec![0.0; voxel_count];
        for (index, frame) in responses.chunks(voxel_count).enumerate() {
            for ((sum, response), probe) in
                covariances.iter_mut().zip(frame).zip(sample_probe(index))
            {
                *sum += response * probe / frames.len() as f32;
            }
        }
        apply_window(&mut covariances);
        // The retained noise adds its fraction to the covariance, but only its square to the error.
        let excess = RETAINED_NOISE_FRACTION * (1.0 - RETAINED_NOISE_FRACTION);
        for (frame, sigmas) in
            responses.chunks_mut(voxel_count).zip(self.noise_maps.chunks(voxel_count))
        {
            frame.iter_mut().for_each(|response| *response *= *response);
            apply_window(frame);
            for ((error, covariance), &sigma) in frame.iter_mut().zip(&covariances).zip(sigmas) {
                let variance =
                    error.max(covariance - excess).clamp(RETAINED_NOISE_FRACTION.powi(2), 1.0);
                *error = if sigma > 0.0 { variance.sqrt() * sigma } else { f32::NAN };
            }
        }
        Ok(responses)
    }

    /// Measures the temporal SNR, and renders its maps, the noise map and the residual over time.
    pub fn summarize_series(&self, image: &Image) -> (TemporalSnr, Html) {
        let (frame_count, voxel_count) = (self.frames.len(), self.frames[0].values.len());
        let inputs: Vec<&[f32]> = self.frames.iter().map(|frame| frame.values).collect();
        let (means, input_snr) = compute_temporal_snr(&inputs);
        let (_, denoised_snr) =
            compute_temporal_snr(&self.denoised.chunks(voxel_count).collect::<Vec<_>>());
        let is_measured =
            |voxel: usize| input_snr[voxel].is_finite() && denoised_snr[voxel].is_finite();
        let measured = (0..voxel_count).filter(|&voxel| is_measured(voxel));
        let average = measured.clone().map(|voxel| f64::from(means[voxel])).sum::<f64>()
            / measured.clone().count() as f64;
        let foreground = measured.filter(|&voxel| f64::from(means[voxel]) >= average);
        let [input, denoised] = [&input_snr, &denoised_snr].map(|ratios| {
            compute_median(&mut foreground.clone().map(|voxel| ratios[voxel]).collect::<Vec<_>>())
        });

        let (mut residual_means, mut residual_rms, mut sigmas) =
            (Vec::new(), Vec::new(), vec![0.0f32; voxel_count]);
        for (index, input) in inputs.iter().enumerate() {
            let [denoised, noise_map] = [&self.denoised, &self.noise_maps]
                .map(|samples| &samples[index * voxel_count..][..voxel_count]);
            sigmas
                .iter_mut()
                .zip(noise_map)
                .for_each(|(sum, sigma)| *sum += sigma / frame_count as f32);
            let voxels = (0..voxel_count).filter(|&voxel| noise_map[voxel] > 0.0);
            let residuals =
                voxels.map(|voxel| f64::from((input[voxel] - denoised[voxel]) / noise_map[voxel]));
            let count = residuals.clone().count() as f64;
            residual_means.push((index as f64, residuals.clone().sum::<f64>() / count));
            residual_rms
                .push((index as f64, (residuals.map(|x| x * x).sum::<f64>() / count).sqrt()));
        }
        let chart = LineChart {
            axis_titles: ["Frame", "Removed signal / sigma"],
            series: vec![("RMS".into(), residual_rms), ("Mean".into(), residual_means)],
        };
        let views = OrthogonalViews::new(image.grid(), image.spacing(), is_measured)
            .with_orientation(image.header());
        let snr_scale = ColorScale::new_viridis(0.0, views.compute_magnitude_limit(&denoised_snr));
        let rows = [
            ("Input tSNR", snr_scale, &input_snr[..]),
            ("Denoised tSNR", snr_scale, &denoised_snr),
            (
                "Noise sigma",
                ColorScale::new_viridis(0.0, views.compute_magnitude_limit(&sigmas)),
                &sigmas,
            ),
        ];
        let caption = "Temporal SNR (tSNR) is each voxel's mean over its standard deviation. That includes \
                       true changes, such as diffusion contrast, which denoising does not remove.";
        let html = html! {
            h2 { "Series" }
            p {
                (frame_count) " frames were denoised jointly. The median temporal SNR of the brighter voxels went from "
                (format!("{input:.1} to {denoised:.1}."))
            }
            (views.render_figure(&rows, caption))
            h2 { "Removed signal over time" }
            p {
                "The root mean square (RMS) should be at most about 1 in every frame. The mean should be \
                 near 0, or positive where a magnitude bias was removed."
            }
            (chart.render_html())
        };
        (TemporalSnr { frame_count, input, denoised }, html)
    }
}
