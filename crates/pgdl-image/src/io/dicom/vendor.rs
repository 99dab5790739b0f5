//! The manufacturer of a file, and the private attributes that pgdl reads. Each vendor keeps those in
//! fixed blocks.

use dicom_core::{Tag, VR};
use dicom_dictionary_std::tags;

use super::attributes::DicomAttributes;

pub const GE_SEQUENCE_NAME: Tag = Tag(0x0019, 0x109c);
pub const GE_INTERNAL_SEQUENCE_NAME: Tag = Tag(0x0019, 0x109e);
pub const GE_GRADIENT: [Tag; 3] = [Tag(0x0019, 0x10bb), Tag(0x0019, 0x10bc), Tag(0x0019, 0x10bd)];
pub const GE_PRIVATE_CREATOR: Tag = Tag(0x0043, 0x0010);
/// The value is 0 for magnitude, 1 for phase, 2 for real and 3 for imaginary.
pub const GE_COMPLEX_COMPONENT: Tag = Tag(0x0043, 0x102f);
/// The first value is the b-value, modulo 1e9.
pub const GE_B_VALUE: Tag = Tag(0x0043, 0x1039);
/// The pause after each volume, in seconds.
pub const GE_GROUP_DELAY: Tag = Tag(0x0043, 0x107c);
pub const PHILIPS_B_VALUE: Tag = Tag(0x2001, 0x1003);
pub const PHILIPS_PHASE_NUMBER: Tag = Tag(0x2001, 0x1008);
pub const PHILIPS_SCALE_SLOPE: Tag = Tag(0x2005, 0x100e);
pub const PHILIPS_GRADIENT: [Tag; 3] =
    [Tag(0x2005, 0x10b0), Tag(0x2005, 0x10b1), Tag(0x2005, 0x10b2)];
/// Holds the private attributes of one frame of an enhanced file.
pub const PHILIPS_FRAME_SEQUENCE: Tag = Tag(0x2005, 0x140f);
pub const PHILIPS_B_VALUE_INDEX: Tag = Tag(0x2005, 0x1412);
pub const PHILIPS_GRADIENT_INDEX: Tag = Tag(0x2005, 0x1413);
/// `CONTROL` or `LABEL`, in arterial spin labelling.
pub const PHILIPS_LABEL_TYPE: Tag = Tag(0x2005, 0x1429);
pub const PHILIPS_ACQUISITION_ORDER: Tag = Tag(0x2005, 0x1596);
pub const SIEMENS_SLICE_COUNT: Tag = Tag(0x0019, 0x100a);
pub const SIEMENS_B_VALUE: Tag = Tag(0x0019, 0x100c);
pub const SIEMENS_GRADIENT: Tag = Tag(0x0019, 0x100e);
/// The CSA image header is in one of the first three blocks of its group.
pub const SIEMENS_CSA_HEADERS: [Tag; 3] =
    [Tag(0x0029, 0x1010), Tag(0x0029, 0x1110), Tag(0x0029, 0x1210)];
pub const UIH_B_VALUE: Tag = Tag(0x0065, 0x1009);
/// Along the axes of the image.
pub const UIH_GRADIENT: Tag = Tag(0x0065, 0x1037);
pub const UIH_SLICE_COUNT: Tag = Tag(0x0065, 0x1050);
/// Has one item for each slice of a grid.
pub const UIH_SLICE_SEQUENCE: Tag = Tag(0x0065, 0x1051);

/// Returns the value representation of `tag`, if it is a private attribute that the parser retains.
pub fn find_private_vr(tag: Tag) -> Option<VR> {
    Some(match tag {
        GE_SEQUENCE_NAME | GE_INTERNAL_SEQUENCE_NAME | GE_PRIVATE_CREATOR => VR::LO,
        GE_COMPLEX_COMPONENT => VR::SS,
        GE_GROUP_DELAY | PHILIPS_B_VALUE | PHILIPS_SCALE_SLOPE => VR::FL,
        GE_B_VALUE
        | PHILIPS_PHASE_NUMBER
        | PHILIPS_B_VALUE_INDEX
        | PHILIPS_GRADIENT_INDEX
        | PHILIPS_ACQUISITION_ORDER
        | SIEMENS_B_VALUE => VR::IS,
        PHILIPS_LABEL_TYPE => VR::CS,
        SIEMENS_SLICE_COUNT => VR::US,
        SIEMENS_GRADIENT | UIH_B_VALUE | UIH_GRADIENT => VR::FD,
        _ if tag == UIH_SLICE_COUNT || GE_GRADIENT.contains(&tag) => VR::DS,
        _ if PHILIPS_GRADIENT.contains(&tag) => VR::FL,
        _ if SIEMENS_CSA_HEADERS.contains(&tag) => VR::OB,
        _ => return None,
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Vendor {
    Canon,
    Ge,
    Philips,
    Siemens,
    Uih,
}

impl Vendor {
    pub fn from_attributes(attributes: &DicomAttributes) -> Option<Self> {
        let name = attributes.get_text(tags::MANUFACTURER).to_ascii_uppercase();
        Some(match name.split([' ', '_', ',']).next()? {
            "CANON" | "TOSHIBA" => Self::Canon,
            "GE" | "GEMS" | "GEHC" => Self::Ge,
            "PHILIPS" => Self::Philips,
            "SIEMENS" => Self::Siemens,
            "UIH" => Self::Uih,
            _ => return None,
        })
    }

    /// Returns the name that BIDS uses.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Canon => "Canon",
            Self::Ge => "GE",
            Self::Philips => "Philips",
            Self::Siemens => "Siemens",
            Self::Uih => "UIH",
        }
    }
}
