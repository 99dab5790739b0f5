//! The offset and type of each header field in both versions, from `nifti1.h` and `nifti2.h`.

use std::ops::Range;

use crate::io::samples::Dtype::{
    Float32 as F32, Float64 as F64, Int16 as I16, Int32 as I32, Int64 as I64, Uint8 as U8,
};
use crate::io::samples::{Dtype, Endian};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NiftiVersion {
    Nifti1,
    Nifti2,
}

impl NiftiVersion {
    pub const fn header_bytes(self) -> usize {
        match self {
            Self::Nifti1 => 348,
            Self::Nifti2 => 540,
        }
    }

    pub fn magic(self, is_pair: bool) -> [f64; 4] {
        [b'n', if is_pair { b'i' } else { b'+' }, b'1' + self as u8, 0].map(f64::from)
    }
}

/// An array of numbers in the header, with its offset and type in NIfTI-1 and in NIfTI-2.
#[derive(Clone, Copy)]
pub struct NiftiField {
    element_count: usize,
    offsets_and_dtypes: [(usize, Dtype); 2],
}

/// Defines a field from its byte offset and data type in each version.
const fn define_field(
    element_count: usize,
    nifti1: (usize, Dtype),
    nifti2: (usize, Dtype),
) -> NiftiField {
    NiftiField { element_count, offsets_and_dtypes: [nifti1, nifti2] }
}

pub const SIZEOF_HDR: NiftiField = define_field(1, (0, I32), (0, I32));
pub const MAGIC: NiftiField = define_field(4, (344, U8), (4, U8));
pub const DIM: NiftiField = define_field(8, (40, I16), (16, I64));
pub const DATATYPE: NiftiField = define_field(1, (70, I16), (12, I16));
pub const BITPIX: NiftiField = define_field(1, (72, I16), (14, I16));
pub const PIXDIM: NiftiField = define_field(8, (76, F32), (104, F64));
pub const VOX_OFFSET: NiftiField = define_field(1, (108, F32), (168, I64));
pub const SCL_SLOPE: NiftiField = define_field(1, (112, F32), (176, F64));
pub const SCL_INTER: NiftiField = define_field(1, (116, F32), (184, F64));
pub const XYZT_UNITS: NiftiField = define_field(1, (123, U8), (500, I32));
pub const QFORM_CODE: NiftiField = define_field(1, (252, I16), (344, I32));
pub const SFORM_CODE: NiftiField = define_field(1, (254, I16), (348, I32));
pub const QUATERN: NiftiField = define_field(3, (256, F32), (352, F64));
pub const QOFFSET: NiftiField = define_field(3, (268, F32), (376, F64));
pub const SROW: NiftiField = define_field(12, (280, F32), (400, F64));
/// `intent_p1` to `intent_p3`.
pub const INTENT_PARAMETERS: NiftiField = define_field(3, (56, F32), (80, F64));
pub const INTENT_CODE: NiftiField = define_field(1, (68, I16), (504, I32));
const DISPLAY_RANGE: NiftiField = define_field(2, (124, F32), (192, F64));
/// `descrip` and the adjacent `aux_file`.
pub const DESCRIPTION: NiftiField = define_field(104, (148, U8), (240, U8));
/// The one-based voxel coordinates of the world origin, as SPM stores them in an Analyze header.
pub const ORIGINATOR: NiftiField = define_field(3, (253, I16), (253, I16));

/// The fields that have the same offset and meaning in Analyze 7.5, including SPM's scaling.
pub const ANALYZE_FIELDS: &[NiftiField] =
    &[DIM, DATATYPE, PIXDIM, SCL_SLOPE, SCL_INTER, DISPLAY_RANGE, DESCRIPTION];

/// The fields that specify the meaning and display range of the values. An output inherits them too.
pub const INTENT_AND_DISPLAY_FIELDS: &[NiftiField] = &[
    DISPLAY_RANGE,
    INTENT_PARAMETERS,
    INTENT_CODE,
    define_field(16, (328, U8), (508, U8)), // intent_name
];

/// The fields that an output inherits from its source. None describes how samples are stored.
pub const INHERITED_FIELDS: &[NiftiField] = &[
    PIXDIM,
    XYZT_UNITS,
    QFORM_CODE,
    SFORM_CODE,
    QUATERN,
    QOFFSET,
    SROW,
    DESCRIPTION,
    define_field(1, (39, U8), (524, U8)),    // dim_info
    define_field(1, (74, I16), (224, I64)),  // slice_start
    define_field(1, (120, I16), (232, I64)), // slice_end
    define_field(1, (122, U8), (496, I32)),  // slice_code
    define_field(2, (132, F32), (208, F64)), // slice_duration, toffset
];

/// The fixed-size part of a header.
#[derive(Clone, Debug)]
pub struct NiftiFixedHeader {
    pub version: NiftiVersion,
    pub endian: Endian,
    pub bytes: Vec<u8>,
}

impl NiftiFixedHeader {
    /// Creates a header that is zero except for its size and magic number. Like the samples, it is
    /// in native byte order.
    pub fn new(version: NiftiVersion, is_pair: bool) -> Self {
        let bytes = vec![0; version.header_bytes()];
        let mut fields = Self { version, endian: Endian::NATIVE, bytes };
        fields.set_values(SIZEOF_HDR, &[version.header_bytes() as f64]);
        fields.set_values(MAGIC, &version.magic(is_pair));
        if version == NiftiVersion::Nifti2 {
            // These bytes of the magic number detect a transfer that converted line endings.
            fields.bytes[8..12].copy_from_slice(b"\r\n\x1a\n");
        }
        fields
    }

    pub fn get_values(&self, field: NiftiField) -> Vec<f64> {
        let (range, dtype) = self.locate_field(field);
        dtype.decode_values(&self.bytes[range], self.endian)
    }

    pub fn get_first_value(&self, field: NiftiField) -> f64 {
        self.get_values(field)[0]
    }

    /// Sets the leading elements of `field` to `values`, ignoring any excess values.
    pub fn set_values(&mut self, field: NiftiField, values: &[f64]) {
        let (range, dtype) = self.locate_field(field);
        let bytes =
            &mut self.bytes[range][..values.len().min(field.element_count) * dtype.size_bytes()];
        dtype.encode_values(values, bytes);
        // The byte swap is its own inverse, so this converts to the byte order of the header.
        self.endian.convert_to_native(dtype.size_bytes(), bytes);
    }

    /// Returns the byte range and data type of `field` in this version.
    fn locate_field(&self, field: NiftiField) -> (Range<usize>, Dtype) {
        let (offset, dtype) = field.offsets_and_dtypes[self.version as usize];
        (offset..offset + field.element_count * dtype.size_bytes(), dtype)
    }
}
