//! Decodes one chunk, that is, a strip or a tile.

use std::io::{self, Read};
use std::num::Wrapping;
use std::ops::Add;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use flate2::bufread::ZlibDecoder;
use pgdl_core::ensure;
use tiff::tags::Tag;
use weezl::BitOrder;

use super::directory::IfdReader;
use crate::error::TiffError;
use crate::error::file::{FileError, FileResult, malformed};
use crate::io::buffer::allocate_zeroed;
use crate::io::input::InputFile;
use crate::io::jpeg::{self, JpegDimensions};
use crate::io::packbits;
use crate::io::samples::{Dtype, Endian};

#[derive(Clone, Copy, PartialEq)]
pub enum TiffCodec {
    None,
    Lzw,
    Jpeg,
    Deflate,
    PackBits,
    Zstd,
}

#[derive(Clone, Copy, PartialEq)]
enum TiffPredictor {
    None,
    Horizontal,
    Float,
}

#[derive(Clone)]
pub struct ChunkDecoder {
    pub codec: TiffCodec,
    pub endian: Endian,
    predictor: TiffPredictor,
    bits_per_sample: usize,
    is_rgb: bool,
    /// The quantisation and Huffman tables that all JPEG chunks of the page share.
    jpeg_tables: Vec<u8>,
}

impl ChunkDecoder {
    pub fn from_ifd(ifd: &mut IfdReader, bits_per_sample: usize, is_rgb: bool) -> FileResult<Self> {
        let codec = match ifd.read_usize(Tag::Compression)?.unwrap_or(1) {
            1 => TiffCodec::None,
            5 => TiffCodec::Lzw,
            7 if bits_per_sample <= 16 => TiffCodec::Jpeg,
            8 | 32946 => TiffCodec::Deflate,
            32773 => TiffCodec::PackBits,
            34926 | 50000 => TiffCodec::Zstd,
            compression => return Err(TiffError::UnsupportedCompression { compression }.into()),
        };
        let has_primitive_size = [8, 16, 32, 64].contains(&bits_per_sample);
        let predictor = match ifd.read_usize(Tag::Predictor)?.unwrap_or(1) {
            // libtiff ignores the tag in uncompressed files, and leaves it when it decompresses
            // one.
            _ if codec == TiffCodec::None => TiffPredictor::None,
            0 | 1 => TiffPredictor::None,
            2 if has_primitive_size => TiffPredictor::Horizontal,
            3 if has_primitive_size => TiffPredictor::Float,
            predictor => {
                return Err(TiffError::UnsupportedPredictor { predictor, bits_per_sample }.into());
            }
        };
        ensure!(ifd.read_usize(Tag::FillOrder)? != Some(2), TiffError::UnsupportedFillOrder);
        let jpeg_tables = ifd.read_bytes(Tag::JPEGTables)?;
        Ok(Self { codec, endian: ifd.endian(), predictor, bits_per_sample, is_rgb, jpeg_tables })
    }

    /// Returns true if the samples are uncompressed and have the size of `dtype`.
    pub fn is_raw(&self, dtype: Dtype) -> bool {
        self.codec == TiffCodec::None && self.bits_per_sample == 8 * dtype.size_bytes()
    }

    /// Decodes the chunk of `length` bytes at `offset` into `output`, as `dtype` in native byte
    /// order.
    pub fn decode_chunk(
        &self,
        input: &InputFile,
        offset: u64,
        length: u64,
        dimensions: JpegDimensions,
        dtype: Dtype,
        output: &mut [u8],
    ) -> FileResult<()> {
        // Sparse files omit empty chunks.
        if (offset, length) == (0, 0) {
            output.fill(0);
            return Ok(());
        }
        let mut encoded = allocate_zeroed(length as usize)?;
        input.read_at(offset, &mut encoded)?;
        let ([width, height, samples_per_pixel], sample_bytes) = (dimensions, dtype.size_bytes());
        let row_bytes = width * samples_per_pixel * sample_bytes;
        if self.codec == TiffCodec::Jpeg {
            // The tables without their end marker precede the chunk without its start marker.
            if let (Some(tables), Some(body)) =
                (self.jpeg_tables.strip_suffix(&jpeg::END_OF_IMAGE), encoded.get(2..))
            {
                encoded = [tables, body].concat();
            }
            let (samples, _) = jpeg::decode_jpeg(&encoded, dimensions, self.is_rgb)?;
            dtype.encode_integers(samples.into_iter().map(i64::from), output);
        } else if self.bits_per_sample == 8 * sample_bytes {
            self.decompress_chunk(&encoded, output)?;
            output
                .chunks_mut(row_bytes)
                .for_each(|row| self.reconstruct_row(row, samples_per_pixel, sample_bytes));
        } else {
            let packed_row_bytes = (width * samples_per_pixel * self.bits_per_sample).div_ceil(8);
            let mut packed = allocate_zeroed(packed_row_bytes * height)?;
            self.decompress_chunk(&encoded, &mut packed)?;
            for (packed_row, row) in
                packed.chunks(packed_row_bytes).zip(output.chunks_mut(row_bytes))
            {
                dtype.encode_integers(self.unpack_samples(packed_row), row);
            }
        }
        Ok(())
    }

    /// Decompresses `encoded`, which must fill `output`.
    fn decompress_chunk(&self, mut encoded: &[u8], output: &mut [u8]) -> FileResult<()> {
        let wrap_error = |error: &dyn std::fmt::Display| FileError::Malformed(error.to_string());
        let mut decoded_length = 0;
        match self.codec {
            TiffCodec::None | TiffCodec::Jpeg => decoded_length = encoded.read(output)?,
            TiffCodec::PackBits => return packbits::decode_packbits(encoded, output),
            TiffCodec::Zstd => {
                decoded_length = zrip_decode::decompress_to_slice(encoded, output)
                    .map_err(|error| wrap_error(&error))?
            }
            TiffCodec::Deflate => {
                let mut decoder = ZlibDecoder::new(encoded);
                decoder.read_exact(output).map_err(|error| wrap_error(&error))?;
                // The checksum follows any rows that pad the last strip.
                io::copy(&mut decoder, &mut io::sink()).map_err(|error| wrap_error(&error))?;
                decoded_length = output.len();
            }
            TiffCodec::Lzw => {
                let config = weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8);
                let mut decoder = config.with_yield_on_full_buffer(true).build();
                while decoded_length < output.len() {
                    let result = decoder.decode_bytes(encoded, &mut output[decoded_length..]);
                    result.status.map_err(|error| wrap_error(&error))?;
                    if result.consumed_in + result.consumed_out == 0 {
                        break;
                    }
                    encoded = &encoded[result.consumed_in..];
                    decoded_length += result.consumed_out;
                }
            }
        }
        if decoded_length < output.len() {
            malformed!(
                "a strip or tile decodes to {decoded_length} bytes, expected {}",
                output.len()
            );
        }
        Ok(())
    }

    /// Inverts the predictor in `row`, and converts the samples to native byte order.
    fn reconstruct_row(&self, row: &mut [u8], samples_per_pixel: usize, sample_bytes: usize) {
        if self.predictor == TiffPredictor::Float {
            // The row stores one plane for each byte of the samples, most significant first.
            undo_horizontal_differencing::<u8>(row, samples_per_pixel);
            let planes = row.to_vec();
            for (byte_index, plane) in planes.chunks(planes.len() / sample_bytes).enumerate() {
                row[byte_index..]
                    .iter_mut()
                    .step_by(sample_bytes)
                    .zip(plane)
                    .for_each(|(destination, source)| *destination = *source);
            }
            return Endian::Big.convert_to_native(sample_bytes, row);
        }
        self.endian.convert_to_native(sample_bytes, row);
        match sample_bytes {
            _ if self.predictor == TiffPredictor::None => {}
            1 => undo_horizontal_differencing::<u8>(row, samples_per_pixel),
            2 => undo_horizontal_differencing::<u16>(row, samples_per_pixel),
            4 => undo_horizontal_differencing::<u32>(row, samples_per_pixel),
            _ => undo_horizontal_differencing::<u64>(row, samples_per_pixel),
        }
    }

    /// Unpacks the bit-packed samples of `row`. They are stored most significant bit first, except
    /// that 24-bit samples use the byte order of the file.
    fn unpack_samples(&self, row: &[u8]) -> impl Iterator<Item = i64> {
        let needs_byte_swap = self.bits_per_sample == 24 && self.endian == Endian::Little;
        (0..row.len() * 8 / self.bits_per_sample).map(move |index| {
            let start_bit = index * self.bits_per_sample;
            let end_bit = start_bit + self.bits_per_sample;
            let bytes = &row[start_bit / 8..end_bit.div_ceil(8)];
            let word = bytes.iter().fold(0, |word, &byte| word << 8 | i64::from(byte));
            let value =
                word >> (end_bit.next_multiple_of(8) - end_bit) & ((1 << self.bits_per_sample) - 1);
            if needs_byte_swap { i64::from((value as u32).swap_bytes() >> 8) } else { value }
        })
    }
}

/// Replaces the differences in `row` with their wrapping prefix sums, separately for each of the
/// `samples_per_pixel` components.
fn undo_horizontal_differencing<T: Pod>(row: &mut [u8], samples_per_pixel: usize)
where
    Wrapping<T>: Add<Output = Wrapping<T>>,
{
    let mut sums = [Wrapping(T::zeroed()); 1];
    let accumulate_pixel = |sums: &mut [Wrapping<T>], pixel: &mut [u8]| {
        for (sum, sample) in sums.iter_mut().zip(pixel.chunks_exact_mut(size_of::<T>())) {
            *sum = *sum + Wrapping(pod_read_unaligned(sample));
            sample.copy_from_slice(bytes_of(&sum.0));
        }
    };
    // A fixed-size array lets the compiler keep a single sum in a register.
    if samples_per_pixel == 1 {
        return row
            .chunks_exact_mut(size_of::<T>())
            .for_each(|pixel| accumulate_pixel(&mut sums, pixel));
    }
    let mut sums = vec![sums[0]; samples_per_pixel];
    row.chunks_exact_mut(samples_per_pixel * size_of::<T>())
        .for_each(|pixel| accumulate_pixel(&mut sums, pixel));
}
