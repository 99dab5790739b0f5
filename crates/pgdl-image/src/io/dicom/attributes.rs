//! The DICOM attributes that the parser retains, and access to their values.

use dicom_core::{Tag, VR};
use dicom_dictionary_std::tags::*;

use crate::io::samples::{Dtype, Endian};

/// Each retained tag, with the value representation (VR) to use if the file specifies none. The
/// private tags are in `vendor`.
pub const RETAINED_ATTRIBUTES: &[(Tag, VR)] = &[
    (MEDIA_STORAGE_SOP_CLASS_UID, VR::UI),
    (TRANSFER_SYNTAX_UID, VR::UI),
    (IMAGE_TYPE, VR::CS),
    (SOP_INSTANCE_UID, VR::UI),
    (ACQUISITION_DATE, VR::DA),
    (ACQUISITION_TIME, VR::TM),
    (MODALITY, VR::CS),
    (FRAME_TYPE, VR::CS),
    (COMPLEX_IMAGE_COMPONENT, VR::CS),
    (SLICE_THICKNESS, VR::DS),
    (REPETITION_TIME, VR::DS),
    (ECHO_TIME, VR::DS),
    (SPACING_BETWEEN_SLICES, VR::DS),
    (TRIGGER_TIME, VR::DS),
    (FRAME_TIME, VR::DS),
    (IMAGER_PIXEL_SPACING, VR::DS),
    (FRAME_ACQUISITION_DATE_TIME, VR::DT),
    (EFFECTIVE_ECHO_TIME, VR::FD),
    (SERIES_INSTANCE_UID, VR::UI),
    (SERIES_NUMBER, VR::IS),
    (ACQUISITION_NUMBER, VR::IS),
    (INSTANCE_NUMBER, VR::IS),
    (IMAGE_POSITION_PATIENT, VR::DS),
    (IMAGE_ORIENTATION_PATIENT, VR::DS),
    (TEMPORAL_POSITION_IDENTIFIER, VR::IS),
    (SLICE_LOCATION, VR::DS),
    (STACK_ID, VR::SH),
    (TEMPORAL_POSITION_INDEX, VR::UL),
    (NOMINAL_CARDIAC_TRIGGER_DELAY_TIME, VR::FD),
    (DIMENSION_INDEX_VALUES, VR::UL),
    (SAMPLES_PER_PIXEL, VR::US),
    (PHOTOMETRIC_INTERPRETATION, VR::CS),
    (PLANAR_CONFIGURATION, VR::US),
    (NUMBER_OF_FRAMES, VR::IS),
    (ROWS, VR::US),
    (COLUMNS, VR::US),
    (PIXEL_SPACING, VR::DS),
    (BITS_ALLOCATED, VR::US),
    (BITS_STORED, VR::US),
    (HIGH_BIT, VR::US),
    (PIXEL_REPRESENTATION, VR::US),
    (RESCALE_INTERCEPT, VR::DS),
    (RESCALE_SLOPE, VR::DS),
    (RED_PALETTE_COLOR_LOOKUP_TABLE_DESCRIPTOR, VR::US),
    (RED_PALETTE_COLOR_LOOKUP_TABLE_DATA, VR::OW),
    (GREEN_PALETTE_COLOR_LOOKUP_TABLE_DATA, VR::OW),
    (BLUE_PALETTE_COLOR_LOOKUP_TABLE_DATA, VR::OW),
    (LUT_DESCRIPTOR, VR::US),
    (LUT_DATA, VR::OW),
    (SLICE_VECTOR, VR::US),
    (NUMBER_OF_SLICES, VR::US),
    (FRAME_REFERENCE_TIME, VR::DS),
    (GRID_FRAME_OFFSET_VECTOR, VR::DS),
    (DOSE_GRID_SCALING, VR::DS),
    (MANUFACTURER, VR::LO),
    (IMAGES_IN_ACQUISITION, VR::IS),
    (IMAGE_COMMENTS, VR::LT),
    (DIFFUSION_B_VALUE, VR::FD),
    (DIFFUSION_GRADIENT_ORIENTATION, VR::FD),
    (IN_PLANE_PHASE_ENCODING_DIRECTION, VR::CS),
    (MAGNETIC_FIELD_STRENGTH, VR::DS),
    (IMAGING_FREQUENCY, VR::DS),
    (INVERSION_TIME, VR::DS),
    (FLIP_ANGLE, VR::DS),
    (ECHO_TRAIN_LENGTH, VR::IS),
    (PIXEL_BANDWIDTH, VR::DS),
    (KVP, VR::DS),
];

/// Sequences whose attributes are merged into the enclosing dataset or frame.
pub const FLATTENED_SEQUENCES: &[Tag] = &[
    MR_TIMING_AND_RELATED_PARAMETERS_SEQUENCE,
    MR_ECHO_SEQUENCE,
    MR_DIFFUSION_SEQUENCE,
    DIFFUSION_GRADIENT_DIRECTION_SEQUENCE,
    MRFOV_GEOMETRY_SEQUENCE,
    MR_IMAGING_MODIFIER_SEQUENCE,
    MR_IMAGE_FRAME_TYPE_SEQUENCE,
    CARDIAC_SYNCHRONIZATION_SEQUENCE,
    FRAME_CONTENT_SEQUENCE,
    PLANE_POSITION_SEQUENCE,
    PLANE_ORIENTATION_SEQUENCE,
    MODALITY_LUT_SEQUENCE,
    PIXEL_MEASURES_SEQUENCE,
    PIXEL_VALUE_TRANSFORMATION_SEQUENCE,
    DETECTOR_INFORMATION_SEQUENCE,
    SHARED_FUNCTIONAL_GROUPS_SEQUENCE,
];

#[derive(Clone)]
pub struct AttributeValue {
    pub vr: VR,
    pub endian: Endian,
    pub bytes: Vec<u8>,
}

/// The retained attributes of a file or of one frame.
#[derive(Clone, Default)]
pub struct DicomAttributes(Vec<(Tag, AttributeValue)>);

impl DicomAttributes {
    /// Sets `tag` to `value`, replacing any earlier value. Functional groups thus override the
    /// top-level attributes, which precede them and are less specific.
    pub fn insert(&mut self, tag: Tag, value: AttributeValue) {
        self.remove(tag);
        self.0.push((tag, value));
    }

    pub fn remove(&mut self, tag: Tag) {
        self.0.retain(|(entry_tag, _)| *entry_tag != tag);
    }

    fn get(&self, tag: Tag) -> Option<&AttributeValue> {
        self.0.iter().find(|(entry_tag, _)| *entry_tag == tag).map(|(_, value)| value)
    }

    /// Returns the raw value of `tag`, or an empty slice if it is absent.
    pub fn get_bytes(&self, tag: Tag) -> &[u8] {
        self.get(tag).map_or(&[], |value| &value.bytes)
    }

    /// Returns the value of `tag` without padding, or an empty string if it is absent or not UTF-8.
    pub fn get_text(&self, tag: Tag) -> &str {
        str::from_utf8(self.get_bytes(tag)).unwrap_or_default().trim_matches([' ', '\0'])
    }

    /// Parses all values of `tag`, with NaN for each that is not numeric. Returns an empty vector
    /// if `tag` is absent.
    pub fn parse_numbers(&self, tag: Tag) -> Vec<f64> {
        let Some(AttributeValue { vr, endian, bytes }) = self.get(tag) else { return Vec::new() };
        let dtype = match vr {
            VR::US | VR::OW => Dtype::Uint16,
            VR::SS => Dtype::Int16,
            VR::UL => Dtype::Uint32,
            VR::SL => Dtype::Int32,
            VR::FL => Dtype::Float32,
            VR::FD => Dtype::Float64,
            _ if self.get_text(tag).is_empty() => return Vec::new(),
            _ => {
                // Some software writes a locale-specific decimal comma.
                let parse_decimal =
                    |text: &str| text.trim().replace(',', ".").parse().unwrap_or(f64::NAN);
                return self.get_text(tag).split('\\').map(parse_decimal).collect();
            }
        };
        dtype.decode_values(bytes, *endian)
    }

    pub fn parse_number(&self, tag: Tag) -> Option<f64> {
        self.parse_array(tag).map(|[number]| number)
    }

    pub fn parse_usize(&self, tag: Tag) -> Option<usize> {
        self.parse_number(tag).map(|number| number as u32 as usize)
    }

    /// Parses the first `N` values of `tag`. Returns `None` if any is missing or not finite.
    pub fn parse_array<const N: usize>(&self, tag: Tag) -> Option<[f64; N]> {
        let numbers = *self.parse_numbers(tag).first_chunk()?;
        numbers.iter().all(|number| number.is_finite()).then_some(numbers)
    }
}
