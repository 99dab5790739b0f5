//! Complex arrays, which NPY, NIfTI and BART files can store. The real and imaginary parts are read separately.

use std::path::Path;

use num_complex::Complex32;
use pgdl_core::ensure;

use super::buffer::allocate_zeroed;
use super::format::ImageFormat;
use super::input::RawDecoder;
use super::layout::{AxisOrder, ImageLayout};
use super::source::SampleDecoder;
use super::{Header, Output, ReadOptions, npy, open};
use crate::error::file::{FileError, FileResult};
use crate::{Image, Result};

/// An array of complex numbers.
#[derive(Clone, Debug)]
pub struct ComplexImage {
    real: Image,
    imaginary: Vec<f32>,
}

impl ComplexImage {
    /// Creates a complex image with the axes and geometry of `real`. Fails unless `imaginary` has
    /// the same shape.
    pub fn new(real: Image, imaginary: &Image) -> Result<Self> {
        let imaginary = imaginary.reorder_to_match(&real)?.samples().to_vec();
        Ok(Self { real, imaginary })
    }

    /// Creates a complex image from `samples` in the memory order of `header`.
    pub fn from_samples(header: Header, samples: &[Complex32]) -> Result<Self> {
        let (real, imaginary) = samples.iter().map(|sample| (sample.re, sample.im)).unzip();
        Ok(Self { real: Image::from_frames(header, real)?, imaginary })
    }

    /// Reads an NPY, NIfTI or BART `.cfl` file of complex values.
    pub fn read(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let path = path.as_ref();
        let read_part =
            |part| open(path, &ReadOptions { complex_part: Some(part), ..options.clone() })?.read();
        if !matches!(
            ImageFormat::from_path(path),
            Some(ImageFormat::Npy | ImageFormat::Cfl | ImageFormat::Nifti { .. })
        ) {
            // An error in opening the file takes precedence.
            open(path, options)?;
            return Err(FileError::UnexpectedRealValues.with_path(path));
        }
        Ok(Self {
            real: read_part(ComplexPart::Real)?,
            imaginary: read_part(ComplexPart::Imaginary)?.into_samples(),
        })
    }

    /// Writes an NPY file of `complex64`.
    pub fn write(&self, output: Output) -> Result<()> {
        ensure!(
            ImageFormat::from_path(output.path()) == Some(ImageFormat::Npy),
            FileError::ComplexOutputFormat.with_path(output.path())
        );
        npy::write_complex(self.real.header(), &self.iter_samples().collect::<Vec<_>>(), output)
    }

    /// Returns the real part, which has the axes and geometry.
    #[inline]
    pub fn real(&self) -> &Image {
        &self.real
    }

    /// Returns the imaginary part, in the memory order of the real part.
    #[inline]
    pub fn imaginary(&self) -> &[f32] {
        &self.imaginary
    }

    /// Appends a processing step to the history. See [`Header::append_history`].
    pub fn append_history(&mut self, command: &str, settings: serde_json::Value) {
        self.real.append_history(command, settings);
    }

    /// Returns the samples in the memory order of `layout`, which must have the same shape.
    pub fn reorder_samples(&self, layout: &ImageLayout) -> Vec<Complex32> {
        let plan = layout.plan_transpose(self.real.header().layout.order(), layout.order());
        plan.transpose_to_vec(&self.iter_samples().collect::<Vec<_>>())
    }

    /// Computes the CRC-32 of the real part followed by the imaginary part, in hexadecimal.
    pub fn compute_checksum(&self) -> String {
        crate::image::compute_checksum([self.real.samples(), &self.imaginary])
    }

    /// Iterates over the samples in memory order.
    pub fn iter_samples(&self) -> impl Iterator<Item = Complex32> {
        self.real.samples().iter().zip(&self.imaginary).map(|(&re, &im)| Complex32::new(re, im))
    }
}

/// One component of complex samples.
#[derive(Clone, Copy, Debug)]
pub enum ComplexPart {
    /// The real part.
    Real,
    /// The imaginary part.
    Imaginary,
}

impl RawDecoder {
    /// Returns the number of components per sample: 2 if `is_complex`, and otherwise 1. Fails unless
    /// `part` is given exactly when the samples are complex.
    pub fn get_component_count(is_complex: bool, part: Option<ComplexPart>) -> FileResult<usize> {
        match (is_complex, part) {
            (true, None) => Err(FileError::UnexpectedComplexValues),
            (false, Some(_)) => Err(FileError::UnexpectedRealValues),
            _ => Ok(1 + usize::from(is_complex)),
        }
    }

    /// Boxes this decoder. If `part` is given, the result yields only that part of complex samples.
    pub fn into_decoder(self, part: Option<ComplexPart>) -> Box<dyn SampleDecoder> {
        match part {
            Some(part) => Box::new(ComplexPartDecoder { raw_decoder: self, part }),
            None => Box::new(self),
        }
    }
}

/// A decoder that extracts one part from interleaved complex samples.
struct ComplexPartDecoder {
    raw_decoder: RawDecoder,
    part: ComplexPart,
}

impl SampleDecoder for ComplexPartDecoder {
    fn negotiate_order(&mut self, layout: &ImageLayout) -> (AxisOrder, usize) {
        self.raw_decoder.negotiate_order(layout)
    }

    fn decode_samples(&mut self, bytes: &mut [u8]) -> FileResult<()> {
        let sample_bytes = self.raw_decoder.sample_bytes;
        let mut interleaved = allocate_zeroed::<u8>(2 * bytes.len())?;
        self.raw_decoder.decode_samples(&mut interleaved)?;
        let components = interleaved.chunks(sample_bytes).skip(self.part as usize).step_by(2);
        bytes
            .chunks_mut(sample_bytes)
            .zip(components)
            .for_each(|(sample, component)| sample.copy_from_slice(component));
        Ok(())
    }

    fn finish_decoding(&mut self) -> FileResult<()> {
        self.raw_decoder.finish_decoding()
    }
}
