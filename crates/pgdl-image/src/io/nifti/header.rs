//! The NIfTI header: the fixed-size fields and the extensions.

use std::io::Read;
use std::sync::Arc;

use pgdl_core::ensure;

use super::extensions::{self, FLAG_BYTES, NiftiExtension};
use super::fields::*;
use super::{MAX_AXES, geometry};
use crate::Grid;
use crate::error::NiftiError;
use crate::error::file::{FileResult, malformed};
use crate::io::Geometry;
use crate::io::header::{FormatMetadata, Header, SourceFormat, TestStatistic};
use crate::io::history::History;
use crate::io::samples::{Dtype, Endian, SampleEncoding};

/// Much larger than any real extension, and small enough for NIfTI-1's `f32` offset to be exact.
const MAX_SAMPLE_OFFSET: u64 = 1 << 27;
const INTENT_T_TEST: f64 = 3.0;
const INTENT_Z_SCORE: f64 = 5.0;
const COMPLEX64: i16 = 32;
const COMPLEX128: i16 = 1792;
const RGB24: i16 = 128;
const RGBA32: i16 = 2304;
const DATATYPES: [(i16, Dtype); 10] = [
    (2, Dtype::Uint8),
    (4, Dtype::Int16),
    (8, Dtype::Int32),
    (16, Dtype::Float32),
    (64, Dtype::Float64),
    (256, Dtype::Int8),
    (512, Dtype::Uint16),
    (768, Dtype::Uint32),
    (1024, Dtype::Int64),
    (1280, Dtype::Uint64),
];

/// The header of a NIfTI or Analyze file.
#[derive(Clone, Debug)]
pub struct NiftiHeader {
    fields: NiftiFixedHeader,
    extensions: Vec<NiftiExtension>,
    is_analyze: bool,
}

impl NiftiHeader {
    /// Reads up to the first sample, or the whole `.hdr` file if `is_pair`. Returns the header and
    /// the byte offset of the samples.
    pub(super) fn read(reader: &mut impl Read, is_pair: bool) -> FileResult<(Self, u64)> {
        let mut fields = read_fixed_header(reader)?;
        let has_magic = |is_pair| fields.get_values(MAGIC) == fields.version.magic(is_pair);
        let is_analyze = !has_magic(false) && !has_magic(true);
        ensure!(
            is_pair || has_magic(false),
            NiftiError::NotSingleFile {
                magic: fields.get_values(MAGIC).iter().map(|&byte| byte as u8).collect(),
                expected_magic: fields
                    .version
                    .magic(false)
                    .iter()
                    .map(|&byte| byte as u8)
                    .collect()
            }
        );
        let offset = fields.get_first_value(VOX_OFFSET);
        if offset.is_nan() || offset > MAX_SAMPLE_OFFSET as f64 {
            malformed!("invalid `vox_offset` {offset}");
        }
        // By the standard, an offset that is too small means "immediately after the extension flag".
        let min_offset = if is_pair { 0 } else { fields.bytes.len() + FLAG_BYTES };
        let offset = (offset as u64).max(min_offset as u64);
        let end = if is_pair { MAX_SAMPLE_OFFSET } else { offset };
        let mut extension_bytes = Vec::new();
        reader.take(end - fields.bytes.len() as u64).read_to_end(&mut extension_bytes)?;
        let extensions = extensions::parse_extensions(&extension_bytes, fields.endian);
        if is_analyze {
            fields = geometry::convert_analyze_header(&fields);
        }
        Ok((Self { fields, extensions, is_analyze }, offset))
    }

    /// Returns a copy with the intent and display range cleared, for derived values such as labels.
    pub(crate) fn without_intent_and_display_range(&self) -> Self {
        let mut header = self.clone();
        for &field in INTENT_AND_DISPLAY_FIELDS {
            header.fields.set_values(field, &vec![0.0; self.fields.get_values(field).len()]);
        }
        header
    }

    pub(super) fn endian(&self) -> Endian {
        self.fields.endian
    }

    pub(super) fn parse_shape(&self) -> FileResult<Vec<usize>> {
        let dim = self.fields.get_values(DIM);
        let axis_count = dim[0] as usize;
        if !(1..=MAX_AXES).contains(&axis_count) {
            malformed!("invalid axis count {} in `dim`: expected 1 to {MAX_AXES}", dim[0]);
        }
        let sizes = &dim[1..=axis_count];
        if let Some(size) = sizes.iter().find(|&&size| size < 1.0) {
            malformed!("invalid axis size {size} in `dim`: expected at least 1");
        }
        Ok(sizes.iter().map(|&size| size as usize).collect())
    }

    pub(super) fn is_complex(&self) -> bool {
        matches!(self.fields.get_first_value(DATATYPE) as i16, COMPLEX64 | COMPLEX128)
    }

    /// Parses the data type and scaling of a sample, or of one component of a complex sample.
    pub(super) fn parse_encoding(&self) -> FileResult<SampleEncoding> {
        let code = self.fields.get_first_value(DATATYPE) as i16;
        let dtype = match (DATATYPES.iter().find(|(candidate, _)| *candidate == code), code) {
            (Some(&(_, dtype)), _) => dtype,
            (_, COMPLEX64) => Dtype::Float32,
            (_, COMPLEX128) => Dtype::Float64,
            (_, RGB24 | RGBA32) => return Err(NiftiError::RgbVoxels { code }.into()),
            _ => return Err(NiftiError::UnsupportedDatatype { code }.into()),
        };
        let (slope, intercept) =
            (self.fields.get_first_value(SCL_SLOPE), self.fields.get_first_value(SCL_INTER));
        if slope == 0.0 || !slope.is_finite() {
            return Ok(SampleEncoding::from_dtype(dtype));
        }
        Ok(SampleEncoding {
            dtype,
            slope,
            intercept: if intercept.is_finite() { intercept } else { 0.0 },
        })
    }

    pub(super) fn parse_geometry(&self, grid: Grid) -> Geometry {
        geometry::read_geometry(&self.fields, grid)
    }

    pub(super) fn parse_history(&self) -> History {
        self.extensions.iter().find_map(NiftiExtension::parse_history).unwrap_or_default()
    }

    /// Encodes the bytes that precede the samples, or the `.hdr` file if `is_pair`.
    pub(super) fn encode_header(
        header: &Header,
        shape: &[usize],
        encoding: SampleEncoding,
        is_pair: bool,
    ) -> Vec<u8> {
        let source = header.source_format.downcast_metadata::<Self>();
        // A NIfTI-2 source stays NIfTI-2, because its geometry would otherwise lose precision.
        let exceeds_nifti1_size = shape.iter().any(|&size| size > i16::MAX as usize);
        let default_version = source.map_or(NiftiVersion::Nifti1, |source| source.fields.version);
        let mut fields = NiftiFixedHeader::new(
            if exceeds_nifti1_size { NiftiVersion::Nifti2 } else { default_version },
            is_pair,
        );
        match source {
            Some(source) => INHERITED_FIELDS
                .iter()
                .chain(INTENT_AND_DISPLAY_FIELDS)
                .for_each(|&field| fields.set_values(field, &source.fields.get_values(field))),
            None => geometry::write_geometry(&header.geometry, &mut fields),
        }
        let source_extensions = source.iter().flat_map(|source| &source.extensions);
        let history = header.history.to_text().map(NiftiExtension::from_comment);
        let extensions = extensions::encode_extensions(
            source_extensions
                .filter(|extension| extension.parse_history().is_none())
                .chain(&history),
        );

        let dim = [shape.len()].into_iter().chain(shape.iter().copied()).chain([1; MAX_AXES]);
        fields.set_values(DIM, &dim.map(|size| size as f64).collect::<Vec<_>>());
        let datatype = DATATYPES.iter().find(|(_, dtype)| *dtype == encoding.dtype);
        let &(code, _) = datatype.expect("the write plan selects a data type that NIfTI supports");
        fields.set_values(DATATYPE, &[code.into()]);
        fields.set_values(BITPIX, &[8.0 * encoding.dtype.size_bytes() as f64]);
        fields.set_values(SCL_SLOPE, &[encoding.slope]);
        fields.set_values(SCL_INTER, &[encoding.intercept]);
        if !is_pair {
            fields.set_values(VOX_OFFSET, &[(fields.bytes.len() + extensions.len()) as f64]);
        }
        [fields.bytes, extensions].concat()
    }
}

fn read_fixed_header(reader: &mut impl Read) -> FileResult<NiftiFixedHeader> {
    // The first field is the header size, which identifies both the version and the byte order.
    let mut bytes = vec![0; 4];
    reader.read_exact(&mut bytes)?;
    let (version, endian) = match bytes[..] {
        [0x5c, 1, 0, 0] => (NiftiVersion::Nifti1, Endian::Little),
        [0, 0, 1, 0x5c] => (NiftiVersion::Nifti1, Endian::Big),
        [0x1c, 2, 0, 0] => (NiftiVersion::Nifti2, Endian::Little),
        [0, 0, 2, 0x1c] => (NiftiVersion::Nifti2, Endian::Big),
        [0x1f, 0x8b, ..] => malformed!("expected a NIfTI header, got gzip data"),
        _ => malformed!("no NIfTI header: expected `sizeof_hdr` 348 or 540, got bytes {bytes:?}"),
    };
    bytes.resize(version.header_bytes(), 0);
    reader.read_exact(&mut bytes[4..])?;
    Ok(NiftiFixedHeader { version, endian, bytes })
}

impl FormatMetadata for NiftiHeader {
    /// Returns whether the file has an sform or a qform. Analyze does not record left and right.
    fn has_orientation(&self) -> bool {
        let has_transform = |code_field| geometry::has_transform(&self.fields, code_field);
        !self.is_analyze && (has_transform(SFORM_CODE) || has_transform(QFORM_CODE))
    }

    fn format_name(&self) -> String {
        match self.fields.version {
            _ if self.is_analyze => "Analyze 7.5",
            NiftiVersion::Nifti1 => "NIfTI-1",
            NiftiVersion::Nifti2 => "NIfTI-2",
        }
        .into()
    }

    fn get_test_statistic(&self) -> Option<TestStatistic> {
        // SPM sets no intent, and describes a t map as `SPM{T_[24.0]} - contrast 1`.
        let description: String = self
            .fields
            .get_values(DESCRIPTION)
            .iter()
            .map(|&byte| char::from(byte as u8))
            .collect();
        let parse_spm_dof = || description.strip_prefix("SPM{T_[")?.split_once(']')?.0.parse().ok();
        let dof = match self.fields.get_first_value(INTENT_CODE) {
            INTENT_Z_SCORE => return Some(TestStatistic::Z),
            INTENT_T_TEST => self.fields.get_first_value(INTENT_PARAMETERS),
            // NIFTI_FIRST_STATCODE to NIFTI_LAST_STATCODE.
            2.0..=24.0 => return Some(TestStatistic::Other),
            _ => parse_spm_dof()?,
        };
        Some(TestStatistic::T { dof: (dof >= 1.0 && dof.is_finite()).then_some(dof) })
    }

    fn to_derived_format(&self) -> Option<SourceFormat> {
        Some(SourceFormat::Nifti(Arc::new(self.without_intent_and_display_range())))
    }
}
