//! Reading and writing images. The extension selects the format, case-insensitively.
//!
//! | Format | Extensions | Writable |
//! |---|---|---|
//! | NIfTI-1, NIfTI-2 | `.nii`, `.hdr` with `.img`, each also with `.gz` | Yes |
//! | DICOM | A directory, `.dcm`, or any other name | No |
//! | TIFF, with ImageJ's or OME's axes | `.tif`, `.tiff`, `.ome.tif`, `.btf` | Yes |
//! | NumPy | `.npy` | Yes |
//! | BART, for complex arrays | `.cfl` with `.hdr` | No |
//! | PNG | `.png` | Yes |
//!
//! [`read`] and [`write`](fn@write) process a whole [`Image`]. A [`Source`] and a [`Writer`] stream
//! blocks of samples, and can preserve their data type:
//!
//! ```no_run
//! use pgdl_image::io::{self, Output, Overwrite, Writer};
//!
//! let source = io::open("dicom/", &Default::default())?;
//! let output = Output::new("scan.nii.gz", Overwrite::Refuse)?;
//! let writer = Writer::lossless(source.header(), output.path(), None)?;
//! writer.write(source.stored_blocks(), output)?;
//! # Ok::<(), pgdl_image::Error>(())
//! ```

mod array;
mod atomic_file;
mod cast;
mod cfl;
pub mod complex;
mod data_exchange;
mod dicom;
mod format;
mod gzip;
mod input;
mod jpeg;
mod nifti;
mod npy;
mod output;
mod packbits;
pub mod png;
mod series;
mod source;
mod tiff;
mod writer;

use std::path::Path;

pub use self::array::ArrayInfo;
pub use self::atomic_file::remove_temp_files_and_exit;
pub use self::axes::Axes;
pub use self::complex::{ComplexImage, ComplexPart};
pub use self::data_exchange::DataExchangeScan;
pub use self::format::{get_bids_sidecars, get_image_stem, is_single_file_output};
pub use self::geometry::{Geometry, LengthUnit};
pub use self::header::Header;
pub use self::nifti::resolve_image_files;
pub use self::output::{Output, Overwrite};
pub use self::png::write_rgb;
pub use self::samples::Dtype;
pub use self::series::{ReadOptions, Series};
pub use self::source::Source;
pub use self::writer::Writer;

use self::format::ImageFormat;
use self::writer::detect_writable_format;
pub use crate::buffer;
use crate::error::{FileError, PngError};
pub use crate::header::{self, axes, layout, samples, transpose};
use crate::header::{geometry, history};
use crate::{Image, Result};

/// Reads the header of the only image at `path`. Use [`Series`] to select one of several.
pub fn open(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Source> {
    Series::find_by_names(path, &[])?[0].open(options)
}

/// Reads the only image at `path`.
///
/// Fails with [`Error::File`](crate::Error::File) if the file is truncated, corrupt, in another
/// format, or too large for the available memory.
pub fn read(path: impl AsRef<Path>) -> Result<Image> {
    open(path, &ReadOptions::default())?.read()
}

/// Writes `image` in the format that the extension of `output` selects, as `float32` if the
/// format supports it. [`Writer::new_for_floats`] describes the conversion otherwise.
pub fn write(image: &Image, output: Output) -> Result<()> {
    Writer::new_for_floats(image.header(), output.path(), None)?
        .write(image.iter_blocks().map(Ok), output)
}

/// Checks that the format of `path` is writable.
pub fn validate_output_format(path: &Path) -> Result<()> {
    detect_writable_format(path).map(drop)
}

/// Checks that the format of `path` can store the shape in `header`, regardless of the values.
pub fn validate_output_shape(header: &Header, path: &Path) -> Result<()> {
    Writer::new_for_floats(&header.without_alpha(), path, Some(Dtype::Uint16)).map(drop)
}

/// Checks that the format of `path` is writable and can store floating-point images of any shape.
pub fn validate_float_format(path: &Path) -> Result<()> {
    match detect_writable_format(path)? {
        ImageFormat::Png => Err(FileError::from(PngError::FloatOutput).with_path(path)),
        _ => Ok(()),
    }
}

/// Checks, without disk access, that the format of `path` is writable and can store `image`.
pub fn validate_image_writable(image: &Image, path: &Path) -> Result<()> {
    let writer = Writer::new_for_floats(image.header(), path, None)?;
    writer.validate_samples(image.iter_blocks())
}
