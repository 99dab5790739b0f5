//! BART's format: `complex64` samples in Fortran order in a `.cfl` file, and their shape in a `.hdr` file.

use std::io::Read;
use std::path::Path;

use super::axes::ImageAxis;
use super::complex::ComplexPart;
use super::header::{AxisSource, Header, SourceFormat};
use super::input::{ByteSource, InputFile, RawDecoder, validate_shape};
use super::layout::{ImageLayout, build_fortran_order};
use super::samples::{Dtype, Endian, SampleEncoding};
use super::source::OpenedImage;
use crate::error::file::{FileError, FileResult, malformed};

/// The shape is on the second line. The rest of a header records commands and file names.
const MAX_HEADER_BYTES: u64 = 4096;
/// BART's dimension of the time points.
const TIME_DIMENSION: usize = 10;

/// Reads the header of the `.cfl` file at `path`. `part` selects one part of its samples.
pub(crate) fn open_cfl(path: &Path, part: Option<ComplexPart>) -> FileResult<OpenedImage> {
    let (input, header_path, mut bytes) =
        (InputFile::open(path)?, path.with_extension("hdr"), Vec::new());
    let header_file = InputFile::open(&header_path)
        .map_err(|error| FileError::from(error.with_path(&header_path)))?;
    header_file.file.take(MAX_HEADER_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let line =
        text.lines().skip_while(|line| !line.contains("Dimensions")).nth(1).unwrap_or_default();
    let sizes: Option<Vec<usize>> = line.split_whitespace().map(|size| size.parse().ok()).collect();
    let Some(sizes) = sizes.filter(|sizes| !sizes.is_empty()) else {
        malformed!("the .hdr file has no line of sizes after \"# Dimensions\"")
    };
    let name_dimension = |dimension: usize| match dimension {
        0..3 => ImageAxis::SPATIAL[dimension],
        3 => ImageAxis::Channel,
        TIME_DIMENSION => ImageAxis::Time,
        _ => ImageAxis::Other,
    };
    let axes = sizes.iter().enumerate().filter(|&(dimension, &size)| dimension < 2 || size != 1);
    let (axes, shape): (Vec<_>, Vec<_>) =
        axes.map(|(dimension, &size)| (name_dimension(dimension), size)).unzip();
    let component_count = RawDecoder::get_component_count(true, part)?;
    input.validate_byte_range(
        0,
        (validate_shape(&shape)? * component_count * size_of::<f32>()) as u64,
    )?;
    let order = build_fortran_order(shape.len());
    let layout = ImageLayout::new(shape, axes, &order);
    let header = Header {
        axis_source: AxisSource::File,
        ..Header::new(layout, SampleEncoding::from_dtype(Dtype::Float32), SourceFormat::Npy)
    };
    let decoder = RawDecoder {
        source: ByteSource::File(input, 0),
        order,
        endian: Endian::Little,
        sample_bytes: size_of::<f32>(),
    };
    Ok(OpenedImage { header, decoder: decoder.into_decoder(part) })
}
