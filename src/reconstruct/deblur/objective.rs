//! The PSF of a microscope, from scalar diffraction theory.

use std::f64::consts::TAU;

use num_complex::Complex64;
use pgdl_core::{ensure, ensure_memory};
use rayon::prelude::*;

use crate::error::ReconstructError;
use crate::io::Header;
use crate::{Error, Grid, Result};

/// The radial profile has this many samples per voxel, and a voxel is integrated on as many per axis.
const OVERSAMPLING: usize = 4;
/// The PSF covers the cone of light and, in focus, this many wavelengths over the aperture.
const FOCAL_RADIUS: f64 = 8.0;
/// Limits the radius of the PSF along each axis, in voxels.
const MAX_RADIUS: usize = 128;

/// An objective without aberrations, in a specimen that matches its immersion medium.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Objective {
    /// The numerical aperture, which is below the immersion index.
    pub numerical_aperture: f64,
    /// The emission wavelength in vacuum, in nanometers.
    pub wavelength: f64,
    /// The refractive index of the immersion medium: 1 for air, 1.33 for water, 1.515 for oil.
    pub immersion_index: f64,
    /// Whether the widefield PSF is squared, as by a confocal microscope with a small pinhole.
    pub is_confocal: bool,
    /// The voxel size in micrometers: one for all axes, or one each for x, y and z. If it is empty, the
    /// image's is used.
    pub voxel_size: Vec<f64>,
}

impl Objective {
    fn validate_fields(&self) -> Result<()> {
        let Self { numerical_aperture, wavelength, immersion_index, .. } = *self;
        ensure!(
            (1.0..=2.0).contains(&immersion_index),
            Error::from_parameter("immersion_index", "1 to 2", immersion_index)
        );
        ensure!(
            (0.01..immersion_index).contains(&numerical_aperture),
            Error::from_parameter(
                "na",
                format!("0.01 to below the immersion index {immersion_index}"),
                numerical_aperture
            )
        );
        ensure!(
            (100.0..=3000.0).contains(&wavelength),
            Error::from_parameter("wavelength", "100 to 3000 nanometers", wavelength)
        );
        Ok(())
    }

    /// Samples the unnormalized PSF, the squared magnitude of Debye's integral, for an image with
    /// `header`. Its optical axis is z.
    pub(super) fn sample_psf(&self, header: &Header) -> Result<(Vec<f64>, Grid)> {
        self.validate_fields()?;
        let (sizes, geometry) = (header.grid().sizes(), header.geometry());
        let axis_count = header.grid().dimension_count();
        ensure!(
            [0, 1, axis_count].contains(&self.voxel_size.len())
                && self.voxel_size.iter().all(|size| (1e-6..1e6).contains(size)),
            Error::from_parameter(
                "voxel_size",
                format!("1 or {axis_count} positive lengths"),
                format!("{:?}", self.voxel_size)
            )
        );
        let get_spacing = |axis: usize| {
            let size = self.voxel_size.iter().copied().cycle().nth(axis);
            let size =
                size.or(geometry.get_voxel_size_micrometers(axis)).filter(|size| size.is_normal());
            size.map(f64::abs)
                .or((axis == 2 && sizes[2] == 1).then_some(1.0))
                .ok_or(ReconstructError::MissingVoxelSize { axis: ['x', 'y', 'z'][axis] })
        };
        let spacing = [get_spacing(0)?, get_spacing(1)?, get_spacing(2)?];
        let (wavelength, half_angle) =
            (self.wavelength / 1000.0, (self.numerical_aperture / self.immersion_index).asin());
        let (wavenumber, focal_radius) = (
            TAU * self.immersion_index / wavelength,
            FOCAL_RADIUS * wavelength / self.numerical_aperture,
        );
        let z_radius = (sizes[2] - 1).min(MAX_RADIUS);
        let radius = focal_radius + z_radius as f64 * spacing[2] * half_angle.tan();
        let [x_radius, y_radius] = [0, 1].map(|axis| {
            ((radius / spacing[axis]).ceil() as usize).min(sizes[axis] / 2).min(MAX_RADIUS)
        });
        let grid = Grid::from([x_radius, y_radius, z_radius].map(|radius| 2 * radius + 1));
        ensure_memory(12 * grid.voxel_count())?;

        let max_radius =
            ((x_radius + 1) as f64 * spacing[0]).hypot((y_radius + 1) as f64 * spacing[1]);
        let step = (spacing[0].min(spacing[1]).min(wavelength / self.numerical_aperture / 2.0)
            / OVERSAMPLING as f64)
            .max(max_radius / 4096.0);
        // The midpoint rule needs a few nodes per radian of phase.
        let max_phase = wavenumber
            * (max_radius * half_angle.sin()
                + z_radius as f64 * spacing[2] * (1.0 - half_angle.cos()));
        let node_count = (max_phase as usize).clamp(64, 4096);
        let angles: Vec<f64> = (0..node_count)
            .map(|node| (node as f64 + 0.5) * half_angle / node_count as f64)
            .collect();
        let compute_amplitudes = |index: usize| -> Vec<f64> {
            let compute_term = |angle: &f64| {
                angle.cos().sqrt()
                    * angle.sin()
                    * libm::j0(wavenumber * index as f64 * step * angle.sin())
            };
            angles.iter().map(compute_term).collect()
        };
        let amplitudes: Vec<_> =
            (0..(max_radius / step) as usize + 2).into_par_iter().map(compute_amplitudes).collect();
        let sample_plane = |distance: usize| -> Vec<f64> {
            let phasors: Vec<_> = angles
                .iter()
                .map(|angle| {
                    Complex64::cis(wavenumber * distance as f64 * spacing[2] * angle.cos())
                })
                .collect();
            let compute_intensity = |terms: &Vec<f64>| {
                let intensity = phasors
                    .iter()
                    .zip(terms)
                    .map(|(phasor, term)| phasor * term)
                    .sum::<Complex64>()
                    .norm_sqr();
                if self.is_confocal { intensity * intensity } else { intensity }
            };
            let profile: Vec<f64> = amplitudes.iter().map(compute_intensity).collect();
            let integrate_voxel = |[x, y, _]: [usize; 3]| {
                let sample_profile = |[i, j, _]: [usize; 3]| {
                    let [dx, dy] =
                        [(x as f64 - x_radius as f64, i), (y as f64 - y_radius as f64, j)].map(
                            |(offset, index)| {
                                offset + (index as f64 + 0.5) / OVERSAMPLING as f64 - 0.5
                            },
                        );
                    let position =
                        ((dx * spacing[0]).powi(2) + (dy * spacing[1]).powi(2)).sqrt() / step;
                    let index = position as usize;
                    profile[index]
                        + (position - index as f64) * (profile[index + 1] - profile[index])
                };
                Grid::plane(OVERSAMPLING, OVERSAMPLING).iter_positions().map(sample_profile).sum()
            };
            Grid { depth: 1, ..grid }.iter_positions().map(integrate_voxel).collect()
        };
        let planes: Vec<_> = (0..=z_radius).into_par_iter().map(sample_plane).collect();
        Ok(((0..grid.depth).flat_map(|z| &planes[z.abs_diff(z_radius)]).copied().collect(), grid))
    }
}
