//! Deconvolution with a known point-spread function.
//!
//! The margin outside the field of view is part of the unknown image, unless the samples indicate a
//! periodic or zero-padded boundary.

mod beads;
mod boundary;
mod defects;
mod objective;
mod operator;
mod psf;
mod wiener;

use serde_json::json;

use self::boundary::BoundaryCondition;
pub use self::objective::Objective;
use self::operator::Convolution;
pub use self::psf::Psf;
use self::wiener::WienerFilter;
use super::data_term::DataTerm;
use super::frame_problem::{FrameProblem, Modality};
use super::operator::run_graph;
use super::schedule::Artifact;
use super::voxel_mask::{interpolate_missing, read_measured_voxels};
use super::voxel_noise::estimate_voxel_noise;
use super::{LinearOperator, Prior, Problem};
use crate::graph::{Graph, Shape, Tensor};
use crate::inference::SliceLayout;
use crate::{Device, Image, Result};

/// The margins omit this fraction of the PSF on each side. It wraps around to the opposite margin,
/// whose voxels are as unknown as those that it replaces.
const MAX_WRAPPED_FRACTION: f64 = 0.003;

impl<'a> Problem<'a> {
    /// Creates the problem of deconvolving `image` with `psf`.
    ///
    /// Non-finite and hot voxels are treated as missing. Hot voxels are copied to the output.
    pub fn deblur(image: &'a Image, psf: &Psf) -> Result<Self> {
        image.header().validate_not_indexed()?;
        let settings = match psf {
            Psf::Sampled(psf) => json!({ "psf": psf.compute_checksum() }),
            Psf::Gaussian(fwhm) => json!({ "fwhm": fwhm }),
            Psf::Optical(objective) => json!({ "objective": objective }),
        };
        let (kernel, grid) = (psf.build_kernel(image.header())?, image.grid());
        let margins = [0, 1, 2].map(|axis| {
            kernel
                .compute_margins(axis, MAX_WRAPPED_FRACTION)
                .map(|margin| margin.min(grid.sizes()[axis].max(8)))
        });
        let build_frame = Box::new(move |device: &_, frame_index, sigma| {
            let (mut data, hot_voxel_indices) = read_measured_voxels(image, frame_index, None)?;
            let layout = SliceLayout::from_header(image.header());
            let (noise, photon_noise) =
                estimate_voxel_noise(device, &mut data, layout, sigma, true)?;
            defects::remove_stuck_lines(&mut data, grid);
            let mut blurred = interpolate_missing(&data, grid);
            let boundary_conditions = [0, 1, 2]
                .map(|axis| BoundaryCondition::detect_from_values(&blurred, grid, &kernel, axis));
            let convolution =
                Convolution::new(device, grid, &kernel, margins, &boundary_conditions)?;
            if defects::remove_outliers(device, &mut data, &blurred, &convolution)? {
                blurred = interpolate_missing(&data, grid);
            }
            data.saturation_mask = defects::find_saturated_voxels(&data);
            let mut wiener_filter =
                WienerFilter::fit_to_image(device, &convolution, &blurred, &noise)?;
            data.correlation = wiener_filter.correlation.take();
            // A PSF that mixes the slices needs a prior that couples them, however thick they are.
            let prior = Prior {
                is_nonnegative: data.is_nonnegative(grid),
                slice_layout: kernel.grid.sizes().contains(&1).then_some(layout),
                photon_noise,
            };
            let cg_step_count = select_step_count(&data, &convolution, noise.is_white());
            let modality = Deconvolution {
                convolution,
                wiener_filter,
                boundary_conditions,
                hot_voxel_indices,
                is_noise_white: noise.is_white(),
                cg_step_count,
            };
            Ok(FrameProblem { modality: Box::new(modality), data, prior })
        });
        Ok(Self {
            header: image.header().without_alpha(),
            source: Some(image),
            operator_name: "deblur",
            settings,
            build_frame,
        })
    }
}

/// Selects the number of conjugate-gradient steps. The preconditioner is exact for white noise on the
/// whole periodic grid, and worsens with the number of unknown voxels per measured one.
fn select_step_count(data: &DataTerm, convolution: &Convolution, is_noise_white: bool) -> usize {
    const SATURATED_STEP_COUNT: usize = 8;
    const MAX_STEP_COUNT: usize = 16;
    let ratio = convolution.grid.voxel_count() as f64 / data.count_measurements() as f64;
    let min_count = if data.saturation_mask.is_some() { SATURATED_STEP_COUNT } else { 3 };
    match is_noise_white && data.saturation_mask.is_none() && ratio < 1.5 {
        true => 1,
        false => ((3.0 * ratio - 1.5) as usize).clamp(min_count, MAX_STEP_COUNT),
    }
}

/// Convolves each frame of `image` with `psf`, using symmetric padding. Returns the blurred image
/// and the normalized kernel.
pub fn convolve_with_psf(image: &Image, psf: &Psf) -> Result<(Image, Image)> {
    let (kernel, device) = (psf.build_kernel(image.header())?, Device::cpu());
    let margins = [0, 1, 2].map(|axis| kernel.compute_margins(axis, 0.0));
    let boundary_conditions = [const { BoundaryCondition::Unconstrained }; 3];
    let convolution =
        Convolution::new(&device, image.grid(), &kernel, margins, &boundary_conditions)?;
    let mut samples = Vec::new();
    for frame in image.frames() {
        let finite_frame: Vec<f32> =
            frame.iter().map(|&value| if value.is_finite() { value } else { 0.0 }).collect();
        let padded = convolution.pad_symmetric(&finite_frame, convolution.grid);
        let blurred =
            run_graph(&device, convolution.get_image_shape(), &padded, |graph, image| {
                convolution.add_forward(graph, image)
            })?;
        let pairs = blurred.into_iter().zip(frame);
        samples.extend(pairs.map(|(value, original)| value * f32::from(original.is_finite())));
    }
    Ok((image.with_samples(samples)?, Image::new(kernel.grid, kernel.weights)?))
}

struct Deconvolution {
    convolution: Convolution,
    wiener_filter: WienerFilter,
    boundary_conditions: [BoundaryCondition; 3],
    hot_voxel_indices: Vec<usize>,
    is_noise_white: bool,
    cg_step_count: usize,
}

impl LinearOperator for Deconvolution {
    fn image_shape(&self) -> Shape {
        self.convolution.get_image_shape()
    }

    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        self.convolution.add_forward(graph, image)
    }

    fn add_preconditioner(&self, graph: &mut Graph, image: Tensor, damping: Tensor) -> Tensor {
        self.convolution.add_preconditioner(graph, image, damping)
    }

    fn add_null_space_part(&self, _graph: &mut Graph, _image: Tensor) -> Option<Tensor> {
        None
    }

    /// Returns a little more than the gain at the cutoff, where the image sinks into the noise.
    fn typical_eigenvalue(&self) -> f64 {
        self.wiener_filter.cutoff_gain.powf(0.75)
    }

    fn cg_step_count(&self) -> usize {
        self.cg_step_count
    }
}

impl Modality for Deconvolution {
    fn reconstruct_direct(
        &self,
        device: &Device,
        data: &DataTerm,
        strength: f64,
    ) -> Result<Vec<f32>> {
        let grid = self.convolution.output_grid;
        let mut blurred = interpolate_missing(data, grid);
        for (axis, boundary_condition) in self.boundary_conditions.iter().enumerate() {
            if let BoundaryCondition::ZeroPadded(gains) = boundary_condition {
                grid.iter_positions()
                    .zip(&mut blurred)
                    .for_each(|(position, value)| *value /= gains[position[axis]]);
            }
        }
        self.wiener_filter.deconvolve_image(device, &self.convolution, &blurred, strength)
    }

    fn extract_output_image(&self, image: &[f32]) -> Vec<f32> {
        self.convolution.crop_margins(image)
    }

    fn compute_measured_fraction(&self, _data: &DataTerm) -> f64 {
        self.wiener_filter.passed_fraction
    }

    fn get_artifact(&self) -> Artifact {
        Artifact::Blur { is_noise_white: self.is_noise_white }
    }

    fn passthrough_indices(&self) -> &[usize] {
        &self.hot_voxel_indices
    }

    fn describe_mismatch(&self) -> &'static str {
        "the image has detail that this PSF would have removed, so the PSF is probably too wide"
    }
}
