//! Bindings for inpainting, deblurring, and MRI and CT reconstruction.

use std::path::PathBuf;

use pgdl::reconstruct::{
    Angles, Beam, BeamDistances, Objective, Problem, Psf, ReconstructOptions, Scanner, Trajectory,
};
use pgdl::{Error, Grid, ModelChoice};
use pyo3::prelude::*;

use crate::conversion::{
    NativeImage, PackedArray, PackedComplexArray, decode_optional, parse_choice, parse_optional,
};
use crate::error::Result;
use crate::jobs::{OnInterrupt, run_job};

/// The keywords that all tasks share, from `_reconstruction.SolverSettings`.
#[derive(FromPyObject)]
pub struct SolverSettings {
    method: String,
    sigma: Option<f64>,
    strength: f64,
    model: PathBuf,
    device: String,
}

/// A function that solves an inverse problem.
type Solver<'a> = &'a dyn Fn(Problem) -> Result<NativeImage>;

/// Runs a reconstruction job. `build_and_solve` decodes its arrays, builds a [`Problem`] and passes
/// it to the solver; it cannot return the problem, which borrows the decoded arrays.
fn run_reconstruction(
    py: Python,
    settings: SolverSettings,
    build_and_solve: impl FnOnce(Solver) -> Result<NativeImage> + Send + 'static,
) -> PyResult<NativeImage> {
    let SolverSettings { method, sigma, strength, model, device } = settings;
    let mut options = ReconstructOptions::default();
    (options.method, options.sigma) = (parse_choice("method", &method)?, sigma);
    options.strength = strength;
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        options.model = ModelChoice::from_name_or_path(model)?;
        build_and_solve(&|problem| {
            Ok(NativeImage(problem.solve(&context.open_device(&device)?, &options, |_| ())?.image))
        })
    })
}

/// Inpaints the voxels of `image` that are NaN, or nonzero in `missing`.
#[pyfunction]
pub fn inpaint(
    py: Python,
    image: PackedArray,
    missing: Option<PackedArray>,
    settings: SolverSettings,
) -> PyResult<NativeImage> {
    run_reconstruction(py, settings, |solve| {
        solve(Problem::inpaint(&image.decode_and_log_axes()?, decode_optional(missing)?.as_ref())?)
    })
}

/// The keywords of a microscope's PSF, from `_reconstruction.ObjectiveSettings`.
#[derive(FromPyObject)]
pub struct ObjectiveSettings {
    na: f64,
    wavelength: f64,
    immersion_index: f64,
    confocal: bool,
    voxel_size: Vec<f64>,
}

/// Deconvolves `image` with `psf`, or with that of `objective`, or else with a Gaussian whose `fwhm` is
/// in x, y, z order.
#[pyfunction]
pub fn deblur(
    py: Python,
    image: PackedArray,
    psf: Option<PackedArray>,
    objective: Option<ObjectiveSettings>,
    fwhm: Vec<f64>,
    settings: SolverSettings,
) -> PyResult<NativeImage> {
    run_reconstruction(py, settings, |solve| {
        let psf = match (decode_optional(psf)?, objective) {
            (Some(kernel), _) => Psf::Sampled(kernel.into()),
            (
                None,
                Some(ObjectiveSettings { na, wavelength, immersion_index, confocal, voxel_size }),
            ) => Psf::Optical(Objective {
                numerical_aperture: na,
                wavelength,
                immersion_index,
                is_confocal: confocal,
                voxel_size,
            }),
            (None, None) => Psf::Gaussian(fwhm),
        };
        solve(Problem::deblur(&image.decode_and_log_axes()?, &psf)?)
    })
}

/// Reconstructs a magnitude image from `kspace`, the optional coil sensitivity `maps`, and the optional
/// `trajectory` with an image `size` along x, y and z.
#[pyfunction]
pub fn reconstruct_mri(
    py: Python,
    kspace: PackedComplexArray,
    maps: Option<PackedComplexArray>,
    trajectory: Option<PackedArray>,
    size: Option<[usize; 3]>,
    settings: SolverSettings,
) -> PyResult<NativeImage> {
    run_reconstruction(py, settings, move |solve| {
        let (kspace, maps) = (kspace.decode()?, maps.map(PackedComplexArray::decode).transpose()?);
        solve(match decode_optional(trajectory)? {
            Some(coordinates) => Problem::mri_non_cartesian(
                &kspace,
                &Trajectory::new(&coordinates, size.map(Grid::from))?,
                maps.as_ref(),
            )?,
            None => Problem::mri(&kspace, maps.as_ref())?,
        })
    })
}

/// The geometry of a CT scan, from `_reconstruction.ScanSettings`.
#[derive(FromPyObject)]
pub struct ScanSettings {
    /// In degrees.
    angles: Option<Vec<f64>>,
    /// The width and the height.
    size: Option<[usize; 2]>,
    layout: Option<String>,
    center: Option<f64>,
    /// The name, the source and detector distances, and the pitch.
    beam: Option<(String, f64, f64, f64)>,
}

/// Reconstructs slices from `sinogram`, which holds counts if there are `flats`.
#[pyfunction]
pub fn reconstruct_ct(
    py: Python,
    sinogram: PackedArray,
    flats: Option<PackedArray>,
    darks: Option<PackedArray>,
    scan: ScanSettings,
    settings: SolverSettings,
) -> PyResult<NativeImage> {
    let mut scanner = Scanner::default();
    scanner.angles = scan.angles.map(Angles::List).unwrap_or_default();
    (scanner.size, scanner.center) = (scan.size, scan.center);
    scanner.layout = parse_optional("layout", scan.layout)?;
    run_reconstruction(py, settings, move |solve| {
        if let Some((name, source_distance, detector_distance, pitch)) = scan.beam {
            let distances = BeamDistances { source_distance, detector_distance, pitch };
            scanner.beam = match name.as_str() {
                "fan" => Beam::Fan(distances),
                "cone" => Beam::Cone(distances),
                _ => return Err(Error::from_parameter("beam", "fan or cone", name).into()),
            };
        }
        (scanner.flats, scanner.darks) = (decode_optional(flats)?, decode_optional(darks)?);
        solve(Problem::ct(&sinogram.decode()?, &scanner)?)
    })
}
