//! Converts the stored values of a frame to physical values or palette colours.

use std::sync::Arc;

use dicom_core::Tag;
use dicom_dictionary_std::tags;

use super::attributes::DicomAttributes;
use super::instance::DicomInstance;
use super::vendor::{PHILIPS_SCALE_SLOPE, Vendor};
use crate::error::DicomError;
use crate::error::file::{FileResult, malformed};
use crate::io::samples::{Dtype, SampleEncoding};

#[derive(Clone)]
pub enum ValueTransform {
    Rescale(SampleEncoding),
    /// One modality lookup table (LUT), or the red, green and blue tables of a palette.
    Lookup(Arc<LookupTables>),
}

pub struct LookupTables {
    stored_dtype: Dtype,
    output_dtype: Dtype,
    /// The stored value that maps to entry 0.
    first_mapped_value: f64,
    channel_tables: Vec<Vec<f64>>,
}

impl ValueTransform {
    /// Parses the modality LUT or palette of `instance`, if any. It applies to every frame.
    pub fn parse_lookup_tables(instance: &DicomInstance) -> FileResult<Option<Self>> {
        let (attributes, stored_dtype) = (&instance.shared_attributes, instance.pixel_data.dtype);
        let photometric = attributes.get_text(tags::PHOTOMETRIC_INTERPRETATION);
        let (descriptor_tag, data_tags) = match photometric {
            _ if instance.pixel_data.dimensions[2] > 1 => return Ok(None),
            "PALETTE COLOR" => (
                tags::RED_PALETTE_COLOR_LOOKUP_TABLE_DESCRIPTOR,
                &[
                    tags::RED_PALETTE_COLOR_LOOKUP_TABLE_DATA,
                    tags::GREEN_PALETTE_COLOR_LOOKUP_TABLE_DATA,
                    tags::BLUE_PALETTE_COLOR_LOOKUP_TABLE_DATA,
                ][..],
            ),
            _ if attributes.get_bytes(tags::LUT_DATA).is_empty() => return Ok(None),
            _ => (tags::LUT_DESCRIPTOR, &[tags::LUT_DATA][..]),
        };
        // Only the second value of the descriptor can be signed, regardless of its VR.
        let Some([entry_count, first_mapped_value, bits_per_entry]) = attributes
            .parse_array(descriptor_tag)
            .map(|descriptor| descriptor.map(|value| value as i32 as u16))
        else {
            malformed!("lookup table descriptor {descriptor_tag} is missing or invalid")
        };
        let entry_count = if entry_count == 0 { 1 << 16 } else { entry_count.into() };
        let first_mapped_value = match stored_dtype.kind() {
            'i' => first_mapped_value.cast_signed().into(),
            _ => first_mapped_value.into(),
        };
        let channel_tables: Vec<_> = data_tags
            .iter()
            .map(|&tag| parse_lut_entries(attributes, tag, entry_count))
            .collect::<Result<_, _>>()?;
        let fits_uint8 =
            bits_per_entry <= 8 && channel_tables.iter().flatten().all(|&entry| entry < 256.0);
        let output_dtype = if fits_uint8 { Dtype::Uint8 } else { Dtype::Uint16 };
        let tables =
            LookupTables { stored_dtype, output_dtype, first_mapped_value, channel_tables };
        Ok(Some(Self::Lookup(tables.into())))
    }

    /// Parses the rescale slope and intercept of frame `frame_index`, multiplied by any dose grid
    /// scaling. Philips MR gets its floating-point values, which are comparable between series.
    pub fn parse_rescale(instance: &DicomInstance, frame_index: usize) -> FileResult<Self> {
        let parse_coefficient = |tag, default| {
            let values = instance.select_attributes(frame_index, tag).parse_numbers(tag);
            match values[..] {
                [] => Ok(default),
                [value, ..] if value.is_finite() => Ok(value),
                _ => malformed!("scaling attribute {tag} is not a finite number"),
            }
        };
        let slope = parse_coefficient(tags::RESCALE_SLOPE, 1.0)?;
        let intercept = parse_coefficient(tags::RESCALE_INTERCEPT, 0.0)?;
        let scale_slope = instance
            .select_attributes(frame_index, PHILIPS_SCALE_SLOPE)
            .parse_number(PHILIPS_SCALE_SLOPE);
        let factor = match scale_slope.map(|scale_slope| slope * scale_slope) {
            Some(divisor) if instance.vendor == Some(Vendor::Philips) && divisor.is_normal() => {
                divisor.recip()
            }
            _ => parse_coefficient(tags::DOSE_GRID_SCALING, 1.0)?,
        };
        Ok(Self::Rescale(SampleEncoding {
            dtype: instance.pixel_data.dtype,
            slope: slope * factor,
            intercept: intercept * factor,
        }))
    }

    /// Returns the number of output samples per stored sample.
    pub fn output_channel_count(&self) -> usize {
        if let Self::Lookup(tables) = self { tables.channel_tables.len() } else { 1 }
    }

    /// Returns the output encoding of `transforms` if they all have the same one, and an unscaled
    /// floating-point encoding otherwise.
    pub fn find_common_encoding<'a>(transforms: impl Iterator<Item = &'a Self>) -> SampleEncoding {
        let get_output_encoding = |transform: &Self| match transform {
            // A blank slice may have a slope of 0.
            Self::Rescale(encoding) if encoding.slope == 0.0 => SampleEncoding::FLOAT32,
            Self::Rescale(encoding) => *encoding,
            Self::Lookup(tables) => SampleEncoding::from_dtype(tables.output_dtype),
        };
        let merge_encodings = |a: SampleEncoding, b: SampleEncoding| {
            if a == b {
                a
            } else if a.is_representable_as_f32() && b.is_representable_as_f32() {
                SampleEncoding::from_dtype(Dtype::Float32)
            } else {
                SampleEncoding::from_dtype(Dtype::Float64)
            }
        };
        transforms
            .map(get_output_encoding)
            .reduce(merge_encodings)
            .expect("`transforms` is not empty")
    }

    /// Returns true if the stored samples are already in `encoding`, and so need no conversion.
    pub fn has_encoding(&self, encoding: SampleEncoding) -> bool {
        matches!(self, Self::Rescale(stored_encoding) if *stored_encoding == encoding)
    }

    /// Applies the transform to `stored_samples`, and writes them to `output` as `output_dtype`.
    pub fn transform_samples(&self, stored_samples: &[u8], output_dtype: Dtype, output: &mut [u8]) {
        let values = match self {
            Self::Rescale(encoding) => encoding.decode_physical_values(stored_samples),
            Self::Lookup(tables) => {
                let look_up_entries = |stored_value: f64| {
                    let index = (stored_value - tables.first_mapped_value) as usize;
                    tables.channel_tables.iter().map(move |table| table[index.min(table.len() - 1)])
                };
                SampleEncoding::from_dtype(tables.stored_dtype)
                    .decode_physical_values(stored_samples)
                    .into_iter()
                    .flat_map(look_up_entries)
                    .collect()
            }
        };
        output_dtype.encode_values(&values, output);
    }
}

/// Parses `entry_count` entries of the table `tag`: one per 16-bit word if there are enough words,
/// and one per byte otherwise.
fn parse_lut_entries(
    attributes: &DicomAttributes,
    tag: Tag,
    entry_count: usize,
) -> Result<Vec<f64>, DicomError> {
    let (bytes, mut words) = (attributes.get_bytes(tag), attributes.parse_numbers(tag));
    if words.len() >= entry_count {
        words.truncate(entry_count);
        return Ok(words);
    }
    let bytes =
        bytes.get(..entry_count).ok_or(DicomError::IncompleteLookupTable { entry_count })?;
    Ok(bytes.iter().copied().map(f64::from).collect())
}
