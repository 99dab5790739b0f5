//! Errors of the command line. Unlike the library's errors, their messages name flags.

use std::io;
use std::path::PathBuf;

use crate::error::{EngineError, ImageError};
use crate::{Error, Grid};

/// The reason for which a command failed.
#[derive(Debug, thiserror::Error)]
pub enum CliError {
    /// clap rejected the arguments, or they request the help text or the version.
    #[error(transparent)]
    Usage(#[from] clap::Error),
    /// The process received Ctrl-C or a termination signal.
    #[error("interrupted")]
    Interrupted,
    /// The global thread pool could not be created.
    #[error("cannot start the thread pool: {0}")]
    ThreadPool(#[from] rayon::ThreadPoolBuildError),

    /// A library call failed.
    #[error(transparent)]
    Library(#[from] Error),
    /// One series of an input could not be read. The message of `cause` starts with the path.
    #[error("series {name} of {cause}")]
    Series { name: String, cause: Box<Self> },
    /// `metrics` could not compare two images.
    #[error("{}: cannot be compared with {}: {cause}", test.display(), reference.display())]
    Comparison { test: PathBuf, reference: PathBuf, cause: Box<Error> },
    /// The value of `--angles` is neither a file nor a valid list or range.
    #[error("--angles: {0}")]
    InvalidAngles(Error),

    /// Writing to standard output failed.
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
    /// An output directory could not be created.
    #[error("{}: cannot create the directory: {cause}", path.display())]
    CreateDirectory { path: PathBuf, cause: io::Error },
    /// A sidecar file of an input could not be read.
    #[error("{}: cannot read the file: {cause}", path.display())]
    ReadSidecar { path: PathBuf, cause: io::Error },
    /// `--phase` was given with several inputs, or with a complex one.
    #[error("--phase requires a single input, which holds the magnitude")]
    UnexpectedPhase,
    /// There are several input images, but the output is a file.
    #[error(
        "{}: {image_count} images require an output directory, whose name ends in a slash; \
         to stack DICOM files, pass their directory as the input",
        path.display()
    )]
    OutputDirectoryRequired { path: PathBuf, image_count: usize },
    /// `--format` was given, but the output is a file.
    #[error("{}: --format requires an output directory; end this name with a slash", path.display())]
    FormatRequiresDirectory { path: PathBuf },
    /// The output of a job is its own input, and `--force` was not given.
    #[error(
        "{}: already exists, and is the input itself; choose another output, or add --force to \
         overwrite the original",
        path.display()
    )]
    InPlaceOutput { path: PathBuf },
    /// An output would overwrite a file that the command reads.
    #[error("{}: is among the inputs; choose another path for this output", path.display())]
    OutputOverwritesInput { path: PathBuf },
    /// The output of one job in a batch would overwrite the input of another.
    #[error(
        "{}: is an input, and also the output of another job; choose another output directory",
        path.display()
    )]
    BatchOutputOverwritesInput { path: PathBuf },
    /// Two output options name the same file.
    #[error("{}: is the path of two outputs; choose a different path for each", path.display())]
    DuplicateOutputPath { path: PathBuf },
    /// Two inputs of a batch map to the same output path.
    #[error(
        "{}: two inputs map to this output, {} and {}; rename one",
        path.display(),
        first_input.display(),
        second_input.display()
    )]
    OutputNameCollision { path: PathBuf, first_input: PathBuf, second_input: PathBuf },
    /// An output of a batch exists, and its history differs from the job's.
    #[error(
        "{}: already exists, but its input, settings or pgdl version differ from this run's; \
         add --force to replace it",
        path.display()
    )]
    StaleOutput { path: PathBuf },
    /// An additional output of `denoise` was requested for several inputs.
    #[error("{}: this output supports only one input; run each input separately", path.display())]
    ExtraOutputInBatch { path: PathBuf },
    /// `--series` selects several series for a command that reads one image.
    #[error("{}: this command takes one series, but --series selects {series_count}", path.display())]
    MultipleSeries { path: PathBuf, series_count: usize },

    /// The write stage of a job failed and closed its channel. It reports the cause itself.
    #[error("the write stage closed its channel")]
    WriterClosed,
    /// Some jobs of a batch failed. Their errors have been printed.
    #[error("{failure_count} of {job_count} images failed")]
    BatchFailed { failure_count: usize, job_count: usize },

    /// The model to export is neither a file nor a built-in model.
    #[error("{}: no such file, and not a built-in model such as general3d", path.display())]
    ModelNotFound { path: PathBuf },
    /// The output of `export` does not have the extension of a model format.
    #[error("{}: the file name must end in .onnx or .safetensors", path.display())]
    UnknownModelFormat { path: PathBuf },
    /// `reproduce` got several models with the same number of dimensions.
    #[error("--model names more than one {dimension_count}D model; expected at most one")]
    DuplicateModel { dimension_count: usize },
    /// The `--size` of a CT slice has a depth.
    #[error("--size is the size of one slice: expected COLUMNSxROWS, got {size}")]
    InvalidSliceSize { size: Grid },
    /// The `--size` of a projection benchmark has different width and height.
    #[error("projection workloads require square slices, got --size {size}")]
    NonSquareSlice { size: Grid },
    /// `--dump` was combined with several workloads.
    #[error("--dump takes one workload, got {workload_count}")]
    MultipleDumpWorkloads { workload_count: usize },
    /// `--dump` was combined with a file-to-file workload.
    #[error("--dump does not support file-to-file workloads")]
    UnsupportedDumpWorkload,
}

/// The result of a command, or of one of its steps.
pub type CliResult<T> = Result<T, CliError>;

impl CliError {
    /// Returns the exit status of the process: 2 for wrong usage (0 for `--help` and `--version`),
    /// 130 for an interrupt, and 1 for any other failure.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(error) => error.exit_code() as u8,
            // The shell's convention: 128 + SIGINT.
            Self::Interrupted => 130,
            _ => 1,
        }
    }

    /// Returns the library error that this error wraps, if any.
    pub fn library_error(&self) -> Option<&Error> {
        match self {
            Self::Library(error) | Self::InvalidAngles(error) => Some(error),
            Self::Comparison { cause, .. } => Some(cause),
            Self::Series { cause, .. } => cause.library_error(),
            _ => None,
        }
    }
}

impl From<EngineError> for CliError {
    fn from(error: EngineError) -> Self {
        Self::Library(error.into())
    }
}

impl From<ImageError> for CliError {
    fn from(error: ImageError) -> Self {
        Self::Library(error.into())
    }
}

/// The reason for which a numeric argument is invalid. clap adds the flag and the value.
#[derive(Debug, thiserror::Error)]
pub enum ParseNumberError {
    #[error("expected a non-negative number, such as 0.05")]
    ExpectedNonNegative,
    #[error("expected a positive number")]
    ExpectedPositive,
}
