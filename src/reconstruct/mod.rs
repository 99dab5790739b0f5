//! Linear inverse problems: inpainting, deconvolution, undersampled MRI and sparse-view CT.
//!
//! A problem consists of a [`LinearOperator`], a [`DataTerm`] and a [`Prior`]. The default solver is
//! plug-and-play ADMM on the device. It alternates a data-consistency step, solved by conjugate
//! gradients, with a denoising step whose sigma decreases, and validates its estimate against the
//! classical method on held-out measurements.
//!
//! ```
//! use pgdl::analysis::metrics;
//! use pgdl::phantom::{Scenario, simulate};
//! use pgdl::reconstruct::{Angles, Problem, Scanner, project, within_circle};
//! use pgdl::{Device, Grid};
//!
//! let (device, grid) = (Device::cpu(), Grid::plane(96, 96));
//! let phantom = simulate(&device, &Scenario::Geometry.scene(grid, 1), grid, 0.0, 1)?;
//! let truth = within_circle(&phantom.clean)?;
//! let sinogram = project(&device, &truth, &Angles::even(30))?;
//! let problem = Problem::ct(&sinogram, &Scanner::default())?;
//! let reconstruction = problem.solve(&device, &Default::default(), |_| ())?;
//! assert!(metrics(&device, &truth, &reconstruction.image, Some(1.0))?.psnr > 35.0);
//! # Ok::<(), pgdl::Error>(())
//! ```

mod conjugate_gradient;
mod ct;
mod data_term;
mod deblur;
mod fit_statistics;
mod fourier;
mod frame_problem;
mod inpaint;
mod measurement;
mod mri;
mod operator;
mod prior;
mod report;
mod schedule;
mod solver;
mod splitting;
#[cfg(test)]
mod tests;
mod validation;
mod voxel_mask;
mod voxel_noise;

use std::sync::Arc;

use pgdl_core::{ensure, ensure_memory};
use serde_json::{Value, json};

pub use self::ct::{
    Angles, Beam, BeamDistances, Scanner, SinogramLayout, project, project_beam, within_circle,
};
pub use self::data_term::DataTerm;
use self::data_term::NoiseCorrelation;
pub use self::deblur::{Objective, Psf, convolve_with_psf};
pub use self::fit_statistics::FitStatistics;
use self::frame_problem::{CustomOperator, FrameProblem};
pub use self::measurement::{MeasurementArray, MeasurementKind, MeasurementOptions};
pub use self::mri::{MriAcquisition, Trajectory, simulate_kspace};
pub use self::operator::{LinearOperator, measure_adjoint_error};
pub use self::prior::Prior;
use self::report::ReconstructionReportData;
use crate::error::{EngineError, GpuError, ReconstructError};
use crate::inference::ModelChoice;
use crate::io::Header;
use crate::noise::validate_sigma;
use crate::{Device, Error, Image, Result};

/// The approximate number of image buffers in the solver. It holds half as many measurement
/// buffers.
const SOLVER_BUFFER_COUNT: usize = 22;

/// The reconstruction algorithm.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    strum::EnumMessage,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReconstructMethod {
    /// Plug-and-play ADMM, with the denoising network as the prior
    #[default]
    Network,
    /// The classical baseline: interpolation, Wiener filter, zero filling or filtered back-projection
    Direct,
}

/// Options of [`reconstruct`]. The defaults need no tuning.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReconstructOptions {
    /// The algorithm. Defaults to [`ReconstructMethod::Network`].
    pub method: ReconstructMethod,
    /// The standard deviation of the measurement noise (of the real and of the imaginary part, for
    /// complex measurements). Estimated if `None`.
    pub sigma: Option<f64>,
    /// The denoising model used as the prior. Defaults to the general model.
    pub model: ModelChoice,
    /// Whether to compute the images that [`Reconstruction::to_html`] needs.
    pub report: bool,
    /// Divides the regularization: above 1 the result is sharper and noisier, and below 1 smoother.
    /// From 0.01 to 100, and 1 by default.
    pub strength: f64,
}

impl Default for ReconstructOptions {
    fn default() -> Self {
        let (method, model) = Default::default();
        Self { method, sigma: None, model, report: false, strength: 1.0 }
    }
}

/// A reconstructed image and its agreement with the measurements.
#[derive(Clone, Debug)]
pub struct Reconstruction {
    /// The reconstructed image, in the units of the measured object.
    pub image: Image,
    /// The residual statistics of each frame.
    pub fit_statistics: Vec<FitStatistics>,
    report_data: Option<ReconstructionReportData>,
}

/// Builds the problem for a frame index and a sigma, which it estimates if that is `None`.
type FrameProblemFactory<'a> = dyn Fn(&Device, usize, Option<f64>) -> Result<FrameProblem> + 'a;

/// An inverse problem: measurements and their forward operator. Each constructor validates that the
/// two are compatible.
pub struct Problem<'a> {
    /// The header of the output image.
    header: Header,
    /// The input image, if the output inherits its alpha channel and its passthrough voxels.
    source: Option<&'a Image>,
    operator_name: &'static str,
    /// The operator's parameters, for the output's history.
    settings: Value,
    build_frame: Box<FrameProblemFactory<'a>>,
}

/// Reconstructs each frame of `problem`. Use [`Problem::solve`] to receive progress too.
pub fn reconstruct(
    device: &Device,
    problem: &Problem,
    options: &ReconstructOptions,
) -> Result<Reconstruction> {
    problem.solve(device, options, |_| ())
}

/// The reconstruction of one frame.
struct FrameResult {
    samples: Vec<f32>,
    fit_statistics: FitStatistics,
    mismatch_cause: &'static str,
    report_data: Option<ReconstructionReportData>,
}

impl Problem<'_> {
    /// Creates the problem of inverting `operator`. The output of a complex image is its magnitude,
    /// and the direct method is Tikhonov regularization.
    pub fn from_operator(
        operator: Arc<dyn LinearOperator>,
        data: DataTerm,
        prior: Prior,
    ) -> Result<Self> {
        let shape = operator.image_shape();
        let (expected, actual) =
            (operator.compute_measurement_shape().element_count(), data.values.len());
        ensure!(
            shape.batch_size == 1 && shape.channel_count <= 2,
            Error::from_parameter("operator", "an image of 1 sample with 1 or 2 channels", shape)
        );
        ensure!(actual == expected, EngineError::ElementCountMismatch { expected, actual });
        ensure!(
            data.count_measurements() > 0,
            ReconstructError::NoMeasuredVoxels { frame_index: 0 }
        );
        let header = Image::new(shape.grid, vec![0.0; shape.voxel_count()])?.header().clone();
        let build_frame = Box::new(move |_: &_, _, sigma: Option<f64>| {
            let mut data = data.clone();
            sigma.inspect(|&sigma| data.set_sigma(sigma));
            Ok(FrameProblem { modality: Box::new(CustomOperator(operator.clone())), data, prior })
        });
        Ok(Self {
            header,
            source: None,
            operator_name: "operator",
            settings: json!({}),
            build_frame,
        })
    }

    /// Returns the header of the output image.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Returns the parameters of the forward operator, including those that were estimated, as the
    /// output's history records them.
    pub fn settings(&self) -> &Value {
        &self.settings
    }

    /// Reconstructs each frame independently, and calls `on_progress` with the completed fraction.
    pub fn solve(
        &self,
        device: &Device,
        options: &ReconstructOptions,
        mut on_progress: impl FnMut(f64),
    ) -> Result<Reconstruction> {
        validate_sigma(options.sigma)?;
        ensure!(
            (0.01..=100.0).contains(&options.strength),
            Error::from_parameter("strength", "0.01 to 100", options.strength)
        );
        let frame_count = self.header.frame_count();
        ensure_memory(4 * (frame_count + SOLVER_BUFFER_COUNT) * self.header.grid().voxel_count())?;
        let (mut samples, mut frames) = (Vec::new(), Vec::new());
        for frame_index in 0..frame_count {
            let report_progress =
                &mut |fraction| on_progress((frame_index as f64 + fraction) / frame_count as f64);
            let mut frame = match self.solve_frame(device, frame_index, options, report_progress) {
                Err(Error::Engine(EngineError::Gpu(error @ GpuError::BufferTooLarge { .. }))) => {
                    log::warn!("{error}; reconstructing on the CPU");
                    self.solve_frame(&device.to_cpu(), frame_index, options, report_progress)?
                }
                result => result?,
            };
            samples.append(&mut frame.samples);
            frames.push(FrameResult { samples: Vec::new(), ..frame });
        }
        ensure!(samples.iter().all(|sample| sample.is_finite()), ReconstructError::OutputOverflow);
        let fit_statistics: Vec<_> = frames.iter().map(|frame| frame.fit_statistics).collect();
        let worst_fit =
            fit_statistics.iter().max_by(|a, b| a.relative_misfit.total_cmp(&b.relative_misfit));
        worst_fit.inspect(|fit| log::info!("{fit}"));
        let find_problem = |frame: &FrameResult| {
            Some((frame.fit_statistics.describe_problem()?, frame.mismatch_cause))
        };
        if options.method == ReconstructMethod::Network
            && let Some((problem, cause)) = frames.iter().find_map(find_problem)
        {
            log::warn!("{problem}: {cause}");
        }
        let mut image = match self.source {
            Some(source) => source.with_samples(samples)?,
            None => Image::from_frames(self.header.clone(), samples)?,
        };
        let mut settings = json!({
            "method": options.method,
            "model": options.model.format_for_history(),
            "sigma": options.sigma,
            "strength": options.strength,
        });
        settings[self.operator_name] = self.settings.clone();
        image.append_history("reconstruct", settings);
        Ok(Reconstruction { image, fit_statistics, report_data: frames.swap_remove(0).report_data })
    }

    fn solve_frame(
        &self,
        device: &Device,
        frame_index: usize,
        options: &ReconstructOptions,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<FrameResult> {
        let problem = (self.build_frame)(device, frame_index, options.sigma)?;
        let result =
            self.solve_frame_problem(device, frame_index, &problem, options, report_progress)?;
        if result.fit_statistics.is_poor()
            && options.method == ReconstructMethod::Network
            && matches!(problem.data.correlation, Some(NoiseCorrelation::Spectrum { .. }))
        {
            // Dense spots can pass for correlated noise. White noise is accepted if it explains the data.
            let problem =
                (self.build_frame)(device, frame_index, Some(result.fit_statistics.sigma))?;
            let other =
                self.solve_frame_problem(device, frame_index, &problem, options, &mut |_| ())?;
            if !other.fit_statistics.is_poor() {
                return Ok(other);
            }
        }
        Ok(result)
    }

    fn solve_frame_problem(
        &self,
        device: &Device,
        frame_index: usize,
        problem: &FrameProblem,
        options: &ReconstructOptions,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<FrameResult> {
        let FrameProblem { modality, data, .. } = problem;
        ensure_memory(
            4 * SOLVER_BUFFER_COUNT
                * (modality.image_shape().element_count() + data.values.len() / 2),
        )?;
        let solution = match options.method {
            ReconstructMethod::Direct => problem.solve_directly(device, options.strength)?,
            ReconstructMethod::Network => solver::solve(device, problem, options, report_progress)?,
        };
        let extract_output = |image: &[f32]| -> Vec<f32> {
            modality
                .extract_output_image(image)
                .into_iter()
                .map(|value| value * data.scale as f32)
                .collect()
        };
        let mut samples = extract_output(&solution.image);
        if let Some(source) = self.source {
            let source_frame = source.get_broadcast_frame(frame_index);
            modality
                .passthrough_indices()
                .iter()
                .for_each(|&index| samples[index] = source_frame[index]);
        }
        let fit_statistics = FitStatistics::new(&solution, data);
        let mut report_data = None;
        if options.report && frame_index == 0 {
            let [direct_image, residual_image] =
                [data, &DataTerm { values: solution.residual, ..data.clone() }].map(|data| {
                    modality
                        .reconstruct_direct(device, data, options.strength)
                        .map(|image| extract_output(&image))
                });
            let (direct_image, residual_image) = (direct_image?, residual_image?);
            report_data = Some(ReconstructionReportData {
                operator_name: self.operator_name,
                direct_image,
                residual_image,
            });
        }
        Ok(FrameResult {
            samples,
            fit_statistics,
            mismatch_cause: modality.describe_mismatch(),
            report_data,
        })
    }
}
