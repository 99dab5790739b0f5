//! An in-memory image: samples and their header.

use std::slice::ChunksExact;
use std::sync::Arc;

use glam::DMat4;
use pgdl_core::ensure;

use crate::buffer::allocate_zeroed;
use crate::header::Header;
use crate::header::axes::ImageAxis;
use crate::header::layout::{ImageLayout, checked_sample_count};
use crate::header::samples::SampleEncoding;
use crate::header::{AxisSource, FormatMetadata, SourceFormat};
use crate::{Error, Grid, Result};

/// A plane or a volume of `f32` samples, with one or more frames.
#[derive(Clone, Debug)]
pub struct Image {
    header: Header,
    samples: Vec<f32>,
    /// The frames of the alpha channel. Empty if the image has none.
    alpha: Arc<[f32]>,
}

impl Image {
    /// Creates an image of one frame, without geometry, from `samples` in which x varies fastest.
    ///
    /// Fails if `grid` is empty or the number of samples does not match it.
    pub fn new(grid: Grid, samples: Vec<f32>) -> Result<Self> {
        ensure!(!grid.sizes().contains(&0), Error::EmptyShape { shape: grid.sizes().to_vec() });
        ensure!(
            checked_sample_count(&grid.sizes()) == Some(samples.len()),
            Error::GridMismatch { sample_count: samples.len(), grid }
        );
        let axis_sizes =
            ImageAxis::SPATIAL.into_iter().zip(grid.sizes()).take(grid.dimension_count()).rev();
        let layout = ImageLayout::from_axis_sizes(axis_sizes);
        let header = Header::new(layout, SampleEncoding::FLOAT32, SourceFormat::Memory);
        Self::from_frames(header, samples)
    }

    /// Creates an image from all the `blocks` that
    /// [`Source::into_frame_blocks`](crate::io::Source::into_frame_blocks) yields.
    pub fn from_blocks(
        header: Header,
        blocks: impl IntoIterator<Item = Result<Vec<f32>>>,
    ) -> Result<Self> {
        let (mut samples, mut offset) = (allocate_zeroed(header.layout.sample_count())?, 0);
        for block in blocks {
            let block = block?;
            let end = offset + block.len();
            ensure!(
                end <= samples.len(),
                Error::SampleCountMismatch { expected: samples.len(), actual: end }
            );
            samples[offset..end].copy_from_slice(&block);
            offset = end;
        }
        samples.truncate(offset);
        Self::from_frames(header, samples)
    }

    /// Creates an image from the `samples` of all frames, including alpha frames.
    pub fn from_frames(header: Header, mut samples: Vec<f32>) -> Result<Self> {
        let (actual, expected) = (samples.len(), header.layout.sample_count());
        ensure!(actual == expected, Error::SampleCountMismatch { expected, actual });
        let (voxel_count, mut alpha) = (header.grid().voxel_count(), Vec::new());
        if header.has_alpha {
            for frame_index in 0..header.frame_count() {
                let range = frame_index * voxel_count..(frame_index + 1) * voxel_count;
                match header.is_alpha_frame(frame_index) {
                    true => alpha.extend_from_slice(&samples[range]),
                    false => samples.copy_within(range, frame_index * voxel_count - alpha.len()),
                }
            }
            samples.truncate(actual - alpha.len());
        }
        Ok(Self { header, samples, alpha: alpha.into() })
    }

    /// Iterates over blocks that contain all frames, including alpha frames. This is the inverse of
    /// [`Image::from_blocks`].
    pub fn iter_blocks(&self) -> impl Iterator<Item = &[f32]> {
        let voxel_count = self.grid().voxel_count();
        let block_count = (self.alpha.len() / voxel_count).max(1);
        let mut alpha_frames = self.alpha.chunks(voxel_count);
        let color_blocks = self.samples.chunks(self.samples.len() / block_count);
        color_blocks.flat_map(move |block| [block].into_iter().chain(alpha_frames.next()))
    }

    /// Returns the header, which has the axes, geometry and history.
    #[inline]
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Appends a processing step to the history. See [`Header::append_history`].
    pub fn append_history(&mut self, command: &str, settings: serde_json::Value) {
        self.header.append_history(command, settings);
    }

    /// Returns the size of one frame in memory order, width fastest. Any dimension may be 1.
    #[inline]
    pub fn grid(&self) -> Grid {
        self.header.grid()
    }

    /// Returns all samples in physical units, frame by frame.
    #[inline]
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// Consumes the image and returns its [samples](Image::samples) without copying them.
    pub fn into_samples(self) -> Vec<f32> {
        self.samples
    }

    /// Iterates over the time points or color channels, excluding alpha.
    #[inline]
    pub fn frames(&self) -> ChunksExact<'_, f32> {
        self.samples.chunks_exact(self.grid().voxel_count())
    }

    /// Creates an image with the same header and alpha channel, and new `samples`.
    ///
    /// Fails if the number of samples differs from this image's.
    pub fn with_samples(&self, samples: Vec<f32>) -> Result<Self> {
        let (actual, expected) = (samples.len(), self.samples.len());
        ensure!(actual == expected, Error::SampleCountMismatch { expected, actual });
        Ok(Self { header: self.header.clone(), samples, alpha: self.alpha.clone() })
    }

    /// Creates an image with the same axes and geometry for `samples` of a derived quantity, such as
    /// labels. Drops the data type, display range and alpha channel, which do not apply to it.
    pub fn with_derived_samples(&self, samples: Vec<f32>) -> Result<Self> {
        let derived_format =
            self.header.source_format.metadata().and_then(FormatMetadata::to_derived_format);
        let source_format = derived_format.unwrap_or_else(|| self.header.source_format.clone());
        let encoding = SampleEncoding::FLOAT32;
        Self::from_frames(
            Header { encoding, source_format, ..self.header.without_alpha() },
            samples,
        )
    }

    /// Merges the color channels into one if all are equal, as in a grayscale image saved as RGB.
    /// Returns any other image unchanged.
    pub fn into_grayscale(self) -> Result<Self> {
        let header = self.header.without_alpha();
        let (voxel_count, channel_count) =
            (self.grid().voxel_count(), header.layout.axis_size(ImageAxis::Sample));
        let is_grayscale = |block: &[f32]| {
            block.chunks(voxel_count).all(|channel| channel == &block[..voxel_count])
        };
        let iter_color_blocks = || self.samples.chunks(channel_count * voxel_count);
        if channel_count == 1
            || header.axis_source != AxisSource::File
            || !iter_color_blocks().all(is_grayscale)
        {
            return Ok(self);
        }
        let samples =
            iter_color_blocks().flat_map(|block| &block[..voxel_count]).copied().collect();
        Self::from_frames(header.without_axes(|axis| axis == ImageAxis::Sample), samples)
    }

    /// Returns the shape that the format's standard Python reader reports, excluding alpha.
    ///
    /// The order is x, y, z, time for NIfTI, and as saved for NPY. For the other formats, and for an
    /// image from [`Image::new`], it ends in rows and columns, optionally followed by color channels.
    pub fn shape(&self) -> Vec<usize> {
        self.header.without_alpha().shape().to_vec()
    }

    /// Permutes the [shape](Image::shape) to the one that the image would have as a NIfTI file. The
    /// memory order of the samples does not change.
    pub fn into_nifti_axis_order(self) -> Self {
        let layout = self.header.layout.select_axes(&self.header.get_nifti_axis_order());
        Self { header: Header { layout, ..self.header }, ..self }
    }

    /// Returns the transform from voxel to world coordinates, if the image has geometry.
    ///
    /// For NIfTI it equals nibabel's: the sform, else the qform, else derived from the voxel sizes.
    /// DICOM coordinates are converted to NIfTI's RAS. The first voxel of a TIFF is at the origin.
    pub fn affine(&self) -> Option<DMat4> {
        self.header.geometry.affine_or_scaling()
    }

    /// Returns the voxel size along x, y and z, or 1 if the image has no geometry.
    pub fn spacing(&self) -> [f64; 3] {
        self.header.geometry.spacing()
    }

    /// Returns the frame at `frame_index` modulo the frame count, so that a mask of one frame applies
    /// to every frame of an image.
    pub fn get_broadcast_frame(&self, frame_index: usize) -> &[f32] {
        let frame = self.frames().nth(frame_index % self.frames().len());
        frame.expect("the index is less than the frame count")
    }

    /// Computes the CRC-32 of the samples, in hexadecimal.
    pub fn compute_checksum(&self) -> String {
        compute_checksum([self.samples()])
    }

    /// Creates an image with `header`, calling `fill_samples` on its zero-initialized samples.
    pub(crate) fn from_fill_fn(
        header: Header,
        fill_samples: impl FnOnce(&mut [f32]),
    ) -> Result<Self> {
        let mut samples = allocate_zeroed(header.layout.sample_count())?;
        fill_samples(&mut samples);
        Self::from_frames(header, samples)
    }
}

/// Computes the CRC-32 of the concatenated `slices`, in hexadecimal. A history identifies data by
/// this checksum, because a file name might contain a patient's name.
pub fn compute_checksum<'a>(slices: impl IntoIterator<Item = &'a [f32]>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    slices.into_iter().for_each(|slice| hasher.update(bytemuck::cast_slice(slice)));
    format!("{:08x}", hasher.finalize())
}
