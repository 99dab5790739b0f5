//! `pgdl denoise`.

use std::path::PathBuf;

use pgdl_core::{ensure, format_significant_digits};
use serde_json::json;

use super::GlobalArgs;
use super::batch::{JobContext, JobPipeline, JobSummary};
use super::console::run_with_progress;
use super::error::{CliError, CliResult};
use super::extra_outputs::{ExtraOutputArgs, ExtraOutputs};
use super::jobs::FileArgs;
use super::read_args::{ReadArgs, read_mask};
use super::sidecars::validate_sidecar_paths;
use super::value_parsers::{build_enum_parser, parse_non_negative};
use crate::denoise::DenoiseInput;
use crate::io::{self, ComplexImage, ReadOptions, Writer};
use crate::noise::{Noise, NoiseKind};
use crate::train::Adaptation;
use crate::{DenoiseOptions, Denoiser, Error, Image, ModelChoice, Precision};

/// Denoise images, preserving their geometry and units
///
/// Outputs are float32, unless --dtype or the format requires another type. In an output directory,
/// files that are up to date are skipped. A .bval, .bvec or .json file beside an input is copied
/// beside its output.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pgdl denoise scan.nii.gz -o clean.nii.gz
  pgdl denoise dicom/ -o clean.nii.gz --report report.html
  pgdl denoise sub-*/anat/T1w.nii.gz -o cleaned/
  pgdl denoise timelapse.tif --axes TYX --dtype uint16 -o clean.tif")]
pub struct DenoiseArgs {
    #[command(flatten)]
    files: FileArgs,
    /// Noise model
    #[arg(long, default_value = "auto", value_parser = build_enum_parser::<NoiseKind>())]
    noise: NoiseKind,
    /// Use and modify only the voxels where this mask is nonzero
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// Standard deviation of white noise, in image units [default: estimated]
    #[arg(long, value_parser = parse_non_negative, allow_negative_numbers = true)]
    sigma: Option<f64>,
    /// Image of the noise standard deviation of each voxel, in image units [default: estimated]
    #[arg(long, value_name = "FILE", conflicts_with = "sigma")]
    noise_map: Option<PathBuf>,
    /// Phase image of the magnitude input, wrapped or in radians; avoids the magnitude bias
    #[arg(long, value_name = "FILE")]
    phase: Option<PathBuf>,
    /// Denoise each time point or diffusion volume by itself [default: jointly]
    #[arg(long)]
    independent_frames: bool,
    /// Denoising model: general, paper, or a file from `pgdl train`
    #[arg(long, default_value = "general")]
    model: PathBuf,
    /// Arithmetic precision [default: mixed if it is faster and its rounding error is far below the
    /// noise]
    #[arg(long, value_parser = build_enum_parser::<Precision>())]
    precision: Option<Precision>,
    /// Memory budget of the network, in MiB; larger images are tiled [default: up to 1024, or 2048
    /// on a graphics card]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// First fine-tune the model on each image, if that lowers the loss on held-out voxels
    #[arg(long)]
    adapt: bool,
    /// Number of fine-tuning steps [default: 200, or fewer for a small image]
    #[arg(long, requires = "adapt", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    steps: Option<u64>,
    #[command(flatten, next_help_heading = "Additional outputs (single input only)")]
    extra_output_args: ExtraOutputArgs,
    #[command(flatten)]
    read_args: ReadArgs,
}

pub fn run_denoise(arguments: DenoiseArgs, global: &GlobalArgs) -> CliResult<()> {
    let DenoiseArgs {
        files,
        noise,
        mask,
        sigma,
        noise_map,
        phase,
        independent_frames,
        model,
        precision,
        memory,
        adapt,
        steps,
        extra_output_args,
        read_args,
    } = arguments;
    let auxiliary_inputs: Vec<_> =
        mask.iter().chain(&noise_map).chain(&phase).chain([&model]).cloned().collect();
    let model = ModelChoice::from_name_or_path(model)?;
    let plan = files.plan_jobs(&read_args, global)?;
    ensure!(phase.is_none() || plan.jobs.len() == 1, CliError::UnexpectedPhase);
    validate_sidecar_paths(&plan.jobs)?;
    let has_extra_outputs = extra_output_args.has_any_path();
    let mut extra_outputs =
        extra_output_args.create_outputs(&plan.jobs, &auxiliary_inputs, global)?;
    let mask = read_mask(mask.as_ref())?;
    let noise_map = noise_map.map(io::read).transpose()?;
    let phase =
        phase.map(|path| io::open(path, &read_args.to_read_options())?.read()).transpose()?;
    let memory_budget_bytes = memory.map(|mebibytes| (mebibytes as usize) << 20);
    let options = DenoiseOptions {
        noise,
        mask,
        sigma,
        noise_map,
        independent_frames,
        model,
        precision,
        memory_budget_bytes,
    };
    let mut settings = options.to_history_json();
    settings["adapt"] = adapt.then_some(true).into();
    settings["phase"] = phase.as_ref().map(Image::compute_checksum).into();
    settings["steps"] = steps.into();
    settings["dtype"] = files.dtype.map(|dtype| dtype.to_string()).into();
    let pipeline = JobPipeline {
        command_name: "denoise",
        settings,
        read_blocks: |source| Box::new(source.into_frame_blocks()),
        create_writer: &|header, path| {
            Writer::new_for_floats(header, path, files.dtype).map(Writer::with_clamping)
        },
        can_skip_existing: !has_extra_outputs,
        copies_sidecars: true,
        accepts_complex: true,
        read_args: &read_args,
        global,
    };
    let read_options = read_args.to_read_options();
    pipeline.run_jobs(plan, || {
        let mut denoiser = Denoiser::new(&global.open_device()?, options);
        Ok(move |mut job: JobContext<f32>| {
            if !(adapt || has_extra_outputs || job.is_complex || phase.is_some()) {
                return denoise_in_blocks(&mut denoiser, job);
            }
            let input = read_whole_input(&mut job, phase.as_ref(), &read_options)?;
            let extra_outputs = std::mem::take(&mut extra_outputs);
            denoise_in_memory(&mut denoiser, job, &input, extra_outputs, adapt, steps, global)
        })
    })
}

/// Reads all samples of `job`, and combines them with `phase` if that is given.
fn read_whole_input(
    job: &mut JobContext<f32>,
    phase: Option<&Image>,
    read_options: &ReadOptions,
) -> CliResult<DenoiseInput> {
    let image = Image::from_blocks(job.header.clone(), &mut job.blocks)?;
    let attach_path = |error| Error::in_file(job.input_path, error);
    if job.is_complex {
        ensure!(phase.is_none(), CliError::UnexpectedPhase);
        let complex = ComplexImage::read(job.input_path, read_options)?;
        let imaginary = image.with_samples(complex.imaginary().to_vec())?;
        return Ok(DenoiseInput::from_complex_parts(image, &imaginary).map_err(attach_path)?);
    }
    job.writer.validate_values(image.samples())?;
    Ok(match phase {
        Some(phase) => {
            DenoiseInput::from_magnitude_and_phase(&image, phase).map_err(attach_path)?
        }
        None => image.into(),
    })
}

/// Denoises the image of `job` as a stream of blocks, so only a few frames are in memory at a time.
fn denoise_in_blocks(denoiser: &mut Denoiser, mut job: JobContext<f32>) -> CliResult<JobSummary> {
    let attach_path = |error| Error::in_file(job.input_path, error);
    let mut session = denoiser.start_session(job.header).map_err(attach_path)?;
    while let Some(block) = job.blocks.next() {
        let block = block?;
        job.writer.validate_values(&block)?;
        let denoised = denoiser
            .denoise_next_frames(&mut session, &block, job.report_progress)
            .map_err(attach_path)?;
        if denoised.len() == block.len() {
            job.send_block(denoised)?;
        } else {
            // A window is sent in parts, so that it is freed before the next one is read.
            denoised.chunks(block.len()).try_for_each(|part| job.send_block(part.to_vec()))?;
        }
    }
    Ok(summarize_noise(&job, session.get_joint_frame_count(), &session.into_noise()))
}

/// Denoises `input`, the whole image of `job`, and writes `extra_outputs`. With `should_adapt`,
/// the model is first fine-tuned on the image, for `adaptation_steps` or a default number of steps.
fn denoise_in_memory(
    denoiser: &mut Denoiser,
    job: JobContext<f32>,
    input: &DenoiseInput,
    extra_outputs: ExtraOutputs,
    should_adapt: bool,
    adaptation_steps: Option<u64>,
    global: &GlobalArgs,
) -> CliResult<JobSummary> {
    let (noisy, mut complex_denoiser) = (input.real(), input.build_denoiser(denoiser));
    let denoiser = complex_denoiser.as_mut().unwrap_or(denoiser);
    let attach_path = |error| Error::in_file(job.input_path, error);
    let adapt_model = || {
        run_with_progress(global, "adapting", |report_progress| {
            Adaptation::new(denoiser, noisy, adaptation_steps, report_progress)
        })
    };
    let adaptation = should_adapt.then(adapt_model).transpose().map_err(attach_path)?;
    let mut adapted_denoiser =
        adaptation.as_ref().and_then(|adaptation| adaptation.build_denoiser(denoiser));
    let denoiser = adapted_denoiser.as_mut().unwrap_or(denoiser);
    adaptation.as_ref().inspect(|adaptation| log::info!("{adaptation}"));
    let denoised = denoiser.denoise_input(input, job.report_progress).map_err(attach_path)?;
    denoised.image.iter_blocks().try_for_each(|block| job.send_block(block.to_vec()))?;
    let mut summary = summarize_noise(&job, denoised.joint_frame_count, &denoised.noise);
    // Closing the block channel completes the main output, even if an extra output fails.
    drop(job);
    let denoised_image = noisy.with_samples(denoised.image.into_samples())?;
    summary.details["report"] =
        json!(extra_outputs.write(denoiser, noisy, &denoised_image, adaptation.as_ref())?);
    summary.details["adapted_steps"] = adaptation.map(|adaptation| adaptation.best_step).into();
    Ok(summary)
}

/// Builds the summary of `job` from `frame_noise`, the noise estimate of each frame.
fn summarize_noise(
    job: &JobContext<f32>,
    joint_frame_count: usize,
    frame_noise: &[Noise],
) -> JobSummary {
    let sigmas: Vec<f64> = frame_noise.iter().map(|noise| noise.sigma).collect();
    let description = match Noise::find_max_sigma(frame_noise) {
        None => "unchanged, because no noise could be estimated; set it with --sigma".to_owned(),
        Some(noise) if frame_noise.len() == 1 => noise.to_string(),
        Some(noise) if joint_frame_count == frame_noise.len() => {
            format!("{joint_frame_count} frames denoised jointly, {noise}")
        }
        Some(max_noise) => {
            let min_sigma = sigmas.iter().copied().fold(f64::MAX, f64::min);
            format!(
                "{} frames, {joint_frame_count} denoised jointly, minimum sigma {}, noisiest frame: {max_noise}",
                frame_noise.len(),
                format_significant_digits(min_sigma)
            )
        }
    };
    JobSummary {
        message: format!("{}, {description}", job.header.grid()),
        details: json!({ "sigma": sigmas, "noise": frame_noise, "joint_frames": joint_frame_count, "adapted_steps": null, "report": null }),
    }
}
