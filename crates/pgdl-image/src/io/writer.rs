//! Writes an image in blocks, in the axis order and data type that its format requires.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, cast_slice};
use pgdl_core::ensure;

use super::buffer::{BLOCK_BYTES, allocate_zeroed};
use super::cast::{CastPolicy, CastStatistics, SampleCast};
use super::format::ImageFormat;
use super::header::{Header, SourceFormat};
use super::layout::AxisOrder;
use super::samples::{Dtype, SampleEncoding};
use super::transpose::TransposePlan;
use super::{Output, nifti, npy, png, tiff};
use crate::error::cast::format_range;
use crate::error::file::{FileError, FileResult};
use crate::error::{CastError, PngError};
use crate::{Error, Result};

/// The image and data type from which a format builds a [`WritePlan`].
pub(crate) struct WriteRequest<'a> {
    pub header: &'a Header,
    pub dtype: Option<Dtype>,
    pub is_lossless: bool,
}

impl WriteRequest<'_> {
    /// Selects the encoding of the output. Integers keep the slope and intercept of their source if
    /// the format `supports_scaling`.
    pub fn select_encoding(&self, supports_scaling: bool) -> SampleEncoding {
        let source_encoding = self.header.encoding;
        let dtype = self.dtype.unwrap_or(match self.is_lossless {
            true if supports_scaling => source_encoding.dtype,
            true => source_encoding.select_physical_dtype(),
            false => Dtype::Float32,
        });
        let keeps_scaling = supports_scaling
            && dtype == source_encoding.dtype
            && (self.is_lossless || dtype.is_integer());
        if keeps_scaling { source_encoding } else { SampleEncoding::from_dtype(dtype) }
    }
}

/// A callback that writes all samples, in the axis order and encoding of a [`WritePlan`] and in
/// native byte order.
pub(crate) type SampleWriter<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;
type ContainerWriter = dyn Fn(Output, SampleWriter) -> Result<()> + Send + Sync;

/// The axis order, encoding and container in which a format stores an image.
pub(crate) struct WritePlan {
    pub order: AxisOrder,
    pub encoding: SampleEncoding,
    /// The minimum and maximum stored value, if the range is narrower than that of the data type.
    pub limits: Option<[f64; 2]>,
    /// Writes the file, calling the [`SampleWriter`] for the samples.
    pub write_container: Box<ContainerWriter>,
}

impl WritePlan {
    pub fn new(
        order: AxisOrder,
        encoding: SampleEncoding,
        write_container: impl Fn(Output, SampleWriter) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { order, encoding, limits: None, write_container: Box::new(write_container) }
    }
}

/// A writer of one image to one path. Creating it does not access the disk.
pub struct Writer {
    path: PathBuf,
    plan: WritePlan,
    cast: SampleCast,
    transpose_plan: TransposePlan,
    sample_count: usize,
    /// Whether the quantization step of the source is at least that of the output.
    is_source_quantized: bool,
}

impl Writer {
    /// Creates a writer for the samples of [`Source::stored_blocks`](super::Source::stored_blocks).
    /// They keep their data type unless `dtype` or the format requires another, and writing fails if
    /// any value would change.
    pub fn lossless(header: &Header, path: &Path, dtype: Option<Dtype>) -> Result<Self> {
        Self::new(&WriteRequest { header, dtype, is_lossless: true }, path)
    }

    /// Creates a writer for `f32` values. They are stored as `float32` unless `dtype` or the format
    /// requires another data type.
    ///
    /// For an integer type the values are rounded, and writing fails if the rounding error exceeds
    /// 1/64 of their range. Values outside the limits of the type are an error, unless the integer
    /// type of the source is within those limits too: then they are clamped, with a warning.
    pub fn new_for_floats(header: &Header, path: &Path, dtype: Option<Dtype>) -> Result<Self> {
        Self::new(&WriteRequest { header, dtype, is_lossless: false }, path)
    }

    fn new(request: &WriteRequest, path: &Path) -> Result<Self> {
        let (header, format) = (request.header, detect_writable_format(path)?);
        let plan = match format {
            ImageFormat::Nifti { is_pair, is_gzipped } => {
                nifti::build_write_plan(request, is_pair, is_gzipped)
            }
            ImageFormat::Png => png::build_write_plan(request),
            ImageFormat::Tiff { is_ome } => tiff::build_write_plan(request, is_ome),
            ImageFormat::Npy | ImageFormat::Dicom | ImageFormat::Cfl => {
                Ok(npy::build_write_plan(request))
            }
        };
        let plan = plan.map_err(|error| error.with_path(path))?;
        let (source_encoding, target_encoding) = (header.encoding, plan.encoding);
        let limits = plan.limits.unwrap_or(target_encoding.dtype.limits());
        let is_source_integer = source_encoding.dtype.is_integer();
        let [source_min, source_max] = source_encoding.physical_limits();
        let [target_min, target_max] = target_encoding.physical_limits();
        let policy = match request.is_lossless {
            true => CastPolicy::Exact,
            false if is_source_integer && target_min <= source_min && source_max <= target_max => {
                CastPolicy::Clamp
            }
            false => CastPolicy::Round,
        };
        let wrap_error: fn(CastError) -> FileError = match format {
            ImageFormat::Png => |error| PngError::Cast(error).into(),
            _ => FileError::Cast,
        };
        if request.is_lossless {
            warn_about_dropped_metadata(header, format, path);
        }
        let from = if request.is_lossless { source_encoding } else { SampleEncoding::FLOAT32 };
        Ok(Self {
            path: path.to_owned(),
            cast: SampleCast { from, to: target_encoding, limits, policy, wrap_error },
            transpose_plan: header.layout.plan_transpose(header.layout.order(), &plan.order),
            sample_count: header.layout.sample_count(),
            is_source_quantized: is_source_integer
                && source_encoding.slope.abs() >= target_encoding.slope.abs(),
            plan,
        })
    }

    /// Clamps values to the limits of the data type, with a warning, regardless of the source's type.
    ///
    /// Use it for results that overshoot slightly, after checking their input with
    /// [`Writer::validate_values`].
    pub fn with_clamping(mut self) -> Self {
        self.cast.policy = CastPolicy::Clamp;
        self
    }

    /// Checks that `values`, which are some or all of the image's, can be written without clamping.
    pub fn validate_values(&self, values: &[f32]) -> Result<()> {
        self.validate_samples_with_cast(
            SampleCast { policy: CastPolicy::Round, ..self.cast },
            [values],
        )
    }

    /// Checks that [`Writer::write`] would accept the values in `blocks`.
    pub(crate) fn validate_samples<'a>(
        &self,
        blocks: impl Iterator<Item = &'a [f32]>,
    ) -> Result<()> {
        self.validate_samples_with_cast(self.cast, blocks)
    }

    fn validate_samples_with_cast<'a>(
        &self,
        cast: SampleCast,
        blocks: impl IntoIterator<Item = &'a [f32]>,
    ) -> Result<()> {
        let (mut statistics, mut sample_count) = (CastStatistics::EMPTY, 0);
        let validate_blocks = || {
            for block in blocks.into_iter().flat_map(|block| block.chunks(BLOCK_BYTES)) {
                cast.convert_block(cast_slice(block), &mut statistics)?;
                sample_count += block.len();
            }
            match sample_count == self.sample_count {
                true => self.validate_rounding_error(&statistics),
                false => Ok(()),
            }
        };
        validate_blocks().map_err(|error| error.with_path(&self.path))
    }

    fn validate_rounding_error(&self, statistics: &CastStatistics) -> FileResult<()> {
        if self.is_source_quantized {
            Ok(())
        } else {
            self.cast.validate_rounding_error(statistics)
        }
    }

    /// Writes consecutive `blocks` of any size to `output`. If a block is an error, no file is created.
    pub fn write<T: Pod>(
        &self,
        blocks: impl IntoIterator<Item = Result<impl AsRef<[T]>>>,
        output: Output,
    ) -> Result<()> {
        let (mut blocks, mut statistics) = (blocks.into_iter(), CastStatistics::EMPTY);
        let to_io_error = |error: FileError| io::Error::other(error.with_path(&self.path));
        let input_sample_bytes = self.cast.from.dtype.size_bytes();
        (self.plan.write_container)(output, &mut |file| {
            let output_sample_bytes = self.plan.encoding.dtype.size_bytes();
            let mut writer =
                TransposingWriter::new(&self.transpose_plan, output_sample_bytes, file);
            let mut byte_count = 0;
            for block in &mut blocks {
                let block = block.map_err(io::Error::other)?;
                let bytes: &[u8] = cast_slice(block.as_ref());
                byte_count += bytes.len();
                let chunk_bytes = if self.cast.is_identity() { usize::MAX } else { BLOCK_BYTES };
                for chunk in bytes.chunks(chunk_bytes) {
                    let converted = self.cast.convert_block(chunk, &mut statistics);
                    writer.write(&converted.map_err(to_io_error)?)?;
                }
            }
            self.validate_sample_count(byte_count / input_sample_bytes)
                .and_then(|()| self.validate_rounding_error(&statistics))
                .map_err(to_io_error)
        })?;
        if statistics.out_of_range_count > 0 {
            log::warn!(
                "{}: {} values were clamped to the range of {}, {}",
                self.path.display(),
                statistics.out_of_range_count,
                self.cast.to.dtype,
                format_range(self.cast.compute_physical_range(self.cast.limits))
            );
        }
        Ok(())
    }

    fn validate_sample_count(&self, actual: usize) -> FileResult<()> {
        let expected = self.sample_count;
        ensure!(actual == expected, Error::SampleCountMismatch { expected, actual });
        Ok(())
    }
}

/// Detects the format of `path` from its extension. Fails unless that format is writable.
pub(crate) fn detect_writable_format(path: &Path) -> Result<ImageFormat> {
    match ImageFormat::from_path(path).filter(|&format| format != ImageFormat::Cfl) {
        Some(ImageFormat::Dicom) => Err(FileError::DicomOutput.with_path(path)),
        Some(format) => Ok(format),
        None => Err(FileError::UnknownOutputFormat.with_path(path)),
    }
}

/// Logs a warning if `format` cannot store the palette or geometry in `header`.
fn warn_about_dropped_metadata(header: &Header, format: ImageFormat, path: &Path) {
    let geometry = &header.geometry;
    let has_voxel_size = geometry.unit.is_some() && geometry.voxel_size[0].is_some();
    let has_placeholder_geometry = matches!(header.source_format, SourceFormat::Nifti(_))
        && geometry.non_identity_affine().is_none();
    let dropped_metadata = match format {
        ImageFormat::Tiff { .. } if header.is_indexed() => return,
        _ if header.is_indexed() => "palette",
        _ if has_placeholder_geometry => return,
        ImageFormat::Npy | ImageFormat::Png
            if has_voxel_size || geometry.non_identity_affine().is_some() =>
        {
            "geometry"
        }
        ImageFormat::Tiff { .. } if geometry.non_identity_affine().is_some() => {
            "position and orientation"
        }
        _ => return,
    };
    log::warn!("{}: this format cannot store the image's {dropped_metadata}", path.display());
}

/// A writer that buffers samples until a slab is complete, and then writes the slab transposed.
struct TransposingWriter<'a> {
    transpose_plan: &'a TransposePlan,
    sample_bytes: usize,
    file: &'a mut dyn Write,
    slab_buffer: Vec<u8>,
    buffered_bytes: usize,
}

impl<'a> TransposingWriter<'a> {
    fn new(
        transpose_plan: &'a TransposePlan,
        sample_bytes: usize,
        file: &'a mut dyn Write,
    ) -> Self {
        Self { transpose_plan, sample_bytes, file, slab_buffer: Vec::new(), buffered_bytes: 0 }
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        if self.transpose_plan.is_identity() {
            return self.file.write_all(bytes);
        }
        let sample_bytes = self.sample_bytes;
        let slab_bytes = self.transpose_plan.slab_sample_count() * sample_bytes;
        while !bytes.is_empty() {
            let prefix;
            (prefix, bytes) = bytes.split_at(bytes.len().min(slab_bytes - self.buffered_bytes));
            if prefix.len() < slab_bytes {
                if self.slab_buffer.is_empty() {
                    self.slab_buffer = allocate_zeroed(slab_bytes).map_err(io::Error::other)?;
                }
                self.slab_buffer[self.buffered_bytes..][..prefix.len()].copy_from_slice(prefix);
                self.buffered_bytes = (self.buffered_bytes + prefix.len()) % slab_bytes;
            }
            if self.buffered_bytes == 0 {
                let slab = if prefix.len() == slab_bytes { prefix } else { &self.slab_buffer };
                let chunk_plans = self.transpose_plan.split_into_chunks(BLOCK_BYTES / sample_bytes);
                for (offset, chunk_plan) in chunk_plans {
                    let mut chunk = allocate_zeroed(chunk_plan.slab_sample_count() * sample_bytes)
                        .map_err(io::Error::other)?;
                    let source = &slab[offset * sample_bytes..];
                    chunk_plan.transpose_bytes(sample_bytes, source, &mut chunk);
                    self.file.write_all(&chunk)?;
                }
            }
        }
        Ok(())
    }
}
