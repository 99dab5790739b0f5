//! The metadata of an image.

pub mod axes;
pub(crate) mod geometry;
pub(crate) mod history;
pub mod layout;
pub mod samples;
mod source_format;
pub mod transpose;

use glam::DMat4;
use pgdl_core::ensure;
use serde_json::{Map, Value};

use self::axes::{Axes, ImageAxis};
use self::geometry::Geometry;
use self::history::History;
use self::layout::{AxisOrder, ImageLayout, build_fortran_order};
use self::samples::{Dtype, SampleEncoding};
pub use self::source_format::{FormatMetadata, SourceFormat, TestStatistic};
use crate::{Error, Grid, Result};

/// The shape, axes, data type and geometry of an image, and the other metadata of its file.
#[derive(Clone, Debug)]
pub struct Header {
    /// The shape, the meaning of each axis, and the memory order.
    pub layout: ImageLayout,
    /// The origin of the axes in `layout`.
    pub axis_source: AxisSource,
    /// The data type and scaling of the stored samples.
    pub encoding: SampleEncoding,
    /// The position, orientation and size of the voxels.
    pub geometry: Geometry,
    /// Whether the last color channel is alpha.
    pub has_alpha: bool,
    /// The format that the image was read from.
    pub source_format: SourceFormat,
    /// The processing steps that produced the image.
    pub history: History,
}

/// The origin of the meaning of an image's axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AxisSource {
    /// The file does not specify the axes, so they are the defaults for its shape.
    Default,
    /// The file or its format specifies the axes.
    File,
    /// The `axes` option specifies the axes.
    User,
}

impl Header {
    /// Creates a header without geometry, alpha channel or history.
    pub fn new(layout: ImageLayout, encoding: SampleEncoding, source_format: SourceFormat) -> Self {
        Self {
            layout,
            axis_source: AxisSource::File,
            encoding,
            geometry: Geometry::default(),
            has_alpha: false,
            source_format,
            history: History::default(),
        }
    }

    /// Returns the shape that the format's standard Python reader reports, including alpha.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Returns the meaning of each axis of the shape.
    pub fn axes(&self) -> Axes {
        Axes(self.layout.axes().to_vec())
    }

    /// Returns whether the axes are defaults for a shape in which the spatial axes are ambiguous.
    pub fn has_assumed_axes(&self) -> bool {
        self.axis_source == AxisSource::Default
            && self.shape().iter().filter(|&&size| size > 1).count() > 2
    }

    /// Formats a warning for the user if the axes are [assumed](Header::has_assumed_axes).
    pub fn format_axes_warning(&self) -> Option<String> {
        let (shape, axes) = (self.shape(), self.axes());
        self.has_assumed_axes().then(|| {
            format!("assuming axes {axes} for shape {shape:?}; the `axes` option overrides them")
        })
    }

    /// Returns the size of one frame.
    #[inline]
    pub fn grid(&self) -> Grid {
        self.layout.grid()
    }

    /// Returns the number of planes or volumes, including alpha frames.
    pub fn frame_count(&self) -> usize {
        self.layout.sample_count() / self.grid().voxel_count()
    }

    /// Returns whether the frame at `frame_index` is an alpha channel.
    #[inline]
    pub fn is_alpha_frame(&self, frame_index: usize) -> bool {
        self.has_alpha && (frame_index + 1).is_multiple_of(self.layout.axis_size(ImageAxis::Sample))
    }

    /// Returns the data type of the stored samples.
    pub fn dtype(&self) -> Dtype {
        self.encoding.dtype
    }

    /// Returns the slope and intercept that convert stored samples to physical values, if any.
    pub fn scaling(&self) -> Option<(f64, f64)> {
        self.encoding.is_scaled().then_some((self.encoding.slope, self.encoding.intercept))
    }

    /// Decodes a block of [stored samples](crate::io::Source::stored_blocks) to physical values.
    pub fn decode_physical_values(&self, stored_bytes: &[u8]) -> Vec<f64> {
        self.encoding.decode_physical_values(stored_bytes)
    }

    /// Returns the position, orientation and size of the voxels.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Returns the transform from voxel to RAS coordinates, or `None` if it is a default that does
    /// not specify an orientation.
    pub fn get_anatomical_affine(&self) -> Option<DMat4> {
        let lacks_orientation =
            self.source_format.metadata().is_some_and(|metadata| !metadata.has_orientation());
        // Writers store a pure scaling for arrays that have a voxel size but no position.
        let scaling = DMat4::from_scale(self.geometry.spacing().into());
        self.geometry.voxel_to_world.filter(|affine| !lacks_orientation && *affine != scaling)
    }

    /// Returns the test statistic that the file declares its values to be: in NIfTI, by the intent
    /// or by SPM's description.
    pub fn get_test_statistic(&self) -> Option<TestStatistic> {
        self.source_format.metadata()?.get_test_statistic()
    }

    /// Returns a short description of the source format.
    pub fn format_name(&self) -> String {
        match self.source_format.metadata() {
            Some(metadata) => metadata.format_name(),
            None if matches!(self.source_format, SourceFormat::Npy) => "NPY".into(),
            None => "none".into(),
        }
    }

    /// Returns the processing steps that pgdl has applied to the image, oldest first.
    pub fn history(&self) -> &[Map<String, Value>] {
        &self.history.0
    }

    /// Appends a step to the history, with `command` and the version of pgdl. `settings` is a JSON
    /// object.
    pub fn append_history(&mut self, command: &str, settings: Value) {
        self.history.push_step(command, settings);
    }

    /// Returns whether the samples are indices into a color palette and not intensities.
    pub(crate) fn is_indexed(&self) -> bool {
        self.source_format.metadata().is_some_and(FormatMetadata::is_indexed)
    }

    /// Checks that the samples are intensities and not indices into a color palette.
    pub fn validate_not_indexed(&self) -> Result<()> {
        ensure!(!self.is_indexed(), Error::IndexedColor);
        Ok(())
    }

    /// Returns whether the source is a NIfTI file, or an array with an affine, as from nibabel.
    pub fn is_nifti(&self) -> bool {
        matches!(
            (&self.source_format, self.geometry.voxel_to_world),
            (SourceFormat::Nifti(_), _) | (SourceFormat::Npy, Some(_))
        )
    }

    /// Returns the spatial axes (0 for x, 1 for y, 2 for z) in the order of the shape, or in the
    /// order of a NIfTI file if `as_nifti`.
    pub fn get_spatial_axis_order(&self, as_nifti: bool) -> Vec<usize> {
        let axis_indices = if as_nifti {
            self.get_nifti_axis_order()
        } else {
            build_fortran_order(self.shape().len())
        };
        let axes = axis_indices.into_iter().map(|index| self.layout.axes()[index]);
        axes.filter(|axis| axis.is_spatial()).map(|axis| axis as usize).collect()
    }

    /// Replaces the meaning of each axis with the user's `axes`.
    pub(crate) fn rename_axes(&mut self, Axes(axes): &Axes) -> Result<()> {
        let (shape, current_axes) = (self.shape().to_vec(), self.axes());
        ensure!(
            axes.len() == shape.len(),
            Error::AxisCountMismatch {
                shape,
                default_axes: current_axes.to_string(),
                letter_count: axes.len()
            }
        );
        if *axes == current_axes.0 && self.axis_source == AxisSource::File {
            return Ok(());
        }
        let layout = ImageLayout::new(shape, axes.clone(), self.layout.order());
        let is_moved = |axis| layout.find_axis(axis) != self.layout.find_axis(axis);
        let is_plane_moved = is_moved(ImageAxis::X) || is_moved(ImageAxis::Y);
        ensure!(
            self.geometry.voxel_size[0].is_none() || !is_plane_moved,
            Error::AxesConflictWithGeometry { file_axes: current_axes.to_string() }
        );
        self.has_alpha &= !is_moved(ImageAxis::Sample);
        (self.layout, self.axis_source) = (layout, AxisSource::User);
        Ok(())
    }

    /// Returns whether other formats order the axes by their meaning, and not by their position in
    /// the shape.
    pub fn has_named_axes(&self) -> bool {
        !matches!(self.source_format, SourceFormat::Npy | SourceFormat::Png(_))
            || self.axis_source == AxisSource::User
    }

    /// Returns the axis indices in the order in which a NIfTI file stores them.
    pub(crate) fn get_nifti_axis_order(&self) -> AxisOrder {
        match self.has_named_axes() && !self.is_nifti() {
            true => self.layout.sort_axes_by_priority(&[
                ImageAxis::X,
                ImageAxis::Y,
                ImageAxis::Z,
                ImageAxis::Time,
            ]),
            false => build_fortran_order(self.shape().len()),
        }
    }

    /// Returns the header of one frame, in which every non-spatial axis has size 1.
    pub fn to_single_frame(&self) -> Self {
        let layout = self.layout.resize_axes(|axis, size| if axis.is_spatial() { size } else { 1 });
        Self { layout, has_alpha: false, ..self.clone() }
    }

    /// Returns this header without the alpha channel.
    pub fn without_alpha(&self) -> Self {
        let contains_alpha = |axis| self.has_alpha && axis == ImageAxis::Sample;
        let layout = self.layout.resize_axes(|axis, size| size - usize::from(contains_alpha(axis)));
        Self { layout: layout.squeeze_axes(contains_alpha), has_alpha: false, ..self.clone() }
    }
}
