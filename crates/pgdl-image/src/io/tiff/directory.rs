//! Reads image file directories (IFDs), each of which stores the tags of one page.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufReader;

use pgdl_core::ensure;
use tiff::Directory;
use tiff::decoder::Decoder;
use tiff::tags::{ByteOrder, IfdPointer, Tag, Type, ValueBuffer};

use crate::error::TiffError;
use crate::error::file::{FileError, FileResult, malformed};
use crate::io::input::InputFile;
use crate::io::samples::{Dtype, Endian};

pub const MAX_PAGES: usize = 1 << 22;
const BIGTIFF_VERSION: u64 = 43;

/// A tag with its values in native byte order.
#[derive(Clone, Debug)]
pub struct TiffField {
    pub tag: Tag,
    pub field_type: Type,
    pub bytes: Vec<u8>,
}

impl TiffField {
    pub fn new<T: bytemuck::Pod>(tag: Tag, field_type: Type, values: &[T]) -> Self {
        Self { tag, field_type, bytes: bytemuck::cast_slice(values).to_vec() }
    }

    pub fn from_text(tag: Tag, text: &str) -> Self {
        Self { tag, field_type: Type::ASCII, bytes: [text.as_bytes(), &[0]].concat() }
    }

    /// Decodes the values as numbers. Returns an empty vector for an unsupported field type.
    pub fn decode_numbers(&self) -> Vec<f64> {
        let decode_as = |dtype: Dtype| dtype.decode_values(&self.bytes, Endian::NATIVE);
        match self.field_type {
            Type::BYTE => decode_as(Dtype::Uint8),
            Type::SHORT => decode_as(Dtype::Uint16),
            Type::LONG => decode_as(Dtype::Uint32),
            Type::LONG8 => decode_as(Dtype::Uint64),
            Type::SSHORT => decode_as(Dtype::Int16),
            Type::SLONG => decode_as(Dtype::Int32),
            Type::FLOAT => decode_as(Dtype::Float32),
            Type::DOUBLE => decode_as(Dtype::Float64),
            Type::RATIONAL => decode_as(Dtype::Uint32)
                .as_chunks()
                .0
                .iter()
                .map(|[numerator, denominator]| numerator / denominator)
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// A cursor over the directories of a file. Tags are read from the current directory.
pub struct IfdReader {
    decoder: Decoder<BufReader<File>>,
    directory: Directory,
    visited_offsets: HashSet<u64>,
    /// The number of tag values that may still be read. Pages can refer to the same values, so the
    /// file size alone does not bound the total.
    remaining_read_budget: u64,
}

impl IfdReader {
    pub fn from_input(input: &InputFile) -> FileResult<Self> {
        // The buffer is small, because directories are small and far apart.
        let mut decoder = Decoder::new(BufReader::with_capacity(512, input.file.try_clone()?))?;
        let pointer = decoder.ifd_pointer().expect("a new decoder is at the first directory");
        let directory = decoder.read_directory(pointer)?;
        Ok(Self {
            decoder,
            directory,
            visited_offsets: HashSet::from([pointer.0]),
            remaining_read_budget: input.size_bytes.saturating_mul(16),
        })
    }

    /// Advances to the next directory. Returns false if the current one is the last.
    pub fn read_next_directory(&mut self) -> FileResult<bool> {
        let Some(pointer @ IfdPointer(offset)) = self.directory.next() else { return Ok(false) };
        if !self.visited_offsets.insert(offset) {
            malformed!("the directory chain has a cycle at offset {offset}");
        }
        ensure!(
            self.visited_offsets.len() <= MAX_PAGES,
            TiffError::TooManyPages { limit: MAX_PAGES }
        );
        self.directory = self.decoder.read_directory(pointer)?;
        Ok(true)
    }

    /// Reads up to two `ImageDescription` tags of the first directory, of which `tiff` keeps one.
    /// Micro-Manager writes one for OME and one for ImageJ.
    pub fn read_first_descriptions(&self, input: &InputFile) -> FileResult<Vec<String>> {
        let read_unsigned = |offset: u64, length: u64| -> FileResult<u64> {
            let mut bytes = vec![0; length as usize];
            input.read_at(offset, &mut bytes)?;
            if self.endian() == Endian::Little {
                bytes.reverse();
            }
            Ok(bytes.into_iter().fold(0, |value, byte| value << 8 | u64::from(byte)))
        };
        let [count_bytes, offset_bytes] =
            if read_unsigned(2, 2)? == BIGTIFF_VERSION { [8, 8] } else { [2, 4] };
        let (start, mut descriptions) = (read_unsigned(offset_bytes, offset_bytes)?, Vec::new());
        for index in 0..read_unsigned(start, count_bytes)? {
            let entry = start + count_bytes + index * (4 + 2 * offset_bytes);
            if descriptions.len() < 2
                && read_unsigned(entry, 2)? == u64::from(Tag::ImageDescription.to_u16())
                && let length = read_unsigned(entry + 4, offset_bytes)?
                && length > offset_bytes
            {
                let offset = read_unsigned(entry + 4 + offset_bytes, offset_bytes)?;
                input.validate_byte_range(offset, length)?;
                let mut bytes = vec![0; length as usize];
                input.read_at(offset, &mut bytes)?;
                descriptions
                    .push(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned());
            }
        }
        Ok(descriptions)
    }

    pub fn endian(&self) -> Endian {
        if self.decoder.byte_order() == ByteOrder::BigEndian { Endian::Big } else { Endian::Little }
    }

    pub fn read_field(&mut self, tag: Tag) -> FileResult<Option<TiffField>> {
        let Some(entry) = self.directory.get(tag) else { return Ok(None) };
        self.remaining_read_budget =
            self.remaining_read_budget.checked_sub(entry.count()).ok_or(FileError::Truncated)?;
        let mut values = ValueBuffer::empty(Type::BYTE);
        self.decoder.read_directory_tags(&self.directory).find_tag_buf(tag, &mut values)?;
        values.set_byte_order(ByteOrder::native());
        Ok(Some(TiffField::new(tag, values.data_type(), values.as_bytes())))
    }

    pub fn read_bytes(&mut self, tag: Tag) -> FileResult<Vec<u8>> {
        Ok(self.read_field(tag)?.map(|field| field.bytes).unwrap_or_default())
    }

    pub fn read_text(&mut self, tag: Tag) -> FileResult<String> {
        Ok(String::from_utf8_lossy(&self.read_bytes(tag)?).trim_end_matches('\0').to_owned())
    }

    pub fn read_numbers(&mut self, tag: Tag) -> FileResult<Vec<f64>> {
        Ok(self.read_field(tag)?.as_ref().map(TiffField::decode_numbers).unwrap_or_default())
    }

    pub fn read_usize(&mut self, tag: Tag) -> FileResult<Option<usize>> {
        Ok(self.read_numbers(tag)?.first().map(|&number| number as u32 as usize))
    }
}

impl From<tiff::TiffError> for FileError {
    fn from(error: tiff::TiffError) -> Self {
        match error {
            tiff::TiffError::IoError(error) => error.into(),
            tiff::TiffError::UnsupportedError(error) => TiffError::UnsupportedFeature(error).into(),
            _ => Self::Malformed(error.to_string()),
        }
    }
}
