//! One frame of an instance, with its position, orientation and acquisition time.

use std::cmp::Ordering;
use std::sync::Arc;

use dicom_core::Tag;
use dicom_dictionary_std::tags;
use glam::DVec3;

use super::instance::DicomInstance;
use super::vendor::{self, Vendor};
use crate::io::geometry::sanitize_spacing;

/// The contrasts that can share a position and a time, each with its vendor keywords. The first
/// three are in the order of the values of [`vendor::GE_COMPLEX_COMPONENT`].
const CONTRAST_KEYWORDS: [(&str, &[&str]); 9] = [
    ("phase", &["P", "PHASE"]),
    ("real", &["R", "REAL"]),
    ("imaginary", &["I", "IMAGINARY"]),
    ("ADC", &["ADC"]),
    ("water", &["W", "WATER"]),
    ("fat", &["F", "FAT"]),
    ("in-phase", &["IP", "IN_PHASE"]),
    ("opposed-phase", &["OP", "OPP_PHASE", "OUT_PHASE", "OUT_OF_PHASE"]),
    ("localiser", &["LOCALIZER"]),
];

#[derive(Clone)]
pub struct DicomSlice {
    pub instance: Arc<DicomInstance>,
    pub frame_index: usize,
    /// The position of the first pixel in patient (LPS) coordinates, in millimetres. Without
    /// `direction_cosines`, only z is known.
    pub position: Option<DVec3>,
    /// The unit vectors of the image's x axis (along a row) and y axis (down a column).
    pub direction_cosines: Option<[DVec3; 2]>,
    /// A name such as those in [`CONTRAST_KEYWORDS`], or empty for a plain magnitude image.
    pub contrast: &'static str,
}

impl DicomSlice {
    /// Returns one slice for each frame of `instance`.
    pub fn iter_from_instance(instance: &Arc<DicomInstance>) -> impl Iterator<Item = Self> {
        let frame_offsets = compute_frame_offsets(instance);
        (0..instance.frame_count).map(move |frame_index| {
            let select_attributes = |tag| instance.select_attributes(frame_index, tag);
            let origin = select_attributes(tags::IMAGE_POSITION_PATIENT)
                .parse_array(tags::IMAGE_POSITION_PATIENT);
            let direction_cosines = select_attributes(tags::IMAGE_ORIENTATION_PATIENT)
                .parse_array::<6>(tags::IMAGE_ORIENTATION_PATIENT)
                .map(|cosines| {
                    [&cosines[..3], &cosines[3..]].map(|axis| DVec3::from_slice(axis).normalize())
                })
                .filter(|[x_direction, y_direction]| x_direction.dot(*y_direction).abs() < 0.5)
                .filter(|_| origin.is_some());
            let frame_offset = frame_offsets.get(frame_index).copied();
            let position = match origin.zip(direction_cosines) {
                Some((origin, [x_direction, y_direction])) => {
                    let normal = x_direction.cross(y_direction);
                    Some(DVec3::from(origin) + normal * frame_offset.unwrap_or(0.0))
                }
                None if instance.frame_count > 1 => frame_offset
                    .filter(|_| {
                        !instance.shared_attributes.get_bytes(tags::SLICE_VECTOR).is_empty()
                    })
                    .map(|z| DVec3::Z * z),
                None => instance
                    .shared_attributes
                    .parse_number(tags::SLICE_LOCATION)
                    .or(origin.map(|[_, _, z]| z))
                    .map(|z| DVec3::Z * z),
            };
            Self {
                instance: instance.clone(),
                frame_index,
                position,
                direction_cosines,
                contrast: detect_contrast(instance, frame_index),
            }
        })
    }

    pub fn get_text(&self, tag: Tag) -> &str {
        self.instance.select_attributes(self.frame_index, tag).get_text(tag)
    }

    /// Parses the temporal position, which identifies the slice's volume in a time series.
    pub fn parse_time_index(&self) -> Option<f64> {
        self.parse_number(tags::TEMPORAL_POSITION_INDEX)
            .or(self.parse_number(tags::TEMPORAL_POSITION_IDENTIFIER))
    }

    /// Parses the acquisition time, in seconds since midnight.
    pub fn parse_acquisition_time(&self) -> Option<f64> {
        let text = self
            .get_text(tags::FRAME_ACQUISITION_DATE_TIME)
            .get(8..)
            .unwrap_or(self.get_text(tags::ACQUISITION_TIME));
        let hhmmss: f64 = text.split(['+', '-']).next()?.replace(':', "").parse().ok()?;
        Some((hhmmss / 1e4).floor() * 3600.0 + (hhmmss / 1e2 % 1e2).floor() * 60.0 + hhmmss % 1e2)
    }

    pub fn parse_number(&self, tag: Tag) -> Option<f64> {
        self.instance.select_attributes(self.frame_index, tag).parse_number(tag)
    }

    pub fn parse_array<const N: usize>(&self, tag: Tag) -> Option<[f64; N]> {
        self.instance.select_attributes(self.frame_index, tag).parse_array(tag)
    }

    /// Parses the pause after each volume of GE's real-time fMRI, in milliseconds.
    pub fn parse_group_delay(&self) -> Option<f64> {
        let seconds = self.parse_number(vendor::GE_GROUP_DELAY)?;
        (self.get_text(vendor::GE_SEQUENCE_NAME) == "epiRT" && seconds > 0.0)
            .then(|| (seconds * 1e6).round() / 1e3)
    }

    /// Parses the repetition time in milliseconds, including any group delay.
    pub fn parse_repetition_time(&self) -> Option<f64> {
        Some(self.parse_number(tags::REPETITION_TIME)? + self.parse_group_delay().unwrap_or(0.0))
    }

    /// Parses the pixel spacing as `[x, y]` in millimetres. DICOM stores it as `[y, x]`.
    pub fn parse_pixel_spacing(&self) -> Option<[f64; 2]> {
        [tags::PIXEL_SPACING, tags::IMAGER_PIXEL_SPACING].into_iter().find_map(|tag| {
            let [y_spacing, x_spacing] = self.parse_array(tag)?;
            Some([sanitize_spacing(x_spacing)?, sanitize_spacing(y_spacing)?])
        })
    }

    /// Parses the declared slice spacing in millimetres. The spacing computed from slice positions
    /// takes precedence over it.
    pub fn parse_nominal_slice_spacing(&self) -> Option<f64> {
        [tags::SPACING_BETWEEN_SLICES, tags::SLICE_THICKNESS]
            .into_iter()
            .find_map(|tag| sanitize_spacing(self.parse_number(tag)?))
    }

    pub fn parse_echo_time(&self) -> Option<f64> {
        self.parse_number(tags::ECHO_TIME).or(self.parse_number(tags::EFFECTIVE_ECHO_TIME))
    }

    /// Builds the key that sorts the slices at one position by echo and then by time. The times of
    /// Philips do not distinguish spin labels, phases and diffusion weightings, but its indices do.
    pub fn build_sort_key(&self) -> SliceSortKey {
        let is_philips = self.instance.vendor == Some(Vendor::Philips);
        let parse_philips_index = |tag| self.parse_number(tag).filter(|_| is_philips);
        let acquisition_keys = [
            self.parse_echo_time(),
            self.parse_time_index(),
            Some(f64::from(
                is_philips && self.get_text(vendor::PHILIPS_LABEL_TYPE).starts_with('L'),
            )),
            parse_philips_index(vendor::PHILIPS_PHASE_NUMBER),
            parse_philips_index(vendor::PHILIPS_ACQUISITION_ORDER),
            parse_philips_index(vendor::PHILIPS_B_VALUE_INDEX),
            parse_philips_index(vendor::PHILIPS_GRADIENT_INDEX),
            self.parse_number(tags::FRAME_REFERENCE_TIME),
            self.parse_number(tags::ACQUISITION_NUMBER),
            self.parse_number(tags::ACQUISITION_DATE),
            self.parse_number(tags::ACQUISITION_TIME),
            self.parse_number(tags::TRIGGER_TIME),
        ]
        .map(Option::unwrap_or_default);
        let dimension_indices = self
            .instance
            .select_attributes(self.frame_index, tags::DIMENSION_INDEX_VALUES)
            .parse_numbers(tags::DIMENSION_INDEX_VALUES);
        let tie_breakers =
            [self.parse_number(tags::INSTANCE_NUMBER).unwrap_or(0.0), self.frame_index as f64];
        SliceSortKey(
            acquisition_keys.into_iter().chain(dimension_indices).chain(tie_breakers).collect(),
        )
    }
}

/// Returns the name in [`CONTRAST_KEYWORDS`] that matches frame `frame_index`, or an empty string.
fn detect_contrast(instance: &DicomInstance, frame_index: usize) -> &'static str {
    let attributes = &instance.shared_attributes;
    if let ("GEMS_PARM_01", Some(component @ 1..=3)) = (
        attributes.get_text(vendor::GE_PRIVATE_CREATOR),
        attributes.parse_usize(vendor::GE_COMPLEX_COMPONENT),
    ) {
        return CONTRAST_KEYWORDS[component - 1].0;
    }
    // GE's field maps precede their magnitude images, which have the same attributes.
    if (attributes.get_text(vendor::GE_INTERNAL_SEQUENCE_NAME) == "B0map"
        || attributes.get_text(vendor::GE_SEQUENCE_NAME) == "3db0map")
        && let Some(count) = attributes.parse_usize(tags::IMAGES_IN_ACQUISITION)
        && attributes.parse_usize(tags::INSTANCE_NUMBER).is_some_and(|number| 2 * number <= count)
    {
        return "field map";
    }
    [tags::COMPLEX_IMAGE_COMPONENT, tags::FRAME_TYPE, tags::IMAGE_TYPE]
        .into_iter()
        .flat_map(|tag| instance.select_attributes(frame_index, tag).get_text(tag).split('\\'))
        .find_map(|value| CONTRAST_KEYWORDS.iter().find(|(_, keywords)| keywords.contains(&value)))
        .map_or("", |(name, _)| name)
}

/// Computes the offset of each frame along the slice normal in millimetres, for a legacy
/// multi-frame file, which stores only one position. Returns an empty vector if they are unknown.
fn compute_frame_offsets(instance: &DicomInstance) -> Vec<f64> {
    let attributes = &instance.shared_attributes;
    let grid_offsets = attributes.parse_numbers(tags::GRID_FRAME_OFFSET_VECTOR);
    let spacing = attributes.parse_number(tags::SPACING_BETWEEN_SLICES);
    let slice_numbers = attributes.parse_numbers(tags::SLICE_VECTOR);
    let offsets: Vec<f64> = match spacing {
        _ if instance.is_enhanced() => Vec::new(),
        _ if !grid_offsets.is_empty() => {
            grid_offsets.iter().map(|offset| offset - grid_offsets[0]).collect()
        }
        _ if !slice_numbers.is_empty() => {
            slice_numbers.iter().map(|number| (number - 1.0) * spacing.unwrap_or(1.0)).collect()
        }
        Some(spacing) if attributes.parse_number(tags::FRAME_TIME).is_none() => {
            (0..instance.frame_count).map(|frame_index| frame_index as f64 * spacing).collect()
        }
        _ => Vec::new(),
    };
    if offsets.iter().all(|offset| offset.is_finite()) { offsets } else { Vec::new() }
}

/// Numbers that compare lexicographically with [`f64::total_cmp`].
#[derive(PartialEq)]
pub struct SliceSortKey(Vec<f64>);

impl SliceSortKey {
    /// Returns whether only the instance numbers and frame indices differ.
    pub fn has_same_acquisition(&self, other: &Self) -> bool {
        self.0[..self.0.len() - 2] == other.0[..other.0.len() - 2]
    }
}

impl Eq for SliceSortKey {}

impl Ord for SliceSortKey {
    fn cmp(&self, other: &Self) -> Ordering {
        let orderings = self.0.iter().zip(&other.0).map(|(a, b)| a.total_cmp(b));
        orderings.fold(Ordering::Equal, Ordering::then).then(self.0.len().cmp(&other.0.len()))
    }
}

impl PartialOrd for SliceSortKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
