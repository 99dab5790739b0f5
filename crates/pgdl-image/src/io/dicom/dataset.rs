//! A streaming parser that retains selected attributes and locates the pixel data.
//!
//! dicom-rs decodes only the element headers. Its own dataset reader would load every value, with
//! no limit on the length or nesting depth that the file declares.

use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use dicom_core::{DataElementHeader, Tag, VR};
use dicom_dictionary_std::{tags, uids};
use dicom_encoding::decode::Decode;
use dicom_encoding::decode::explicit_be::ExplicitVRBigEndianDecoder;
use dicom_encoding::decode::explicit_le::ExplicitVRLittleEndianDecoder;
use flate2::bufread::DeflateDecoder;
use pgdl_core::ensure;

use super::attributes::{
    AttributeValue, DicomAttributes, FLATTENED_SEQUENCES, RETAINED_ATTRIBUTES,
};
use super::vendor::{self, Vendor};
use crate::error::DicomError;
use crate::error::file::{FileError, FileResult, malformed};
use crate::io::input::InputFile;
use crate::io::samples::Endian;

const PREAMBLE_BYTES: usize = 128;
/// A sequence and each of its items count as one level each.
const MAX_NESTING_DEPTH: usize = 64;
pub const MAX_FRAMES: usize = 1 << 22;
/// A deflated dataset is inflated in memory.
const MAX_INFLATED_BYTES: u64 = 1 << 31;
/// Large enough for one number per frame at [`MAX_FRAMES`].
const MAX_VALUE_BYTES: u32 = 1 << 26;
const UNDEFINED_LENGTH: u32 = u32::MAX;
const EXPLICIT_VR_BIG_ENDIAN_UID: &str = "1.2.840.10008.1.2.2";
const ITEM_TAG: Tag = Tag(0xfffe, 0xe000);
const ITEM_DELIMITER_TAG: Tag = Tag(0xfffe, 0xe00d);
const SEQUENCE_DELIMITER_TAG: Tag = Tag(0xfffe, 0xe0dd);
const PIXEL_DATA_TAGS: [Tag; 3] =
    [tags::PIXEL_DATA, tags::FLOAT_PIXEL_DATA, tags::DOUBLE_FLOAT_PIXEL_DATA];

/// A range of bytes in a file or in an inflated dataset.
#[derive(Clone, Copy)]
pub struct ByteSpan {
    pub offset: u64,
    pub length: u64,
}

/// The location and encoding of the pixel data.
pub enum PixelDataElement {
    Native {
        span: ByteSpan,
        endian: Endian,
        is_float: bool,
        /// Whether the value representation (VR) is `OW`, that is, 16-bit words.
        has_word_vr: bool,
    },
    /// The Basic Offset Table, followed by the compressed fragments.
    Encapsulated(Vec<ByteSpan>),
}

/// The retained contents of one file.
#[derive(Default)]
pub struct DicomDataset {
    /// Whether `DICM` follows the preamble, as it does in all but legacy files.
    pub has_dicm_prefix: bool,
    pub shared_attributes: DicomAttributes,
    pub per_frame_attributes: Vec<DicomAttributes>,
    pub pixel_element: Option<PixelDataElement>,
    /// The dataset of a deflated file. If present, spans index this buffer instead of the file.
    pub inflated_bytes: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq)]
enum VrEncoding {
    Implicit,
    Explicit(Endian),
}

/// Where the attributes at a nesting level are stored.
#[derive(Clone, Copy, PartialEq)]
enum AttributeScope {
    Shared,
    /// The Per-frame Functional Groups Sequence, in which each item describes the next frame.
    PerFrameSequence,
    Frame,
    /// A private sequence of a frame, whose copies of standard attributes are skipped.
    PrivateFrame,
    Ignored,
}

/// The parser state of the top-level dataset, or of an enclosing sequence or item.
#[derive(Clone, Copy)]
struct NestingLevel {
    scope: AttributeScope,
    vr_encoding: VrEncoding,
    /// `None` if the length is undefined.
    end_offset: Option<u64>,
}

impl NestingLevel {
    fn new_top_level(vr_encoding: VrEncoding) -> Self {
        Self { scope: AttributeScope::Shared, vr_encoding, end_offset: None }
    }
}

impl DicomDataset {
    /// Parses the file at `path` into `self`, and returns false if it is not DICOM. On error,
    /// `self` retains the attributes parsed so far.
    pub fn read_file(&mut self, path: &Path) -> FileResult<bool> {
        let InputFile { file, size_bytes } = InputFile::open(path)?;
        let mut reader = BufReader::with_capacity(1 << 13, file);
        let prefix = reader.fill_buf()?;
        let start_offset = match (prefix.get(PREAMBLE_BYTES..PREAMBLE_BYTES + 4), prefix) {
            (Some(b"DICM"), _) => PREAMBLE_BYTES + 4,
            // Legacy files have no preamble, and start with a tag of group 2 or 8.
            (_, [2 | 8, 0, ..=0x18, 0, ..]) => 0,
            _ => return Ok(false),
        };
        reader.consume(start_offset);
        self.has_dicm_prefix = start_offset > 0;
        let mut parser =
            DatasetParser { reader, position: start_offset as u64, size_bytes, dataset: self };
        // The file meta information (group 2) is always explicit VR little endian.
        while parser.peek_tag_and_vr()?.starts_with(&[2, 0]) {
            let level = NestingLevel::new_top_level(VrEncoding::Explicit(Endian::Little));
            let element = parser.read_element_header(level.vr_encoding)?;
            parser.read_element_value(element, level)?;
        }
        match parser.dataset.shared_attributes.get_text(tags::TRANSFER_SYNTAX_UID) {
            uids::DEFLATED_EXPLICIT_VR_LITTLE_ENDIAN => {
                let mut inflated_bytes = Vec::new();
                DeflateDecoder::new(parser.reader)
                    .take(MAX_INFLATED_BYTES)
                    .read_to_end(&mut inflated_bytes)?;
                let size_bytes = inflated_bytes.len() as u64;
                ensure!(
                    size_bytes < MAX_INFLATED_BYTES,
                    DicomError::InflatedDatasetTooLarge { limit_bytes: MAX_INFLATED_BYTES }
                );
                let reader = Cursor::new(&inflated_bytes[..]);
                DatasetParser { reader, position: 0, size_bytes, dataset: self }
                    .parse_elements(Endian::Little)?;
                self.inflated_bytes = Some(inflated_bytes);
            }
            EXPLICIT_VR_BIG_ENDIAN_UID => parser.parse_elements(Endian::Big)?,
            _ => parser.parse_elements(Endian::Little)?,
        }
        Ok(true)
    }
}

struct DatasetParser<'a, R> {
    reader: R,
    /// The offset of the next byte of `reader`.
    position: u64,
    size_bytes: u64,
    dataset: &'a mut DicomDataset,
}

impl<R: BufRead + Seek> DatasetParser<'_, R> {
    /// Parses elements up to the top-level pixel data or the end of the input.
    fn parse_elements(mut self, endian: Endian) -> FileResult<()> {
        // The declared transfer syntax is often wrong, so the VR encoding is detected. Two
        // uppercase letters are a VR, since they are implausible as the start of the first
        // element's length.
        let is_explicit = self.peek_tag_and_vr()?[4..].iter().all(u8::is_ascii_uppercase);
        let top_level_encoding =
            if is_explicit { VrEncoding::Explicit(endian) } else { VrEncoding::Implicit };
        let mut levels = vec![NestingLevel::new_top_level(top_level_encoding)];
        loop {
            while levels
                .pop_if(|level| level.end_offset.is_some_and(|end| end <= self.position))
                .is_some()
            {}
            let (level, depth) = (levels[levels.len() - 1], levels.len());
            if depth == 1 && self.position == self.size_bytes {
                return Ok(());
            }
            if depth > MAX_NESTING_DEPTH {
                malformed!("sequence nesting depth exceeds {}", MAX_NESTING_DEPTH / 2);
            }
            let element = self.read_element_header(level.vr_encoding)?;
            let (tag, length) = (element.tag, element.len.0);
            let end_offset =
                (length != UNDEFINED_LENGTH).then(|| self.position + u64::from(length));
            match (tag, resolve_child_scope(tag, level.scope, &self.dataset.shared_attributes)) {
                _ if depth == 1 && PIXEL_DATA_TAGS.contains(&tag) => {
                    return self.locate_pixel_data(element, top_level_encoding);
                }
                (ITEM_DELIMITER_TAG | SEQUENCE_DELIMITER_TAG, _) => {
                    levels.pop_if(|_| depth > 1 && level.end_offset.is_none());
                }
                (ITEM_TAG, AttributeScope::PerFrameSequence)
                    if self.dataset.per_frame_attributes.len() < MAX_FRAMES =>
                {
                    self.dataset.per_frame_attributes.push(DicomAttributes::default());
                    levels.push(NestingLevel { scope: AttributeScope::Frame, end_offset, ..level });
                }
                (_, AttributeScope::Ignored) if end_offset.is_some() => {
                    self.read_element_value(element, level)?
                }
                (_, scope) => {
                    // The contents of a sequence with VR `UN` are always implicit VR.
                    let has_unknown_vr = element.vr == VR::UN && tag != ITEM_TAG;
                    let vr_encoding =
                        if has_unknown_vr { VrEncoding::Implicit } else { level.vr_encoding };
                    levels.push(NestingLevel { scope, vr_encoding, end_offset });
                }
            }
        }
    }

    /// Returns the next six bytes without consuming them, or zeros if fewer remain.
    fn peek_tag_and_vr(&mut self) -> FileResult<[u8; 6]> {
        let mut bytes = [0; 6];
        if self.position + 6 <= self.size_bytes {
            self.reader.read_exact(&mut bytes)?;
            self.reader.seek_relative(-6)?;
        }
        Ok(bytes)
    }

    fn read_element_header(&mut self, vr_encoding: VrEncoding) -> FileResult<DataElementHeader> {
        let result = match vr_encoding {
            VrEncoding::Explicit(Endian::Little) => {
                ExplicitVRLittleEndianDecoder::default().decode_header(&mut self.reader)
            }
            VrEncoding::Explicit(Endian::Big) => {
                ExplicitVRBigEndianDecoder::default().decode_header(&mut self.reader)
            }
            // The implicit VR decoder of dicom-rs would first build the whole attribute dictionary.
            VrEncoding::Implicit => ExplicitVRLittleEndianDecoder::default()
                .decode_tag(&mut self.reader)
                .map(|tag| (DataElementHeader::new(tag, VR::UN, dicom_core::Length(0)), 8)),
        };
        let (mut element, header_length) = result.map_err(|_| FileError::Truncated)?;
        if vr_encoding == VrEncoding::Implicit {
            let mut length_bytes = [0; 4];
            self.reader.read_exact(&mut length_bytes)?;
            element.len.0 = u32::from_le_bytes(length_bytes);
        }
        self.position += header_length as u64;
        Ok(element)
    }

    /// Adds `length` to `position` without moving the reader, and returns the span covered.
    fn advance_position(&mut self, length: u32) -> FileResult<ByteSpan> {
        let span = ByteSpan { offset: self.position, length: length.into() };
        self.position += span.length;
        if self.position > self.size_bytes { Err(FileError::Truncated) } else { Ok(span) }
    }

    fn skip_bytes(&mut self, length: u32) -> FileResult<ByteSpan> {
        let span = self.advance_position(length)?;
        self.reader.seek_relative(length.into())?;
        Ok(span)
    }

    /// Stores the value of `element` in the scope of `level` if it is a retained attribute, and
    /// skips it otherwise.
    fn read_element_value(
        &mut self,
        element: DataElementHeader,
        level: NestingLevel,
    ) -> FileResult<()> {
        let DataElementHeader { tag, vr, len: dicom_core::Length(length) } = element;
        let default_vr = match tag.group() % 2 {
            1 => vendor::find_private_vr(tag),
            _ if level.scope == AttributeScope::PrivateFrame => None,
            _ => RETAINED_ATTRIBUTES
                .iter()
                .find(|(retained_tag, _)| *retained_tag == tag)
                .map(|&(_, vr)| vr),
        };
        let Some(default_vr) = default_vr.filter(|_| {
            !matches!(level.scope, AttributeScope::PerFrameSequence | AttributeScope::Ignored)
                && length > 0
        }) else {
            return self.skip_bytes(length).map(drop);
        };
        self.advance_position(length)?;
        if length > MAX_VALUE_BYTES {
            malformed!("attribute {tag} has {length} bytes, above the limit of {MAX_VALUE_BYTES}");
        }
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes)?;
        let value = match level.vr_encoding {
            VrEncoding::Explicit(endian) if vr != VR::UN => AttributeValue { vr, endian, bytes },
            _ => AttributeValue { vr: default_vr, endian: Endian::Little, bytes },
        };
        match self.dataset.per_frame_attributes.last_mut() {
            Some(attributes) if level.scope != AttributeScope::Shared => {
                attributes.insert(tag, value)
            }
            _ => self.dataset.shared_attributes.insert(tag, value),
        }
        Ok(())
    }

    /// Records the spans of the pixel data `element` without reading its value.
    fn locate_pixel_data(
        mut self,
        element: DataElementHeader,
        vr_encoding: VrEncoding,
    ) -> FileResult<()> {
        let pixel_element = if element.len.0 == UNDEFINED_LENGTH {
            let mut item_spans = Vec::new();
            loop {
                let header = self.read_element_header(VrEncoding::Implicit)?;
                match header.tag {
                    ITEM_TAG => item_spans.push(self.skip_bytes(header.len.0)?),
                    SEQUENCE_DELIMITER_TAG => break PixelDataElement::Encapsulated(item_spans),
                    tag => {
                        malformed!("expected an item tag in the encapsulated pixel data, got {tag}")
                    }
                }
            }
        } else {
            PixelDataElement::Native {
                span: self.advance_position(element.len.0)?,
                endian: match vr_encoding {
                    VrEncoding::Explicit(endian) => endian,
                    VrEncoding::Implicit => Endian::Little,
                },
                is_float: element.tag != tags::PIXEL_DATA,
                has_word_vr: element.vr == VR::OW,
            }
        };
        self.dataset.pixel_element = Some(pixel_element);
        Ok(())
    }
}

/// Returns the scope of any elements nested in the element `tag`.
fn resolve_child_scope(
    tag: Tag,
    parent_scope: AttributeScope,
    shared_attributes: &DicomAttributes,
) -> AttributeScope {
    match (tag, parent_scope) {
        (tags::PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE, AttributeScope::Shared) => {
            AttributeScope::PerFrameSequence
        }
        (vendor::UIH_SLICE_SEQUENCE, AttributeScope::Shared)
            if Vendor::from_attributes(shared_attributes) == Some(Vendor::Uih) =>
        {
            AttributeScope::PerFrameSequence
        }
        (vendor::PHILIPS_FRAME_SEQUENCE, AttributeScope::Frame)
            if Vendor::from_attributes(shared_attributes) == Some(Vendor::Philips) =>
        {
            AttributeScope::PrivateFrame
        }
        (ITEM_TAG, _) => parent_scope,
        _ if parent_scope != AttributeScope::PrivateFrame && FLATTENED_SEQUENCES.contains(&tag) => {
            parent_scope
        }
        _ => AttributeScope::Ignored,
    }
}
