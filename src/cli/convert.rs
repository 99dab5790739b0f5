//! `pgdl convert`.

use serde_json::json;

use super::GlobalArgs;
use super::batch::{JobContext, JobPipeline, JobSummary};
use super::error::CliResult;
use super::jobs::FileArgs;
use super::read_args::ReadArgs;
use crate::io::Writer;

/// Convert images to another format, losslessly
///
/// The data type is preserved if the format supports it. If a value would be clipped or rounded,
/// nothing is written.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pgdl convert dicom/ -o scan.nii.gz
  pgdl convert study/ --series all -o nifti/
  pgdl convert timelapse.npy --axes TYX -o timelapse.ome.tif")]
pub struct ConvertArgs {
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    read_args: ReadArgs,
}

pub fn run_convert(arguments: &ConvertArgs, global: &GlobalArgs) -> CliResult<()> {
    let ConvertArgs { files, read_args } = arguments;
    let pipeline = JobPipeline {
        command_name: "convert",
        settings: json!({ "dtype": files.dtype.map(|dtype| dtype.to_string()) }),
        read_blocks: |source| Box::new(source.stored_blocks()),
        create_writer: &|header, path| Writer::lossless(header, path, files.dtype),
        can_skip_existing: true,
        copies_sidecars: false,
        accepts_complex: false,
        read_args,
        global,
    };
    pipeline.run_jobs(files.plan_jobs(read_args, global)?, || Ok(copy_blocks))
}

/// Forwards the stored bytes of `job` to the write stage, which converts them.
fn copy_blocks(mut job: JobContext<u8>) -> CliResult<JobSummary> {
    let (shape, axes) = (job.header.shape(), job.header.axes());
    let total_bytes = shape.iter().product::<usize>() * job.header.dtype().size_bytes();
    let mut copied_bytes = 0;
    while let Some(block) = job.blocks.next() {
        let block = block?;
        copied_bytes += block.len();
        job.send_block(block)?;
        (job.report_progress)(copied_bytes as f64 / total_bytes as f64);
    }
    Ok(JobSummary { message: format!("input shape {shape:?}, axes {axes}"), details: json!({}) })
}
