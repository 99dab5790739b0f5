//! Quality control of denoising without a ground truth: tests on the removed signal, per-voxel
//! standard errors, and the contrast recovery of synthetic lesions.
//!
//! ```
//! use pgdl::phantom::{Scenario, simulate};
//! use pgdl::{Denoiser, Device, Grid, assess};
//!
//! let (device, grid) = (Device::cpu(), Grid::plane(128, 128));
//! let noisy = simulate(&device, &Scenario::Noise.scene(grid, 1), grid, 0.05, 1)?.noisy;
//! let report = assess::Report::new(&Denoiser::new(&device, Default::default()), &noisy)?;
//! assert!(report.removed.is_some_and(|removed| removed.looks_like_noise()));
//! # Ok::<(), pgdl::Error>(())
//! ```

mod audit;
mod removed;
mod report;
mod residual;
mod series;
mod uncertainty;

use maud::{Html, html};
use serde::Serialize;

pub use self::audit::{ContrastRecovery, LesionAudit};
pub use self::removed::{Removed, Verdict};
pub use self::residual::compute_laplacian;
use self::series::AssessedSeries;
pub use self::series::TemporalSnr;
pub use self::uncertainty::estimate_uncertainty;
use crate::denoise::{FrameAnalysis, FrameInput};
use crate::inference::SliceLayout;
use crate::noise::{Noise, dct};
use crate::report::describe_image;
use crate::{Denoiser, Image, Result};

/// Quality checks on the first frame of an image, which take about 15 times as long as denoising
/// that frame. For a jointly denoised series they take twice as long as its first window.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The noise model that the denoiser estimated for the frame.
    pub noise: Noise,
    /// The tests on the removed signal, which do not use `noise`. `None` if too few voxels changed.
    pub removed: Option<Removed>,
    /// The contrast recovery of synthetic lesions. `None` if the frame has no noise or too few
    /// lesion sites, or if it was denoised jointly.
    pub audit: Option<LesionAudit>,
    /// The temporal SNR of the first window. `None` unless its frames were denoised jointly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temporal_snr: Option<TemporalSnr>,
    #[serde(skip)]
    description: String,
    #[serde(skip)]
    figures: Html,
}

impl Report {
    /// Denoises the first frame of `image` and perturbed copies of it, and runs all checks.
    pub fn new(denoiser: &Denoiser, image: &Image) -> Result<Self> {
        let denoiser = &mut denoiser.with_f32_precision();
        let session = denoiser.start_session(&image.header().without_alpha())?;
        let window = session.iter_windows().next().expect("an image has a frame");
        let frames = session.list_frames(image.samples(), 0, &window);
        let (mut frame, mut standard_errors, audit, summary);
        if let Some(analysis) = denoiser.analyze_window(&session, &window, &frames)? {
            let (series, voxel_count) =
                (AssessedSeries::new(denoiser, &frames, analysis)?, image.grid().voxel_count());
            standard_errors = series.estimate_standard_errors(denoiser)?;
            standard_errors.truncate(voxel_count);
            let denoised = series.denoised[..voxel_count].to_vec();
            frame = AssessedFrame::from_result(
                denoiser,
                frames[0],
                series.analysis.to_frame_analysis(0, frames[0].values),
                denoised,
            );
            (audit, summary) = (None, Some(series.summarize_series(image)));
        } else {
            frame = AssessedFrame::new(denoiser, frames[0])?;
            standard_errors = frame.estimate_standard_errors()?;
            (audit, summary) = (frame.run_lesion_audit()?, None);
        }
        let (temporal_snr, series_figures) = summary.unzip();
        let laplacian = residual::compute_frame_laplacian(&frame.denoised, image)?;
        if frame.analysis.noise.phase.is_some() {
            // Unwrap the denoised phase relative to the input, so that crossing the wrap point does
            // not count as a change of one period.
            for (denoised, &input) in frame.denoised.iter_mut().zip(frame.input) {
                if *denoised != input && input.is_finite() {
                    *denoised = input + frame.analysis.noise.compute_difference(*denoised, input);
                }
            }
        }
        let is_invalid = &frame.analysis.invalid_mask.is_invalid;
        Ok(Self {
            removed: Removed::measure_frame(
                frame.input,
                &frame.denoised,
                image.grid(),
                frame.slice_layout,
                |index| !is_invalid[index],
            ),
            audit,
            temporal_snr,
            description: describe_image(image),
            figures: html! {
                (report::render_figures(&frame, &standard_errors, &laplacian, image))
                @if let Some(figures) = series_figures { (figures) }
            },
            noise: frame.analysis.noise,
        })
    }
}

/// An input frame and its denoised result. Perturbed copies of `input` reuse its `analysis`, so
/// that they are denoised with the same noise model.
struct AssessedFrame<'a> {
    denoiser: &'a mut Denoiser,
    slice_layout: SliceLayout,
    input: &'a [f32],
    analysis: FrameAnalysis,
    denoised: Vec<f32>,
    /// The noise standard deviation (sigma) of each voxel; 0 for invalid voxels.
    noise_map: Vec<f32>,
}

impl<'a> AssessedFrame<'a> {
    /// Analyzes and denoises `input`.
    fn new(denoiser: &'a mut Denoiser, input: FrameInput<'a>) -> Result<Self> {
        pgdl_core::ensure_memory(10 * size_of_val(input.values))?;
        let analysis = denoiser.analyze_frame(input, denoiser.get_analysis_options())?;
        let mut frame = Self::from_result(denoiser, input, analysis, Vec::new());
        frame.denoised = frame.denoise_values(input.values)?;
        Ok(frame)
    }

    fn from_result(
        denoiser: &'a mut Denoiser,
        FrameInput { values, slice_layout, .. }: FrameInput<'a>,
        analysis: FrameAnalysis,
        denoised: Vec<f32>,
    ) -> Self {
        let noise_map = analysis.compute_noise_map(values);
        Self { denoiser, slice_layout, input: values, analysis, denoised, noise_map }
    }

    /// Denoises `values` with the noise model of the unperturbed input.
    fn denoise_values(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        let mut denoised = vec![0.0; values.len()];
        self.denoiser
            .denoise_frame(values, &self.analysis, self.slice_layout, &mut denoised, |_| ())
            .map(|()| denoised)
    }

    /// Returns the input plus `compute_perturbation(index)`, in units of each voxel's sigma.
    fn perturb_input(&self, compute_perturbation: impl Fn(usize) -> f32) -> Vec<f32> {
        let voxels = self.input.iter().zip(&self.noise_map).enumerate();
        voxels.map(|(index, (value, sigma))| value + sigma * compute_perturbation(index)).collect()
    }

    /// Computes `(values - denoised) / sigma` for each voxel, and 0 where sigma is 0.
    fn compute_normalized_difference(&self, mut values: Vec<f32>) -> Vec<f32> {
        for ((value, denoised), &sigma) in
            values.iter_mut().zip(&self.denoised).zip(&self.noise_map)
        {
            let difference = self.analysis.noise.compute_difference(*value, *denoised);
            *value = if sigma > 0.0 { difference / sigma } else { 0.0 };
        }
        values
    }

    /// Smooths `values` with a Gaussian of standard deviation `filter_sigma`, in voxels. In a stack
    /// of 2D slices, each slice is filtered separately.
    fn apply_gaussian_filter(&self, mut values: Vec<f32>, filter_sigma: f64) -> Vec<f32> {
        let spatial_axes = self.slice_layout.spatial_axes();
        dct::apply_gaussian_filter(&mut values, self.analysis.grid, spatial_axes, filter_sigma);
        values
    }
}
