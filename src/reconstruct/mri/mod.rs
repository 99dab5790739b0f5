//! MRI with one or several coils (SENSE), from Cartesian or non-Cartesian k-space.
//!
//! The image's low-resolution phase is estimated once and absorbed into the coil maps. The unknown
//! image is then nearly real: its real part resembles the network's training data, and its
//! imaginary part is close to 0.

mod acquisition;
mod axes;
mod coils;
mod encoding;
mod espirit;
mod nufft;
mod sense;
mod simulation;
mod spikes;
mod trajectory;

use std::sync::Arc;

use num_complex::Complex32;
use pgdl_core::ensure;
use serde_json::{Value, json};

use self::acquisition::Acquisition;
use self::encoding::Encoding;
pub use self::simulation::{MriAcquisition, simulate_kspace};
pub use self::trajectory::Trajectory;
use super::Problem;
use crate::error::ReconstructError;
use crate::graph::Fft;
use crate::io::{ComplexImage, Header};
use crate::{Grid, Result};

impl Problem<'_> {
    /// Creates a Cartesian MRI problem, whose output is the magnitude image. `kspace` is the
    /// orthonormal FFT of the image, with zeros at unsampled positions.
    ///
    /// `maps` are the coil sensitivities, with the shape of `kspace`. The coil axis is the one named as
    /// the channel axis, or else the one along which `maps` varies fastest. Without `maps`, they are
    /// estimated from the center of k-space.
    pub fn mri(kspace: &ComplexImage, maps: Option<&ComplexImage>) -> Result<Self> {
        let settings = validate_arrays(kspace, maps)?;
        let (header, kspace, maps) = axes::resolve_kspace_axes(kspace, maps)?;
        let grid = header.grid();
        validate_grid(grid)?;
        Ok(Self::from_kspace(header, settings, Encoding { grid, nufft: None }, kspace, maps))
    }

    /// Creates an MRI problem for samples along `trajectory`. `kspace` has the shape of those samples,
    /// and optionally a first or last axis of coils. `maps` have the shape `(coils, [z,] y, x)` or its
    /// reverse, and are estimated if they are `None`.
    pub fn mri_non_cartesian(
        kspace: &ComplexImage,
        trajectory: &Trajectory,
        maps: Option<&ComplexImage>,
    ) -> Result<Self> {
        let mut settings = validate_arrays(kspace, maps)?;
        let (grid, nufft) = (trajectory.get_grid(), trajectory.build_nufft());
        settings["trajectory"] =
            pgdl_image::compute_checksum([nufft.frequencies.as_flattened()]).into();
        let samples = trajectory.arrange_kspace(kspace, &nufft)?;
        let coil_count = samples.len() / nufft.sample_grid.voxel_count();
        let maps = maps.map(|maps| trajectory.arrange_maps(maps, coil_count)).transpose()?;
        let header = trajectory.build_image_header()?;
        Ok(Self::from_kspace(
            header,
            settings,
            Encoding { grid, nufft: Some(Arc::new(nufft)) },
            samples,
            maps,
        ))
    }

    /// `kspace` and `maps` are ordered by frame, and then by coil.
    fn from_kspace(
        header: Header,
        settings: Value,
        encoding: Encoding,
        kspace: Vec<Complex32>,
        maps: Option<Vec<Complex32>>,
    ) -> Self {
        let frame_count = header.frame_count();
        let build_frame = Box::new(move |device: &_, frame_index: usize, sigma| {
            let get_range = |length: usize| {
                frame_index * length / frame_count..(frame_index + 1) * length / frame_count
            };
            let acquisition = Acquisition::new(encoding.clone(), &kspace[get_range(kspace.len())]);
            let maps = maps.as_ref().map(|maps| &maps[get_range(maps.len())]);
            acquisition
                .ok_or(ReconstructError::EmptyKspaceFrame { frame_index })?
                .into_problem(device, maps, sigma)
        });
        Self { header, source: None, operator_name: "mri", settings, build_frame }
    }
}

fn validate_grid(grid: Grid) -> Result<()> {
    let max_length = Fft::MAX_LENGTH;
    ensure!(
        grid.sizes().iter().all(|&size| size <= max_length),
        ReconstructError::AxisTooLong { grid, max_length }
    );
    Ok(())
}

/// Checks the values of `kspace` and `maps`, and returns the settings for the history.
fn validate_arrays(kspace: &ComplexImage, maps: Option<&ComplexImage>) -> Result<Value> {
    for (array_name, array) in
        [("k-space", kspace)].into_iter().chain(maps.map(|maps| ("sensitivity map", maps)))
    {
        ensure!(
            array.iter_samples().all(|sample| sample.is_finite()),
            ReconstructError::NonFiniteArray { array_name }
        );
        ensure!(
            array.iter_samples().any(|sample| sample != Complex32::ZERO),
            ReconstructError::AllZeroArray { array_name }
        );
    }
    ensure!(
        kspace.imaginary().iter().any(|&value| value != 0.0),
        ReconstructError::RealValuedKspace
    );
    Ok(json!({ "maps": maps.map(ComplexImage::compute_checksum) }))
}
