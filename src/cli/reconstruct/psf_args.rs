//! The options of `pgdl reconstruct deblur` that describe the point-spread function.

use std::path::PathBuf;

use crate::cli::value_parsers::{parse_non_negative, parse_positive};
use crate::reconstruct::{Objective, Psf};
use crate::{Result, io};

#[derive(clap::Args)]
#[command(about = None, long_about = None, group = clap::ArgGroup::new("source").required(true))]
pub struct PsfArgs {
    /// Centered point spread function, or an image of beads, with the input's voxel size
    #[arg(long, value_name = "FILE", group = "source")]
    pub psf: Option<PathBuf>,
    /// Full width at half maximum of a Gaussian PSF, or one each for x, y and z; in the image's
    /// length unit, or in voxels if it has none
    #[arg(long, group = "source", value_delimiter = ',', value_parser = parse_non_negative, allow_negative_numbers = true)]
    fwhm: Vec<f64>,
    /// Numerical aperture of a microscope's objective
    #[arg(long, group = "source", requires_all = ["wavelength", "immersion_index"], value_parser = parse_positive, allow_negative_numbers = true)]
    na: Option<f64>,
    /// Emission wavelength in nanometers
    #[arg(long, value_name = "NM", requires = "na", conflicts_with_all = ["psf", "fwhm"], value_parser = parse_positive, allow_negative_numbers = true)]
    wavelength: Option<f64>,
    /// Refractive index of the immersion medium: 1 for air, 1.33 for water, 1.515 for oil
    #[arg(long, value_name = "INDEX", requires = "na", conflicts_with_all = ["psf", "fwhm"], value_parser = parse_positive, allow_negative_numbers = true)]
    immersion_index: Option<f64>,
    /// Use the PSF of a confocal microscope with a small pinhole, instead of a widefield one
    #[arg(long, requires = "na", conflicts_with_all = ["psf", "fwhm"])]
    confocal: bool,
    /// Voxel size in micrometers, or one each for x, y and z [default: the input's]
    #[arg(long, value_name = "UM", requires = "na", conflicts_with_all = ["psf", "fwhm"], value_delimiter = ',', value_parser = parse_positive, allow_negative_numbers = true)]
    voxel_size: Vec<f64>,
}

impl PsfArgs {
    pub fn read_psf(&self) -> Result<Psf> {
        Ok(match *self {
            Self { psf: Some(ref path), .. } => Psf::Sampled(io::read(path)?.into()),
            Self {
                na: Some(numerical_aperture),
                wavelength: Some(wavelength),
                immersion_index: Some(immersion_index),
                ..
            } => {
                let (is_confocal, voxel_size) = (self.confocal, self.voxel_size.clone());
                Psf::Optical(Objective {
                    numerical_aperture,
                    wavelength,
                    immersion_index,
                    is_confocal,
                    voxel_size,
                })
            }
            _ => Psf::Gaussian(self.fwhm.clone()),
        })
    }
}
