//! Errors in reading or writing a file, before its path is attached.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use pgdl_core::{ErrorKind, OutOfMemoryError};

use super::{CastError, DicomError, Error, NiftiError, NpyError, PngError, TiffError};

const WRITABLE_EXTENSIONS: &str = ".nii, .nii.gz, .hdr, .npy, .tif, .ome.tif or .png";
/// The maximum number of series that a message lists.
const MAX_LISTED_SERIES: usize = 30;

/// The reason for which a file cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The operating system could not read the file.
    #[error("cannot be read: {0}")]
    Read(io::Error),
    /// The input is a directory, a device or a pipe.
    #[error("not a regular file; specify an image file")]
    InputNotRegularFile,
    /// The input has a size of 0 bytes.
    #[error("the file is empty; copy or export it again")]
    Empty,
    /// The file is shorter than its header specifies.
    #[error("the file is truncated; copy or export it again")]
    Truncated,
    /// The bytes violate the format. The field is the decoder's diagnostic.
    #[error(
        "the file is corrupt, or its format does not match its extension ({0}); \
         check its name, or copy or export it again"
    )]
    Malformed(String),
    /// The path contains no series of the requested name.
    #[error("there is no series {name} in this list:{}", format_series_list(available_series))]
    UnknownSeries {
        /// The requested name.
        name: String,
        /// The name and summary of each series at the path.
        available_series: Vec<(String, String)>,
    },
    /// The path contains several series, and none was selected.
    #[error(
        "there are {} series; select one of them, or convert it first:{}",
        available_series.len(),
        format_series_list(available_series)
    )]
    AmbiguousSeries {
        /// The name and summary of each series at the path.
        available_series: Vec<(String, String)>,
    },
    /// A complex file was opened as a real image.
    #[error(
        "complex values are supported only for denoising and MRI reconstruction; save the magnitude"
    )]
    UnexpectedComplexValues,
    /// A real file was opened as a complex image.
    #[error("the values are real and have no phase; expected a complex NPY or NIfTI file")]
    UnexpectedRealValues,
    /// The operating system could not write the file.
    #[error("cannot be written: {0}; choose a writable directory with enough free space")]
    Write(io::Error),
    /// The output exists, and overwriting was not requested.
    #[error("already exists")]
    AlreadyExists,
    /// The output path is a directory, a device or a pipe.
    #[error("is a directory or a special file; specify a regular file")]
    OutputNotRegularFile,
    /// The parent directory of the output does not exist.
    #[error("the output directory does not exist; create it first")]
    MissingOutputDirectory,
    /// The extension of the output is not that of an image format.
    #[error("unknown image format; the file name must end in {WRITABLE_EXTENSIONS}")]
    UnknownOutputFormat,
    /// The extension of the output is that of DICOM.
    #[error("DICOM can be read but not written; the file name must end in {WRITABLE_EXTENSIONS}")]
    DicomOutput,
    /// The output of a complex image is not an NPY file.
    #[error("complex values can be written only as .npy")]
    ComplexOutputFormat,
    /// The values cannot be converted to the data type of the output.
    #[error("{0}; choose another `dtype`, or omit it")]
    Cast(CastError),
    /// A valid DICOM file or series cannot be used.
    #[error(transparent)]
    Dicom(#[from] DicomError),
    /// A valid NIfTI file cannot be used, or an image cannot be written as NIfTI.
    #[error(transparent)]
    Nifti(#[from] NiftiError),
    /// A valid NPY file cannot be used.
    #[error(transparent)]
    Npy(#[from] NpyError),
    /// A valid PNG file cannot be used, or an image cannot be written as PNG.
    #[error(transparent)]
    Png(#[from] PngError),
    /// A valid TIFF file cannot be used, or an image cannot be written as TIFF.
    #[error(transparent)]
    Tiff(#[from] TiffError),
    /// The image in the file cannot be created, for example for lack of memory.
    #[error(transparent)]
    Image(Box<Error>),
}

pub(crate) type FileResult<T> = Result<T, FileError>;

impl FileError {
    /// Attaches `path`, unless the error already has one.
    pub fn with_path(self, path: &Path) -> Error {
        match self {
            Self::Image(error) if matches!(*error, Error::File { .. }) => *error,
            cause => Error::File { path: path.to_owned(), cause },
        }
    }

    /// Returns the class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Read(error) => error.kind().into(),
            Self::Write(_) | Self::OutputNotRegularFile => ErrorKind::Io,
            Self::AlreadyExists => ErrorKind::AlreadyExists,
            Self::MissingOutputDirectory => ErrorKind::NotFound,
            Self::Dicom(error) => error.kind(),
            Self::Nifti(error) => error.kind(),
            Self::Tiff(error) => error.kind(),
            Self::Image(error) => error.kind(),
            _ => ErrorKind::InvalidInput,
        }
    }
}

impl From<OutOfMemoryError> for FileError {
    fn from(error: OutOfMemoryError) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
                Self::Malformed(error.to_string())
            }
            _ => Self::Read(error),
        }
    }
}

impl From<Error> for FileError {
    fn from(error: Error) -> Self {
        Self::Image(Box::new(error))
    }
}

/// Formats the name and summary of each of `series` on an indented line.
fn format_series_list(series: &[(String, String)]) -> String {
    let listed_series = series.iter().take(MAX_LISTED_SERIES);
    let lines: String =
        listed_series.map(|(name, summary)| format!("\n  {name}: {summary}")).collect();
    match series.len().saturating_sub(MAX_LISTED_SERIES) {
        0 => lines,
        omitted_count => format!("{lines}\n  and {omitted_count} more"),
    }
}

/// Calls `decode` and converts a panic to an error. Some codec libraries panic on corrupt files,
/// which must not abort a batch.
pub(crate) fn catch_decoder_panic<T>(decode: impl FnOnce() -> FileResult<T>) -> FileResult<T> {
    catch_unwind(AssertUnwindSafe(decode))
        .unwrap_or_else(|_| Err(FileError::Malformed("the decoder panicked".into())))
}

/// Returns [`FileError::Malformed`] with a formatted reason.
macro_rules! malformed {
    ($($reason:tt)+) => {
        return Err($crate::error::file::FileError::Malformed(format!($($reason)+)))
    };
}

pub(crate) use malformed;
