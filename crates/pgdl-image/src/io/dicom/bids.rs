//! The files that accompany a NIfTI image in the Brain Imaging Data Structure (BIDS).

use dicom_core::Tag;
use dicom_dictionary_std::tags;
use glam::DVec3;
use serde_json::{Map, Value};

use super::diffusion::DiffusionWeighting;
use super::instance::parse_modality;
use super::slices::DicomSlice;
use super::stack::SliceStack;
use crate::io::axes::ImageAxis;

/// Each numeric key, with its attribute and the divisor that converts it to the unit of BIDS.
const NUMERIC_KEYS: [(&str, Tag, f64); 13] = [
    ("MagneticFieldStrength", tags::MAGNETIC_FIELD_STRENGTH, 1.0),
    ("ImagingFrequency", tags::IMAGING_FREQUENCY, 1.0),
    ("SliceThickness", tags::SLICE_THICKNESS, 1.0),
    ("SpacingBetweenSlices", tags::SPACING_BETWEEN_SLICES, 1.0),
    ("RepetitionTime", tags::REPETITION_TIME, 1e3),
    ("EchoTime", tags::ECHO_TIME, 1e3),
    ("EchoTime", tags::EFFECTIVE_ECHO_TIME, 1e3),
    ("InversionTime", tags::INVERSION_TIME, 1e3),
    ("FlipAngle", tags::FLIP_ANGLE, 1.0),
    ("EchoTrainLength", tags::ECHO_TRAIN_LENGTH, 1.0),
    ("PixelBandwidth", tags::PIXEL_BANDWIDTH, 1.0),
    ("KVP", tags::KVP, 1.0),
    ("SeriesNumber", tags::SERIES_NUMBER, 1.0),
];

/// Formats the extension and the contents of each sidecar of `stack`.
pub fn format_sidecars(stack: &SliceStack) -> Vec<(&'static str, String)> {
    let get_size =
        |axis| stack.outer_axes.iter().find(|(other, _)| *other == axis).map(|&(_, size)| size);
    let step = match stack.slices[0].instance.mosaic {
        Some(_) => 1,
        None => get_size(ImageAxis::Z).unwrap_or(1),
    };
    let volumes: Vec<&DicomSlice> = stack.slices.iter().step_by(step).collect();
    let mut sidecars = vec![("json", format!("{:#}\n", build_metadata(&volumes)))];
    // The tables describe the fourth axis, along which every echo has the same weightings.
    let weightings: Vec<_> = volumes
        .iter()
        .take(get_size(ImageAxis::Time).unwrap_or(1))
        .map(|slice| DiffusionWeighting::from_slice(slice))
        .collect();
    let format_row = |get_value: &dyn Fn(&DiffusionWeighting) -> f64| {
        let values =
            weightings.iter().map(|weighting| (get_value(weighting) * 1e6).round() / 1e6 + 0.0);
        values.map(|value| value.to_string()).collect::<Vec<_>>().join(" ") + "\n"
    };
    if weightings.iter().any(|weighting| weighting.is_directional() || weighting.is_isotropic()) {
        sidecars.push(("bval", format_row(&|weighting| weighting.b_value)));
    }
    if weightings.iter().any(|weighting| weighting.is_directional())
        && let Some(affine) = stack.geometry.voxel_to_world
    {
        // FSL's vectors are along the voxel axes, with the first reversed if those are right-handed.
        let [x_axis, y_axis, z_axis] = [0, 1, 2]
            .map(|axis| (affine.col(axis).truncate() * DVec3::new(-1.0, -1.0, 1.0)).normalize());
        let normal = x_axis.cross(y_axis);
        let handedness = normal.dot(z_axis).signum();
        let rows = [-handedness * x_axis, y_axis, handedness * normal]
            .map(|axis| format_row(&|weighting| weighting.direction.dot(axis)));
        sidecars.push(("bvec", rows.concat()));
    }
    sidecars
}

/// Builds the JSON metadata from one slice of each volume. A value that differs between the volumes
/// becomes an array.
fn build_metadata(volumes: &[&DicomSlice]) -> Value {
    let (first, mut metadata) = (volumes[0], Map::new());
    metadata.insert("Modality".into(), parse_modality(&first.instance.shared_attributes).into());
    metadata.extend(
        first.instance.vendor.map(|vendor| ("Manufacturer".into(), vendor.get_name().into())),
    );
    for (key, tag, divisor) in NUMERIC_KEYS {
        let parse_value = |slice: &&DicomSlice| {
            let value = match tag {
                tags::REPETITION_TIME => slice.parse_repetition_time()?,
                _ => slice.parse_number(tag)?,
            } / divisor;
            let rounded = (value * 1e9).round() / 1e9;
            Some(if rounded.fract() == 0.0 { Value::from(rounded as i64) } else { rounded.into() })
        };
        match volumes.iter().map(parse_value).collect::<Option<Vec<Value>>>() {
            Some(values) if values.iter().any(|value| *value != values[0]) => {
                metadata.insert(key.into(), values.into())
            }
            Some(mut values) if values[0] != 0 => {
                metadata.insert(key.into(), values.swap_remove(0))
            }
            _ => None,
        };
    }
    let phase_axis = match first.get_text(tags::IN_PLANE_PHASE_ENCODING_DIRECTION) {
        "ROW" => Some("i"),
        "COL" | "COLUMN" => Some("j"),
        _ => None,
    };
    metadata.extend(phase_axis.map(|axis| ("PhaseEncodingAxis".into(), axis.into())));
    metadata.insert("ConversionSoftware".into(), "pgdl".into());
    metadata.into()
}
