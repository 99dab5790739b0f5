//! Mosaics of Siemens and United Imaging, which store the slices of a volume as a grid of tiles in one
//! frame.

use dicom_dictionary_std::tags;
use glam::DVec3;

use super::attributes::DicomAttributes;
use super::vendor::{SIEMENS_CSA_HEADERS, SIEMENS_SLICE_COUNT, UIH_SLICE_COUNT};
use crate::error::DicomError;
use crate::error::file::FileResult;

#[derive(Clone, Copy)]
pub struct Mosaic {
    pub slice_count: usize,
    /// The numbers of columns and rows.
    pub tile_counts: [usize; 2],
    pub geometry: MosaicGeometry,
}

#[derive(Clone, Copy)]
pub enum MosaicGeometry {
    /// The position treats the whole mosaic as one slice with the centre of the first. `slice_normal` is
    /// the unit vector from one slice to the next, which may be opposite to the image plane's normal.
    Siemens { slice_normal: Option<DVec3> },
    /// The position is that of the first slice. `slice_step` leads from one slice to the next.
    Uih { slice_step: Option<DVec3> },
}

impl Mosaic {
    /// Parses the mosaic layout, or returns `None` if the image is not a mosaic. Always removes the
    /// CSA header from `attributes`, because it is large.
    pub fn extract_from_attributes(
        attributes: &mut DicomAttributes,
        slice_attributes: &[DicomAttributes],
    ) -> FileResult<Option<Self>> {
        let [is_siemens, is_uih] = ["MOSAIC", "VFRAME"].map(|keyword| {
            attributes.get_text(tags::IMAGE_TYPE).split('\\').any(|value| value == keyword)
        });
        let find_csa_numbers = |entry_name| {
            SIEMENS_CSA_HEADERS
                .iter()
                .filter(|_| is_siemens)
                .find_map(|&tag| parse_csa_numbers(attributes.get_bytes(tag), entry_name))
        };
        let csa_slice_count =
            find_csa_numbers("NumberOfImagesInMosaic").map(|numbers| numbers[0] as u16 as usize);
        let slice_normal = find_csa_numbers("SliceNormalVector")
            .and_then(|numbers| DVec3::from(*numbers.first_chunk()?).try_normalize());
        SIEMENS_CSA_HEADERS.into_iter().for_each(|tag| attributes.remove(tag));
        if !is_siemens && !is_uih {
            return Ok(None);
        }
        let slice_count = csa_slice_count
            .or(attributes.parse_usize(if is_siemens {
                SIEMENS_SLICE_COUNT
            } else {
                UIH_SLICE_COUNT
            }))
            .filter(|&slice_count| slice_count > 0)
            .ok_or(DicomError::MissingMosaicSliceCount)?;
        let column_count = (slice_count - 1).isqrt() + 1;
        let parse_position = |index: usize| {
            Some(DVec3::from(
                slice_attributes.get(index)?.parse_array(tags::IMAGE_POSITION_PATIENT)?,
            ))
        };
        let slice_step = parse_position(0)
            .zip(parse_position(slice_count - 1))
            .filter(|(first, last)| first != last)
            .map(|(first, last)| (last - first) / (slice_count - 1) as f64);
        let (row_count, geometry) = match is_siemens {
            true => (column_count, MosaicGeometry::Siemens { slice_normal }),
            false => (slice_count.div_ceil(column_count), MosaicGeometry::Uih { slice_step }),
        };
        Ok(Some(Self { slice_count, tile_counts: [column_count, row_count], geometry }))
    }

    /// Copies the tiles of `frame`, which is `frame_width` pixels wide, to consecutive slices of
    /// `volume`. `pixel_bytes` is the size of one pixel.
    pub fn unpack_slices(
        &self,
        frame: &[u8],
        frame_width: usize,
        pixel_bytes: usize,
        volume: &mut [u8],
    ) {
        let tile_row_bytes = frame_width / self.tile_counts[0] * pixel_bytes;
        let tile_height = volume.len() / self.slice_count / tile_row_bytes;
        for (row_index, row) in volume.chunks_exact_mut(tile_row_bytes).enumerate() {
            let (z, y) = (row_index / tile_height, row_index % tile_height);
            let offset = (z / self.tile_counts[0] * tile_height + y) * frame_width * pixel_bytes
                + z % self.tile_counts[0] * tile_row_bytes;
            row.copy_from_slice(&frame[offset..][..tile_row_bytes]);
        }
    }
}

/// Parses the numbers of entry `entry_name` in a CSA2 `header`, the version used since about 2004.
///
/// The entries follow a 16-byte prefix. An entry is a 64-byte name, five 32-bit integers of which
/// the fourth is the item count, and the items. An item is four integers of which the second is the
/// text length, and the text padded to a multiple of 4 bytes.
fn parse_csa_numbers(header: &[u8], entry_name: &str) -> Option<Vec<f64>> {
    let read_u32 = |bytes: &[u8], offset: usize| {
        Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
    };
    let mut remaining = header.strip_prefix(b"SV10")?.get(12..)?;
    loop {
        let entry = remaining.split_off(..84)?;
        let is_match = entry.split(|&byte| byte == 0).next() == Some(entry_name.as_bytes());
        let mut numbers = Vec::new();
        for _ in 0..read_u32(entry, 76)? {
            let text_length = read_u32(remaining.split_off(..16)?, 4)?;
            let padded_text = remaining.split_off(..text_length.checked_next_multiple_of(4)?)?;
            if is_match {
                let text = str::from_utf8(padded_text.split(|&byte| byte == 0).next()?).ok()?;
                numbers.extend(text.trim().parse::<f64>());
            }
        }
        if is_match {
            return (!numbers.is_empty()).then_some(numbers);
        }
    }
}
