//! Opens the slices of one series as an image, and decodes them in parallel.

use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::vec::IntoIter;

use pgdl_core::ensure;
use rayon::prelude::*;

use super::DicomSummary;
use super::instance::parse_modality;
use super::slices::DicomSlice;
use super::stack::SliceStack;
use super::value_transform::ValueTransform;
use crate::error::DicomError;
use crate::error::file::FileResult;
use crate::io::axes::ImageAxis;
use crate::io::buffer::allocate_zeroed;
use crate::io::header::{Header, SourceFormat};
use crate::io::input::InputFile;
use crate::io::layout::{AxisOrder, ImageLayout, build_c_order};
use crate::io::samples::SampleEncoding;
use crate::io::source::{OpenedImage, SampleDecoder};

struct DicomFrame {
    slice: DicomSlice,
    value_transform: ValueTransform,
    /// The fragment ranges of all frames in the same file.
    fragment_ranges: Arc<[Range<usize>]>,
}

/// Attaches the path of the file of `slice` to an error, since a series may have many files.
fn add_path_context<T>(slice: &DicomSlice, result: FileResult<T>) -> FileResult<T> {
    result.map_err(|error| error.with_path(&slice.instance.path).into())
}

/// Sorts `slices` into an image, and builds its header and decoder.
pub fn open_series(
    slices: Vec<DicomSlice>,
    allows_uneven_spacing: bool,
) -> FileResult<OpenedImage> {
    let stack = SliceStack::new(slices, allows_uneven_spacing)?;
    let sidecars = super::bids::format_sidecars(&stack);
    let SliceStack { slices, outer_axes, axis_source, geometry } = stack;
    let mut per_file_cache = HashMap::new();
    let mut build_frame = |slice: &DicomSlice| {
        let instance = &slice.instance;
        let (lookup_tables, fragment_ranges) = match per_file_cache.entry(Arc::as_ptr(instance)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let fragment_ranges = instance
                    .pixel_data
                    .find_fragment_ranges(&instance.path, instance.frame_count)?;
                entry.insert((
                    ValueTransform::parse_lookup_tables(instance)?,
                    Arc::<[_]>::from(fragment_ranges),
                ))
            }
        }
        .clone();
        let value_transform = lookup_tables
            .map_or_else(|| ValueTransform::parse_rescale(instance, slice.frame_index), Ok)?;
        Ok(DicomFrame { slice: slice.clone(), value_transform, fragment_ranges })
    };
    let frames: Vec<DicomFrame> = slices
        .iter()
        .map(|slice| add_path_context(slice, build_frame(slice)))
        .collect::<FileResult<_>>()?;
    let channel_count = frames[0].value_transform.output_channel_count();
    ensure!(
        frames.iter().all(|frame| frame.value_transform.output_channel_count() == channel_count),
        DicomError::InconsistentPalette
    );

    let first_instance = &slices[0].instance;
    let [width, height] = first_instance.slice_size();
    let samples_per_pixel = first_instance.pixel_data.dimensions[2] * channel_count;
    let axes = outer_axes.into_iter().chain([
        (ImageAxis::Y, height),
        (ImageAxis::X, width),
        (ImageAxis::Sample, samples_per_pixel),
    ]);
    let layout = ImageLayout::from_axis_sizes(axes).squeeze_axes(|axis| axis > ImageAxis::Y);
    let encoding =
        ValueTransform::find_common_encoding(frames.iter().map(|frame| &frame.value_transform));
    let summary = DicomSummary {
        modality: parse_modality(&first_instance.shared_attributes),
        file_count: per_file_cache.len(),
        sidecars,
    };
    let decoder = DicomFrameDecoder {
        samples_per_frame: layout.sample_count() / frames.len(),
        remaining_frames: frames.into_iter(),
        encoding,
    };
    let header = Header {
        axis_source,
        geometry,
        ..Header::new(layout, encoding, SourceFormat::Dicom(Arc::new(summary)))
    };
    Ok(OpenedImage { header, decoder: Box::new(decoder) })
}

struct DicomFrameDecoder {
    remaining_frames: IntoIter<DicomFrame>,
    samples_per_frame: usize,
    encoding: SampleEncoding,
}

impl SampleDecoder for DicomFrameDecoder {
    fn negotiate_order(&mut self, layout: &ImageLayout) -> (AxisOrder, usize) {
        (build_c_order(layout.shape().len()), self.samples_per_frame)
    }

    fn decode_samples(&mut self, output: &mut [u8]) -> FileResult<()> {
        let encoding = self.encoding;
        let frame_bytes = self.samples_per_frame * encoding.dtype.size_bytes();
        let frames: Vec<DicomFrame> =
            self.remaining_frames.by_ref().take(output.len() / frame_bytes).collect();
        output.par_chunks_mut(frame_bytes).zip(frames).try_for_each(|(frame_output, frame)| {
            add_path_context(&frame.slice, frame.decode_samples(encoding, frame_output))
        })
    }
}

impl DicomFrame {
    /// Decodes the frame into `output`, converted to `encoding`.
    fn decode_samples(&self, encoding: SampleEncoding, output: &mut [u8]) -> FileResult<()> {
        if self.value_transform.has_encoding(encoding) {
            return self.decode_stored_samples(output);
        }
        let sample_count = output.len()
            / encoding.dtype.size_bytes()
            / self.value_transform.output_channel_count();
        let mut stored_samples =
            allocate_zeroed(sample_count * self.slice.instance.pixel_data.dtype.size_bytes())?;
        self.decode_stored_samples(&mut stored_samples)?;
        self.value_transform.transform_samples(&stored_samples, encoding.dtype, output);
        Ok(())
    }

    /// Decodes the frame into `output` without the value transform, and unpacks any mosaic.
    fn decode_stored_samples(&self, output: &mut [u8]) -> FileResult<()> {
        let DicomSlice { instance, frame_index, .. } = &self.slice;
        let (input, pixel_data) = (InputFile::open(&instance.path)?, &instance.pixel_data);
        let Some(mosaic) = instance.mosaic else {
            return pixel_data.decode_frame(&input, *frame_index, &self.fragment_ranges, output);
        };
        let ([width, _, samples_per_pixel], sample_bytes) =
            (pixel_data.dimensions, pixel_data.dtype.size_bytes());
        let mut mosaic_frame = allocate_zeroed(pixel_data.samples_per_frame() * sample_bytes)?;
        pixel_data.decode_frame(&input, *frame_index, &self.fragment_ranges, &mut mosaic_frame)?;
        mosaic.unpack_slices(&mosaic_frame, width, samples_per_pixel * sample_bytes, output);
        Ok(())
    }
}
