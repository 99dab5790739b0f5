//! `pgdl locate`.

use std::path::PathBuf;

use super::GlobalArgs;
use super::console::{print_json, print_line};
use super::error::CliResult;
use super::jobs::validate_distinct_paths;
use super::read_args::{ReadArgs, log_length_unit, read_mask};
use super::value_parsers::{build_enum_parser, parse_positive};
use crate::Error;
use crate::analysis::{InputKind, LocateOptions, ResultTable, locate, render_activation_report};

/// Detect activations and fit Gaussians to them, or list the clusters of a statistical map
///
/// The table is printed to stdout, in world coordinates, and is empty if nothing is detected.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pgdl locate zstat.nii.gz > peaks.tsv
  pgdl locate zstat.nii.gz --threshold 2.3 --min-size 10 --report clusters.html
  pgdl locate scan.nii.gz --mask brain.nii.gz --rate 0.01 --report peaks.html")]
pub struct LocateArgs {
    /// Image file or DICOM directory
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Family-wise error rate: the maximum probability of any detection in a frame of pure noise
    #[arg(long, default_value_t = LocateOptions::default().rate, value_parser = parse_positive, allow_negative_numbers = true)]
    rate: f64,
    /// Noise standard deviation [default: estimated, or 1 in a statistical map]
    #[arg(long, value_parser = parse_positive, allow_negative_numbers = true)]
    sigma: Option<f64>,
    /// Use only the voxels where this mask is nonzero
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// What the input is
    #[arg(long, default_value = "auto", value_parser = build_enum_parser::<InputKind>())]
    kind: InputKind,
    /// In a map, list every cluster beyond this magnitude [default: significant ones at z = 3.1]
    #[arg(long, value_parser = parse_positive, allow_negative_numbers = true)]
    threshold: Option<f64>,
    /// In a map, omit the clusters with fewer voxels
    #[arg(long, value_name = "VOXELS")]
    min_size: Option<usize>,
    /// Degrees of freedom of a t map [default: from the NIfTI header]
    #[arg(long, value_parser = parse_positive, allow_negative_numbers = true)]
    dof: Option<f64>,
    /// Write an HTML report with the activations overlaid on the image
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    read_args: ReadArgs,
}

pub fn run_locate(arguments: &LocateArgs, global: &GlobalArgs) -> CliResult<()> {
    let LocateArgs { input, rate, sigma, mask, kind, threshold, min_size, dof, report, read_args } =
        arguments;
    validate_distinct_paths([input].into_iter().chain(mask), report)?;
    let report_output = global.create_optional_output(report.as_ref())?;
    let image = read_args.read_single_image(input)?.into_grayscale()?;
    let mut options = LocateOptions::default();
    (options.rate, options.sigma, options.mask) = (*rate, *sigma, read_mask(mask.as_ref())?);
    (options.kind, options.threshold, options.min_size, options.dof) =
        (*kind, *threshold, *min_size, *dof);
    log_length_unit(&image);
    let frames = locate(&global.open_device()?, &image, &options)
        .map_err(|error| Error::in_file(input, error))?;
    if let Some(output) = report_output {
        output.write_with(|file| {
            file.write_all(render_activation_report(&frames, &image).as_bytes())
        })?;
    }
    if let [frame] = &frames[..] {
        log::info!("{frame}");
    } else {
        let detection_count: usize = frames.iter().map(|frame| frame.detections.len()).sum();
        log::info!("{detection_count} found in {} frames", frames.len());
    }
    match global.json {
        true => print_json(serde_json::json!({ "frames": frames })),
        false => print_line(ResultTable::from_activations(&frames).to_tsv()),
    }
}
