//! A DICOM instance: one file with pixel data.

use std::mem::take;
use std::path::PathBuf;

use dicom_core::Tag;
use dicom_dictionary_std::tags;
use pgdl_core::ensure;

use super::attributes::DicomAttributes;
use super::dataset::{DicomDataset, MAX_FRAMES};
use super::mosaic::Mosaic;
use super::pixels::PixelData;
use super::vendor::Vendor;
use crate::error::DicomError;
use crate::error::file::{FileResult, malformed};

/// Other values are reported as `other`, because the attribute could contain identifying text.
const KNOWN_MODALITIES: [&str; 19] = [
    "CR", "CT", "DX", "ES", "IO", "MG", "MR", "NM", "OP", "OPT", "OT", "PT", "RF", "RTDOSE",
    "RTIMAGE", "SEG", "SM", "US", "XA",
];

pub struct DicomInstance {
    pub path: PathBuf,
    pub shared_attributes: DicomAttributes,
    per_frame_attributes: Vec<DicomAttributes>,
    pub vendor: Option<Vendor>,
    pub frame_count: usize,
    pub mosaic: Option<Mosaic>,
    pub pixel_data: PixelData,
}

impl DicomInstance {
    /// Validates `dataset`, which must have pixel data, and moves its contents into an instance. On
    /// error, `dataset` retains its attributes.
    pub fn new(path: PathBuf, dataset: &mut DicomDataset) -> FileResult<Self> {
        let DicomDataset {
            shared_attributes,
            per_frame_attributes,
            pixel_element,
            inflated_bytes,
            ..
        } = dataset;
        let pixel_element = pixel_element.take().expect("`dataset` has pixel data");
        let frame_count = shared_attributes.parse_usize(tags::NUMBER_OF_FRAMES).unwrap_or(1).max(1);
        ensure!(
            frame_count <= MAX_FRAMES,
            DicomError::TooManyFrames { frame_count, limit: MAX_FRAMES }
        );
        let item_count = per_frame_attributes.len();
        if item_count > 0 && item_count < frame_count {
            malformed!("{item_count} per-frame functional group items for {frame_count} frames");
        }
        let mosaic = Mosaic::extract_from_attributes(shared_attributes, per_frame_attributes)?;
        let pixel_data =
            PixelData::new(shared_attributes, pixel_element, inflated_bytes.take(), frame_count)?;
        let [width, height, _] = pixel_data.dimensions;
        if let Some(Mosaic { slice_count, tile_counts: [column_count, row_count], .. }) = mosaic
            && (column_count > width || row_count > height)
        {
            malformed!("a mosaic of {width}x{height} pixels cannot contain {slice_count} slices");
        }
        Ok(Self {
            path,
            vendor: Vendor::from_attributes(shared_attributes),
            shared_attributes: take(shared_attributes),
            per_frame_attributes: take(per_frame_attributes),
            frame_count,
            mosaic,
            pixel_data,
        })
    }

    /// Returns the attributes of frame `frame_index` if they contain `tag`, and the shared
    /// attributes otherwise.
    pub fn select_attributes(&self, frame_index: usize, tag: Tag) -> &DicomAttributes {
        self.per_frame_attributes
            .get(frame_index)
            .filter(|attributes| !attributes.get_bytes(tag).is_empty())
            .unwrap_or(&self.shared_attributes)
    }

    /// Returns true for an enhanced multi-frame file, which has per-frame functional groups.
    pub fn is_enhanced(&self) -> bool {
        !self.per_frame_attributes.is_empty()
    }

    /// Returns the width and height of one slice in pixels. In a mosaic, a slice is one tile.
    pub fn slice_size(&self) -> [usize; 2] {
        let [width, height, _] = self.pixel_data.dimensions;
        let [column_count, row_count] = self.mosaic.map_or([1; 2], |mosaic| mosaic.tile_counts);
        [width / column_count, height / row_count]
    }
}

/// Returns the modality code if it is in [`KNOWN_MODALITIES`], and `other` otherwise.
pub fn parse_modality(attributes: &DicomAttributes) -> &'static str {
    let text = attributes.get_text(tags::MODALITY);
    KNOWN_MODALITIES.into_iter().find(|modality| *modality == text).unwrap_or("other")
}
