//! `pgdl reconstruct`.

mod ct_args;
mod psf_args;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use self::ct_args::CtArgs;
use self::psf_args::PsfArgs;
use super::console::{print_json, run_with_progress};
use super::error::CliResult;
use super::jobs::validate_distinct_paths;
use super::read_args::ReadArgs;
use super::value_parsers::{build_enum_parser, parse_non_negative, parse_positive};
use super::{GlobalArgs, format_path};
use crate::io::{self, ComplexImage, Dtype, Writer};
use crate::reconstruct::{Problem, ReconstructMethod, ReconstructOptions, Trajectory};
use crate::{Error, Grid, ModelChoice};

/// Reconstruct an image from incomplete or indirect measurements: inpainting, deblurring, MRI or CT
#[derive(Args)]
#[command(after_help = "Examples:
  pgdl reconstruct inpaint scan.nii.gz --missing gaps.nii.gz -o inpainted.nii.gz
  pgdl reconstruct deblur cells.tif --psf bead.tif -o sharp.tif
  pgdl reconstruct mri kspace.npy -o image.nii.gz
  pgdl reconstruct ct sinogram.npy -o slice.tif")]
pub struct ReconstructArgs {
    #[command(subcommand)]
    task: ReconstructCommand,
}

#[derive(Subcommand)]
enum ReconstructCommand {
    /// Inpaint missing voxels or slices, and denoise
    #[command(
        after_help = "Example:\n  pgdl reconstruct inpaint scan.nii.gz --missing gaps.nii.gz -o inpainted.nii.gz"
    )]
    Inpaint {
        /// Mask that is nonzero at missing voxels; NaN in the input is always treated as missing
        #[arg(long, value_name = "MASK")]
        missing: Option<PathBuf>,
        #[command(flatten)]
        common: CommonReconstructArgs,
    },
    /// Deconvolve an image with a known point spread function
    #[command(after_help = "Examples:
  pgdl reconstruct deblur cells.tif --psf bead.tif -o sharp.tif
  pgdl reconstruct deblur cells.tif --na 1.4 --wavelength 520 --immersion-index 1.515 -o sharp.tif
  pgdl reconstruct deblur pet.nii.gz --fwhm 6,6,7.5 -o sharp.nii.gz")]
    Deblur {
        #[command(flatten)]
        psf_args: PsfArgs,
        #[command(flatten)]
        common: CommonReconstructArgs,
    },
    /// Reconstruct a magnitude image from k-space
    ///
    /// The input is a complex NPY, NIfTI or BART .cfl file: the orthonormal FFT with zeros at
    /// unsampled positions, or the samples along a trajectory.
    #[command(after_help = "Examples:
  pgdl reconstruct mri kspace.npy -o image.nii.gz
  pgdl reconstruct mri coils.npy --axes CYX -o image.npy
  pgdl reconstruct mri radial.cfl --trajectory spokes.cfl -o image.npy")]
    Mri {
        /// Complex coil sensitivity maps, with the shape of the Cartesian k-space [default:
        /// estimated from the center of k-space]
        #[arg(long, value_name = "FILE")]
        maps: Option<PathBuf>,
        /// Positions of non-Cartesian samples in cycles per field of view: (y, x) or (z, y, x) along
        /// the last axis, or (x, y, z) along the first
        #[arg(long, value_name = "FILE")]
        trajectory: Option<PathBuf>,
        /// Image size as COLUMNSxROWS[xSLICES] [default: twice the extent of the trajectory]
        #[arg(long, requires = "trajectory")]
        size: Option<Grid>,
        #[command(flatten)]
        common: CommonReconstructArgs,
    },
    /// Reconstruct slices from a sinogram, from counts, or from a Data Exchange HDF5 file
    ///
    /// The layout, units and direction of rotation are those of scikit-image's `radon`.
    #[command(after_help = "Examples:
  pgdl reconstruct ct sinogram.npy -o slice.tif
  pgdl reconstruct ct scan.h5 -o volume.tif
  pgdl reconstruct ct counts.tif --flats flats.tif --darks darks.tif -o volume.tif
  pgdl reconstruct ct fan.npy --beam fan --source-distance 500 --detector-distance 400 --pitch 0.8 -o slice.tif")]
    Ct {
        #[command(flatten)]
        ct_args: CtArgs,
        #[command(flatten)]
        common: CommonReconstructArgs,
    },
}

#[derive(Args)]
#[command(about = None, long_about = None)]
struct CommonReconstructArgs {
    /// Input measurements
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Output image
    #[arg(long, short, value_name = "OUT")]
    output: PathBuf,
    /// Reconstruction method
    #[arg(long, default_value = "network", value_parser = build_enum_parser::<ReconstructMethod>())]
    method: ReconstructMethod,
    /// Standard deviation of the measurement noise; 0 for noiseless data [default: estimated]
    #[arg(long, value_parser = parse_non_negative, allow_negative_numbers = true)]
    sigma: Option<f64>,
    /// Above 1, regularize less, for a sharper and noisier result; below 1, more
    #[arg(long, default_value_t = 1.0, value_parser = parse_positive, allow_negative_numbers = true)]
    strength: f64,
    /// Denoising model for the prior: general, paper, or a model file
    #[arg(long, default_value = "general")]
    model: PathBuf,
    /// Write an HTML report with the result, the direct reconstruction and the residual
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Output data type [default: float32 if the format supports it]
    #[arg(long, value_parser = build_enum_parser::<Dtype>())]
    dtype: Option<Dtype>,
    #[command(flatten)]
    read_args: ReadArgs,
}

pub fn run_reconstruct(arguments: &ReconstructArgs, global: &GlobalArgs) -> CliResult<()> {
    let (common, auxiliary_inputs) = match &arguments.task {
        ReconstructCommand::Inpaint { common, missing } => (common, missing.iter().collect()),
        ReconstructCommand::Deblur { common, psf_args } => (common, psf_args.psf.iter().collect()),
        ReconstructCommand::Mri { common, maps, trajectory, .. } => {
            (common, maps.iter().chain(trajectory).collect())
        }
        ReconstructCommand::Ct { common, ct_args } => (common, ct_args.list_input_paths()),
    };
    let CommonReconstructArgs { input, output, report, read_args, .. } = common;
    validate_distinct_paths(
        [input, &common.model].into_iter().chain(auxiliary_inputs),
        [output].into_iter().chain(report),
    )?;
    io::validate_output_format(output)?;
    let image_output = global.create_output(output)?;
    let report_output = global.create_optional_output(report.as_ref())?;
    let mut options = ReconstructOptions::default();
    (options.method, options.sigma, options.strength) =
        (common.method, common.sigma, common.strength);
    options.report = report_output.is_some();
    options.model = ModelChoice::from_name_or_path(&common.model)?;
    let attach_path = |error| Error::in_file(input, error);
    let solve_problem = |problem: crate::Result<Problem>| -> CliResult<_> {
        let (problem, device) = (problem.map_err(attach_path)?, global.open_device()?);
        io::validate_output_shape(problem.header(), output)?;
        let result = run_with_progress(global, "reconstructing", |report_progress| {
            problem.solve(&device, &options, report_progress)
        });
        Ok((result.map_err(attach_path)?, problem.settings().clone()))
    };
    let (reconstruction, settings) = match &arguments.task {
        ReconstructCommand::Inpaint { missing, .. } => {
            let image = read_args.read_single_image(input)?;
            let missing_mask = missing.as_ref().map(io::read).transpose()?;
            solve_problem(Problem::inpaint(&image, missing_mask.as_ref()))?
        }
        ReconstructCommand::Deblur { psf_args, .. } => {
            let psf = psf_args.read_psf()?;
            solve_problem(Problem::deblur(&read_args.read_single_image(input)?, &psf))?
        }
        ReconstructCommand::Mri { maps, trajectory, size, .. } => {
            let sensitivity_maps = maps
                .as_ref()
                .map(|path| ComplexImage::read(path, &Default::default()))
                .transpose()?;
            let kspace = ComplexImage::read(input, &read_args.to_read_options())?;
            let maps = sensitivity_maps.as_ref();
            solve_problem(match trajectory {
                Some(path) => {
                    Problem::mri_non_cartesian(&kspace, &Trajectory::load(path, *size)?, maps)
                }
                None => Problem::mri(&kspace, maps),
            })?
        }
        ReconstructCommand::Ct { ct_args, .. } => {
            let (sinogram, scanner) = ct_args.read_scan(input, read_args)?;
            solve_problem(Problem::ct(&sinogram, &scanner))?
        }
    };

    Writer::new_for_floats(reconstruction.image.header(), output, common.dtype)?
        .write(reconstruction.image.iter_blocks().map(Ok), image_output)?;
    if let Some((report_output, html)) = report_output.zip(reconstruction.to_html()) {
        report_output.write_with(|file| file.write_all(html.as_bytes()))?;
    }
    let summary = json!({
        "input": format_path(input),
        "output": format_path(output),
        "operator": settings,
        "frames": reconstruction.fit_statistics,
    });
    if global.json { print_json(summary) } else { Ok(()) }
}
