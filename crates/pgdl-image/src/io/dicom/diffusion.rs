//! The diffusion weighting of a slice, from standard or private attributes.

use dicom_core::Tag;
use dicom_dictionary_std::tags;
use glam::{DMat3, DVec3};

use super::slices::DicomSlice;
use super::vendor::{self, Vendor};

/// Scanners give unweighted volumes b-values up to this, in s/mm².
const MAX_UNWEIGHTED_B_VALUE: f64 = 50.0;

#[derive(Clone, Copy, Default)]
pub struct DiffusionWeighting {
    /// In s/mm².
    pub b_value: f64,
    /// A unit vector in patient (LPS) coordinates, or 0.
    pub direction: DVec3,
}

impl DiffusionWeighting {
    /// Parses the weighting of `slice`, which is 0 without diffusion attributes.
    pub fn from_slice(slice: &DicomSlice) -> Self {
        let parse_vector = |tag| Some(DVec3::from(slice.parse_array(tag)?));
        let parse_components = |tags: [Tag; 3]| {
            let [x, y, z] = tags.map(|tag| slice.parse_number(tag));
            Some(DVec3::new(x?, y?, z?))
        };
        let (mut b_value_factor, vendor) = (1.0, slice.instance.vendor);
        let (b_value, direction) = match vendor {
            Some(Vendor::Siemens) => (
                slice.parse_number(vendor::SIEMENS_B_VALUE),
                parse_vector(vendor::SIEMENS_GRADIENT),
            ),
            Some(Vendor::Philips) => (
                slice.parse_number(vendor::PHILIPS_B_VALUE),
                parse_components(vendor::PHILIPS_GRADIENT),
            ),
            Some(Vendor::Uih) => {
                let gradient = parse_vector(vendor::UIH_GRADIENT).zip(build_image_axes(slice));
                (
                    slice.parse_number(vendor::UIH_B_VALUE),
                    gradient.map(|(gradient, axes)| axes * gradient),
                )
            }
            Some(Vendor::Ge) => {
                let gradient = parse_components(vendor::GE_GRADIENT);
                // The lower shells have the highest shell's b-value, and shorter vectors.
                if let Some(square @ 1e-3..0.94) = gradient.map(DVec3::length_squared) {
                    b_value_factor = square;
                }
                let b_value = slice.parse_number(vendor::GE_B_VALUE).map(|value| value % 1e9);
                (b_value, gradient.and_then(|gradient| convert_logical_gradient(slice, gradient)))
            }
            Some(Vendor::Canon) => (
                None,
                parse_comment_gradient(slice.get_text(tags::IMAGE_COMMENTS))
                    .and_then(|gradient| convert_logical_gradient(slice, gradient)),
            ),
            None => (None, None),
        };
        let b_value = match vendor {
            Some(Vendor::Ge) => b_value.map(|value| (value * b_value_factor).round()),
            _ => slice.parse_number(tags::DIFFUSION_B_VALUE).or(b_value),
        };
        let b_value = b_value.or(slice.parse_number(tags::DIFFUSION_B_VALUE)).unwrap_or(0.0);
        let direction = parse_vector(tags::DIFFUSION_GRADIENT_ORIENTATION).or(direction);
        // Siemens marks a missing direction with components below -1.
        let direction = direction.filter(|vector| b_value > 0.0 && vector.length() < 1.5);
        Self { b_value, direction: direction.unwrap_or_default().normalize_or_zero() }
    }

    pub fn is_directional(self) -> bool {
        self.b_value > MAX_UNWEIGHTED_B_VALUE && self.direction != DVec3::ZERO
    }

    /// Returns whether the slice is weighted but has no direction, like a trace image.
    pub fn is_isotropic(self) -> bool {
        self.b_value > MAX_UNWEIGHTED_B_VALUE && self.direction == DVec3::ZERO
    }

    /// Returns whether both weightings are equal, apart from the gradients that select a slice.
    pub fn is_close_to(self, other: Self) -> bool {
        (self.b_value - other.b_value).abs() <= MAX_UNWEIGHTED_B_VALUE
            && (!self.is_directional() || self.direction.dot(other.direction).abs() > 0.99)
    }
}

/// Parses Canon's `b=1500(0.895,0.000,0.445)`, whose first component is along the phase encoding.
fn parse_comment_gradient(comment: &str) -> Option<DVec3> {
    let (_, text) = comment.split_once("b=")?.1.split_once('(')?;
    let mut components = text.split_once(')')?.0.split(',').map(|text| text.trim().parse().ok());
    let [phase, frequency, slice] = [(); 3].map(|()| components.next().flatten());
    Some(DVec3::new(frequency?, phase?, slice?))
}

/// Builds the matrix whose columns are the x axis, the y axis and the normal of `slice`.
fn build_image_axes(slice: &DicomSlice) -> Option<DMat3> {
    let [x_direction, y_direction] = slice.direction_cosines?;
    Some(DMat3::from_cols(x_direction, y_direction, x_direction.cross(y_direction)))
}

/// Converts `gradient` from the frequency, phase and slice axes of GE and Canon to patient coordinates.
fn convert_logical_gradient(slice: &DicomSlice, gradient: DVec3) -> Option<DVec3> {
    let axes = build_image_axes(slice)?;
    // For sagittal, coronal and axial slices.
    let signs =
        [[1.0, 1.0, -1.0], [-1.0, 1.0, 1.0], [-1.0, -1.0, 1.0]][axes.z_axis.abs().max_position()];
    let DVec3 { x, y, z } = gradient * DVec3::from(signs);
    let (x, y) = match slice.get_text(tags::IN_PLANE_PHASE_ENCODING_DIRECTION) {
        "ROW" => (y, -x),
        "COL" | "COLUMN" => (x, y),
        _ => return None,
    };
    Some(axes * DVec3::new(x, y, z))
}
