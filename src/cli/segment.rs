//! `pgdl segment`.

use std::path::PathBuf;

use super::GlobalArgs;
use super::console::{print_json, print_line};
use super::error::CliResult;
use super::jobs::validate_distinct_paths;
use super::read_args::{ReadArgs, log_length_unit, read_mask};
use super::value_parsers::parse_positive;
use crate::analysis::{ResultTable, SegmentOptions, segment};
use crate::io::{self, Dtype, Writer};
use crate::{Error, Model};

/// Segment objects, and measure their size, contrast, shape and field
///
/// In the label image, 0 is the background and each object has a distinct label. The table of
/// measurements is printed to stdout, in physical units, and is empty if there is no object.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pgdl segment nuclei.tif -o labels.tif > nuclei.tsv
  pgdl segment cells.ome.tif --channel 0 --diameter 12 -o labels.tif
  pgdl segment pet.nii.gz -o labels.nii.gz --report lesions.html")]
pub struct SegmentArgs {
    /// Image file or DICOM directory
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Output label image
    #[arg(long, short, value_name = "LABELS")]
    output: PathBuf,
    /// Write the boundary probability of each voxel
    #[arg(long, value_name = "FILE")]
    boundaries: Option<PathBuf>,
    /// Write an HTML report with the contours overlaid on the image
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Use only the voxels where this mask is nonzero
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// Segmentation model, such as one from `pgdl train tune-segment2d` [default: built-in]
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Typical object diameter, in the image's length unit or else in voxels [default: found for each object]
    #[arg(long, value_name = "LENGTH", value_parser = parse_positive, allow_negative_numbers = true)]
    diameter: Option<f64>,
    /// Drop objects with fewer voxels [default: 5]
    #[arg(long, value_name = "VOXELS")]
    min_size: Option<usize>,
    /// Channel to segment, from 0; all channels are measured [default: the mean of all channels]
    #[arg(long, value_name = "INDEX")]
    channel: Option<usize>,
    /// Downsampling factor for the network's input, as an alternative to --diameter
    #[arg(long, value_name = "N", conflicts_with = "diameter", value_parser = clap::value_parser!(u16).range(1..=256))]
    shrink: Option<u16>,
    #[command(flatten)]
    read_args: ReadArgs,
}

pub fn run_segment(arguments: &SegmentArgs, global: &GlobalArgs) -> CliResult<()> {
    let SegmentArgs { input, output, boundaries, report, mask, model, shrink, read_args, .. } =
        arguments;
    validate_distinct_paths(
        [input].into_iter().chain(mask).chain(model),
        [output].into_iter().chain(boundaries).chain(report),
    )?;
    io::validate_output_format(output)?;
    boundaries.as_deref().map(io::validate_float_format).transpose()?;
    let labels_output = global.create_output(output)?;
    let boundaries_output = global.create_optional_output(boundaries.as_ref())?;
    let report_output = global.create_optional_output(report.as_ref())?;
    let mut options = SegmentOptions::default();
    (options.model, options.shrink) =
        (model.as_ref().map(Model::load).transpose()?, shrink.map(usize::from));
    (options.diameter, options.min_size, options.channel) =
        (arguments.diameter, arguments.min_size, arguments.channel);
    options.mask = read_mask(mask.as_ref())?;
    let image = read_args.read_single_image(input)?.into_grayscale()?;
    io::validate_output_shape(&image.header().without_channels(), output)?;
    log_length_unit(&image);
    let segmentation = segment(&global.open_device()?, &image, &options)
        .map_err(|error| Error::in_file(input, error))?;

    let object_count = segmentation.objects.len();
    let dtype = if object_count <= u16::MAX.into() { Dtype::Uint16 } else { Dtype::Uint32 };
    Writer::new_for_floats(segmentation.labels.header(), output, Some(dtype))?
        .write(segmentation.labels.iter_blocks().map(Ok), labels_output)?;
    boundaries_output.map(|output| io::write(&segmentation.boundaries, output)).transpose()?;
    if let Some(output) = report_output {
        output.write_with(|file| file.write_all(segmentation.to_html(&image).as_bytes()))?;
    }
    log::info!("{}: object count {object_count}", output.display());
    if global.json {
        print_json(&segmentation)
    } else {
        print_line(ResultTable::from_objects(&segmentation.objects).to_tsv())
    }
}
