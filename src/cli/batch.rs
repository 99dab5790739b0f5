//! A pipeline of three threads that read, process and write images concurrently. Samples pass
//! between the stages one block at a time.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use pgdl_core::ensure;
use serde_json::{Map, Value, json};

use super::console::{create_progress_bar, print_error, print_json};
use super::error::{CliError, CliResult};
use super::jobs::{BatchJob, JobPlan};
use super::read_args::{ReadArgs, log_assumed_axes};
use super::sidecars::{SidecarCopy, prepare_sidecar_copies};
use super::{GlobalArgs, create_directory, exit_on_interrupt, format_path};
use crate::error::{FileError, ImageError};
use crate::io::{self, ComplexPart, Header, Output, ReadOptions, Source, Writer};

const PROGRESS_STEPS_PER_JOB: u64 = 1000;

/// The samples of an image, in consecutive blocks.
pub type BlockIterator<T> = Box<dyn Iterator<Item = Result<Vec<T>, ImageError>> + Send>;

/// The configuration of the pipeline for one command, with samples of type `T`.
pub struct JobPipeline<'a, T> {
    /// The command name to record in the history of each output.
    pub command_name: &'static str,
    /// The settings to record in that history: all that affect the result, apart from the input.
    pub settings: Value,
    pub read_blocks: fn(Source) -> BlockIterator<T>,
    pub create_writer: &'a (dyn Fn(&Header, &Path) -> Result<Writer, ImageError> + Sync),
    /// Whether a batch skips a job whose output exists and has the same history.
    pub can_skip_existing: bool,
    /// Whether the gradient tables and JSON metadata of an input are copied beside its output.
    pub copies_sidecars: bool,
    /// Whether an input may be complex. Its blocks then hold the real part.
    pub accepts_complex: bool,
    pub read_args: &'a ReadArgs,
    pub global: &'a GlobalArgs,
}

/// The input and output of the process stage for one image.
pub struct JobContext<'a, T> {
    pub input_path: &'a Path,
    /// The header of the input, with the current command appended to its history.
    pub header: &'a Header,
    pub is_complex: bool,
    pub writer: &'a Writer,
    pub blocks: BlockIterator<T>,
    /// Takes the completed fraction of the job, from 0 to 1.
    pub report_progress: &'a dyn Fn(f64),
    block_sender: SyncSender<Vec<T>>,
    is_writer_closed: &'a Cell<bool>,
}

impl<T> JobContext<'_, T> {
    /// Sends `block` to the write stage. Returns an error if that stage has failed.
    pub fn send_block(&self, block: Vec<T>) -> CliResult<()> {
        self.block_sender.send(block).map_err(|_| {
            self.is_writer_closed.set(true);
            CliError::WriterClosed
        })
    }
}

/// The summary of a finished job.
pub struct JobSummary {
    /// The text for the log.
    pub message: String,
    /// The object for `--json`.
    pub details: Value,
}

/// A job that one stage passes to the next.
struct StageMessage<State> {
    input_path: PathBuf,
    output_path: PathBuf,
    /// `Ok(None)` if the job is skipped because its output is up to date.
    state: CliResult<Option<State>>,
}

/// The outputs of a job, and what it knows about its input.
struct JobFiles {
    header: Header,
    is_complex: bool,
    writer: Writer,
    output: Output,
    sidecars: Vec<SidecarCopy>,
}

/// The state of a job between the read stage and the process stage.
struct OpenedJob<T> {
    files: JobFiles,
    blocks: BlockIterator<T>,
    /// The time spent on opening the input and reading its first block.
    open_duration: Duration,
}

/// The state of a job between the process stage and the write stage.
struct PendingWrite<T> {
    writer: Arc<Writer>,
    output: Output,
    sidecars: Vec<SidecarCopy>,
    block_receiver: Receiver<Vec<T>>,
    summary_receiver: Receiver<CliResult<JobSummary>>,
    start_time: Instant,
}

impl<T: Pod + Send> JobPipeline<'_, T> {
    /// Runs the jobs of `plan`. `create_processor` returns the function that processes each job,
    /// and runs while the first image is being read.
    pub fn run_jobs<Processor: FnMut(JobContext<T>) -> CliResult<JobSummary>>(
        &self,
        plan: JobPlan,
        create_processor: impl FnOnce() -> CliResult<Processor>,
    ) -> CliResult<()> {
        ctrlc::set_handler(exit_on_interrupt).unwrap_or_else(|error| log::debug!("{error}"));
        let job_count = plan.jobs.len();
        thread::scope(|scope| {
            let (process_sender, process_receiver) = sync_channel(0);
            let (write_sender, write_receiver) = sync_channel(0);
            scope.spawn(move || self.run_read_stage(plan, &process_sender));
            let write_thread = scope.spawn(move || self.run_write_stage(write_receiver, job_count));
            self.run_process_stage(process_receiver, write_sender, job_count, create_processor()?);
            write_thread.join().expect("the write stage does not panic")
        })
    }

    /// Opens each job of `plan`, sends it to the process stage, and then streams its blocks.
    fn run_read_stage(
        &self,
        plan: JobPlan,
        process_sender: &SyncSender<StageMessage<OpenedJob<T>>>,
    ) {
        for job in plan.jobs {
            let start_time = Instant::now();
            let (block_sender, block_receiver) = sync_channel(0);
            let mut unread_blocks = None;
            let state = self.open_job(&job, plan.is_batch).map(|handles| {
                let (source, files) = handles?;
                // Prefetch the first block while the previous job is still being processed.
                let first_block = unread_blocks.insert((self.read_blocks)(source)).next();
                let blocks = Box::new(first_block.into_iter().chain(block_receiver));
                Some(OpenedJob { files, blocks, open_duration: start_time.elapsed() })
            });
            let BatchJob { input_path, output_path, .. } = job;
            if process_sender.send(StageMessage { input_path, output_path, state }).is_err() {
                return;
            }
            let _ =
                unread_blocks.into_iter().flatten().try_for_each(|block| block_sender.send(block));
        }
    }

    /// Opens the input and the output of `job`. Returns `None` if the output is up to date.
    fn open_job(&self, job: &BatchJob, is_batch: bool) -> CliResult<Option<(Source, JobFiles)>> {
        let BatchJob { input_path, series, output_path } = job;
        let mut options = self.read_args.to_read_options();
        let open_source = |options: &ReadOptions| -> CliResult<_> {
            Ok(match series {
                Some(series) => series.open(options),
                None => self.read_args.select_series(input_path)?[0].open(options),
            })
        };
        let source = match open_source(&options)? {
            Err(ImageError::File { cause: FileError::UnexpectedComplexValues, .. })
                if self.accepts_complex =>
            {
                options.complex_part = Some(ComplexPart::Real);
                open_source(&options)??
            }
            result => result?,
        };
        let (mut header, mut settings) = (source.header().clone(), self.settings.clone());
        settings["input"] = source.compute_checksum()?.into();
        settings["series"] = series.as_ref().map(|series| series.name()).into();
        settings["axes"] = options.axes.map(|axes| axes.to_string()).into();
        settings["allow_uneven"] = options.allows_uneven_spacing.then_some(true).into();
        header.append_history(self.command_name, settings);
        let prepare_sidecars = || {
            let sidecar_source = self.copies_sidecars.then_some(input_path.as_path());
            prepare_sidecar_copies(&header, sidecar_source, output_path, self.global)
        };
        if is_batch && self.can_skip_existing && !self.global.force && output_path.exists() {
            let existing = io::open(output_path, &Default::default())
                .ok()
                .filter(|existing| existing.header().history() == header.history())
                .ok_or_else(|| CliError::StaleOutput { path: output_path.clone() })?;
            // A copy that was cut off has the same history.
            existing.stored_blocks().try_for_each(|block| block.map(drop))?;
            prepare_sidecars()?.into_iter().try_for_each(SidecarCopy::write_file)?;
            return Ok(None);
        }
        log_assumed_axes(input_path, &header);
        let writer = (self.create_writer)(&header, output_path)?;
        output_path.parent().filter(|_| is_batch).map(create_directory).transpose()?;
        let (output, sidecars) = (self.global.create_output(output_path)?, prepare_sidecars()?);
        let is_complex = options.complex_part.is_some();
        Ok(Some((source, JobFiles { header, is_complex, writer, output, sidecars })))
    }

    /// Calls `process_job` on each opened job. Failed and skipped jobs are forwarded unchanged.
    fn run_process_stage(
        &self,
        process_receiver: Receiver<StageMessage<OpenedJob<T>>>,
        write_sender: SyncSender<StageMessage<PendingWrite<T>>>,
        job_count: usize,
        mut process_job: impl FnMut(JobContext<T>) -> CliResult<JobSummary>,
    ) {
        let step_count = PROGRESS_STEPS_PER_JOB * job_count as u64;
        let progress_bar = create_progress_bar(self.global, step_count, "{percent}%");
        for (job_index, message) in (0..).zip(process_receiver) {
            let StageMessage { input_path, output_path, state } = message;
            let prefix = match job_count {
                0 | 1 => String::new(),
                _ => format!("{} of {job_count}: ", job_index + 1),
            };
            progress_bar.set_message(format!("{prefix}{}", input_path.display()));
            let report_progress = |fraction: f64| {
                let position = (f64::from(job_index) + fraction) * PROGRESS_STEPS_PER_JOB as f64;
                progress_bar.set_position(position as u64)
            };
            let send_to_write_stage = |state| {
                let message = StageMessage { input_path: input_path.clone(), output_path, state };
                drop(write_sender.send(message));
            };
            let Ok(Some(OpenedJob { files, blocks, open_duration })) = state else {
                send_to_write_stage(state.map(|_| None));
                continue;
            };
            let JobFiles { header, is_complex, writer, output, sidecars } = files;
            let writer = Arc::new(writer);
            let (block_sender, block_receiver) = sync_channel(0);
            let (summary_sender, summary_receiver) = channel();
            send_to_write_stage(Ok(Some(PendingWrite {
                writer: writer.clone(),
                output,
                sidecars,
                block_receiver,
                summary_receiver,
                start_time: Instant::now() - open_duration,
            })));
            let is_writer_closed = Cell::new(false);
            let result = process_job(JobContext {
                input_path: &input_path,
                header: &header,
                is_complex,
                writer: &writer,
                blocks,
                report_progress: &report_progress,
                block_sender,
                is_writer_closed: &is_writer_closed,
            });
            // After a write error, `result` is only `WriterClosed`, which would hide the cause.
            if !is_writer_closed.get() {
                drop(summary_sender.send(result));
            }
        }
    }

    /// Writes each output, and prints its summary or its error. A failed job does not stop the
    /// remaining jobs.
    fn run_write_stage(
        &self,
        write_receiver: Receiver<StageMessage<PendingWrite<T>>>,
        job_count: usize,
    ) -> CliResult<()> {
        let mut failure_count = 0;
        for StageMessage { input_path, output_path, state } in write_receiver {
            let result =
                state.and_then(|pending| pending.map(PendingWrite::write_output).transpose());
            let JobSummary { message, details } = match result {
                Ok(Some(summary)) => summary,
                Ok(None) => JobSummary {
                    message: "up to date, skipped".into(),
                    details: json!({ "skipped": true }),
                },
                Err(error) if job_count == 1 => return Err(error),
                Err(error) => {
                    print_error(&error);
                    failure_count += 1;
                    continue;
                }
            };
            log::info!("{}: {message}", output_path.display());
            if self.global.json {
                let mut record: Map<_, _> = [("input", input_path), ("output", output_path)]
                    .into_iter()
                    .map(|(key, path)| (key.into(), format_path(path).into()))
                    .collect();
                record.extend(details.as_object().cloned().unwrap_or_default());
                print_json(record)?;
            }
        }
        ensure!(failure_count == 0, CliError::BatchFailed { failure_count, job_count });
        Ok(())
    }
}

impl<T: Pod> PendingWrite<T> {
    /// Writes the received blocks, and returns the job's summary with the elapsed time added.
    fn write_output(self) -> CliResult<JobSummary> {
        let write_result = self.writer.write(self.block_receiver.into_iter().map(Ok), self.output);
        // A processing error takes precedence, because the writer only sees missing samples.
        let summary = self.summary_receiver.recv().ok().transpose()?;
        write_result?;
        self.sidecars.into_iter().try_for_each(SidecarCopy::write_file)?;
        let JobSummary { message, mut details } =
            summary.expect("the process stage sends a summary unless writing failed");
        let seconds = self.start_time.elapsed().as_secs_f64();
        details["seconds"] = seconds.into();
        Ok(JobSummary { message: format!("{message}, {seconds:.2} s"), details })
    }
}
