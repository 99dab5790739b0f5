//! The command line: the only module that prints or names flags. Each subcommand has a submodule.

mod acquisition_args;
mod batch;
mod bench;
mod completions;
mod console;
mod convert;
mod demo;
mod denoise;
mod devices;
mod error;
mod export;
mod extra_outputs;
mod hints;
mod info;
mod jobs;
mod locate;
mod metrics;
mod read_args;
mod reconstruct;
mod reproduce;
mod segment;
mod sidecars;
mod simulate;
mod train;
mod value_parsers;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};

use self::error::{CliError, CliResult};
use crate::io::{self, Output, Overwrite};
use crate::{Device, DeviceChoice};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Examples:
  pgdl demo
  pgdl denoise scan.nii.gz -o clean.nii.gz

Research software; not for clinical use.",
    max_term_width = 100
)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Subcommand)]
enum CliCommand {
    Denoise(denoise::DenoiseArgs),
    Reconstruct(reconstruct::ReconstructArgs),
    Segment(segment::SegmentArgs),
    Locate(locate::LocateArgs),
    Convert(convert::ConvertArgs),
    Info(info::InfoArgs),
    Demo(demo::DemoArgs),
    Simulate(simulate::SimulateArgs),
    Train(train::TrainArgs),
    Export(export::ExportArgs),
    Reproduce(reproduce::ReproduceArgs),
    Metrics(metrics::MetricsArgs),
    /// List the compute devices, and show which one `auto` selects
    #[command(after_help = "Example:\n  pgdl devices --json")]
    Devices,
    Bench(bench::BenchArgs),
    Completions(completions::CompletionsArgs),
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct GlobalArgs {
    /// Compute device: auto, gpu, cpu, reference, or a substring of an adapter name
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceChoice,
    /// Overwrite existing files
    #[arg(long, global = true)]
    force: bool,
    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Number of CPU threads [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print only results and errors
    #[arg(long, short, global = true, conflicts_with = "verbose")]
    quiet: bool,
    /// Print debug messages
    #[arg(long, short, global = true)]
    verbose: bool,
}

impl GlobalArgs {
    fn open_device(&self) -> CliResult<Device> {
        Ok(Device::open(&self.device).inspect(|device| log::debug!("device: {}", device.name()))?)
    }

    fn overwrite_policy(&self) -> Overwrite {
        if self.force { Overwrite::Replace } else { Overwrite::Refuse }
    }

    /// Creates an [`Output`] for `path`, which must not exist unless `--force` was given.
    fn create_output(&self, path: impl AsRef<Path>) -> CliResult<Output> {
        Ok(Output::new(path, self.overwrite_policy())?)
    }

    fn create_optional_output(&self, path: Option<impl AsRef<Path>>) -> CliResult<Option<Output>> {
        path.map(|path| self.create_output(path)).transpose()
    }

    /// Creates `directory` if necessary, and an [`Output`] in it for each of `file_names`.
    fn create_outputs_in_directory<const N: usize>(
        &self,
        directory: &Path,
        file_names: [&str; N],
    ) -> CliResult<[Output; N]> {
        create_directory(directory)?;
        let outputs: Vec<Output> = file_names
            .iter()
            .map(|file_name| self.create_output(directory.join(file_name)))
            .collect::<CliResult<_>>()?;
        Ok(outputs.try_into().expect("there is one output per file name"))
    }
}

/// Creates the directory `path` and its missing parents.
fn create_directory(path: &Path) -> CliResult<()> {
    std::fs::create_dir_all(path)
        .map_err(|cause| CliError::CreateDirectory { path: path.to_owned(), cause })
}

/// Converts `path` to a string for JSON, replacing bytes that are not valid Unicode.
fn format_path(path: impl Into<PathBuf>) -> String {
    path.into().display().to_string()
}

/// Removes unfinished outputs and exits the process. The signal handlers call this.
fn exit_on_interrupt() {
    io::remove_temp_files_and_exit(CliError::Interrupted.exit_status().into());
}

/// Runs the command line `arguments`, prints any error, and returns the exit status.
///
/// This sets process-wide state (the environment, logger, thread pool and signal handler), so the
/// process must have no other thread.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match run_command_line(arguments) {
        Ok(()) => 0,
        Err(error) => {
            console::print_error(&error);
            error.exit_status()
        }
    }
}

fn run_command_line(arguments: impl IntoIterator<Item = OsString>) -> CliResult<()> {
    let Cli { command, global } = Cli::try_parse_from(arguments)?;
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // Without a desktop session, Mesa's device-selection layer prints errors about Wayland.
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    console::init_logger(&global);
    let thread_count = global.threads.unwrap_or(0).into();
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build_global()?;
    match command {
        CliCommand::Denoise(arguments) => denoise::run_denoise(arguments, &global),
        CliCommand::Reconstruct(arguments) => reconstruct::run_reconstruct(&arguments, &global),
        CliCommand::Segment(arguments) => segment::run_segment(&arguments, &global),
        CliCommand::Locate(arguments) => locate::run_locate(&arguments, &global),
        CliCommand::Convert(arguments) => convert::run_convert(&arguments, &global),
        CliCommand::Info(arguments) => info::run_info(&arguments, &global),
        CliCommand::Completions(arguments) => completions::run_completions(&arguments),
        CliCommand::Demo(arguments) => demo::run_demo(&arguments, &global),
        CliCommand::Simulate(arguments) => simulate::run_simulate(&arguments, &global),
        CliCommand::Train(arguments) => train::run_train(arguments, &global),
        CliCommand::Export(arguments) => export::run_export(&arguments, &global),
        CliCommand::Reproduce(arguments) => reproduce::run_reproduce(&arguments, &global),
        CliCommand::Metrics(arguments) => metrics::run_metrics(&arguments, &global),
        CliCommand::Devices => devices::run_devices(&global),
        CliCommand::Bench(arguments) => bench::run_bench(&arguments, &global),
    }
}
