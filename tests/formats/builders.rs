//! Builds input files from the specifications of the formats.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use png::{BitDepth, ColorType};

use crate::common::files::*;

/// Encodes numbers as little-endian bytes.
macro_rules! to_le_bytes {
    ($numbers:expr) => {
        $numbers.into_iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>()
    };
}
pub(super) use to_le_bytes;

pub fn patch_bytes(mut file: Vec<u8>, offset: usize, bytes: &[u8]) -> Vec<u8> {
    file[offset..][..bytes.len()].copy_from_slice(bytes);
    file
}

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn build_nifti(shape: &[i16], datatype: i16, data: &[u8]) -> Vec<u8> {
    let fields = [
        (0, to_le_bytes!([348i32])),
        (40, to_le_bytes!([shape.len() as i16])),
        (42, to_le_bytes!(shape)),
        (70, to_le_bytes!([datatype])),
        (76, to_le_bytes!([1f32, 2.0, 3.0, 4.0])),
        (108, to_le_bytes!([352f32])),
        (344, b"n+1".to_vec()),
    ];
    let header =
        fields.iter().fold(vec![0; 352], |file, (offset, bytes)| patch_bytes(file, *offset, bytes));
    [&header, data].concat()
}

pub fn build_nifti_ramp(shape: &[i16]) -> Vec<u8> {
    build_nifti(shape, 16, &to_le_bytes!(build_ramp(shape.iter().product::<i16>() as usize)))
}

pub fn build_npy(descriptor: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text =
        format!("{{'descr': {descriptor}, 'fortran_order': {fortran_order}, 'shape': {shape}}}\n");
    [b"\x93NUMPY\x01\x00", &to_le_bytes!([text.len() as u16])[..], text.as_bytes(), data].concat()
}

pub fn build_npy_ramp(shape: &[usize]) -> Vec<u8> {
    let shape_text: String = shape.iter().map(|size| format!("{size},")).collect();
    build_npy(
        "'<f4'",
        "False",
        &format!("({shape_text})"),
        &to_le_bytes!(build_ramp(shape.iter().product())),
    )
}

pub fn build_png(
    [width, height]: [u32; 2],
    color_type: ColorType,
    bit_depth: BitDepth,
    data: &[u8],
) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(color_type);
    encoder.set_depth(bit_depth);
    if color_type == ColorType::Indexed {
        encoder.set_palette(vec![10, 20, 30, 40, 50, 60]);
    }
    encoder.write_header().unwrap().write_image_data(data).unwrap();
    file
}

pub fn decode_png(file: &[u8]) -> (ColorType, BitDepth, Vec<u8>) {
    let mut reader = png::Decoder::new(io::Cursor::new(file)).read_info().unwrap();
    let mut data = vec![0; reader.output_buffer_size().unwrap()];
    let info = reader.next_frame(&mut data).unwrap();
    (info.color_type, info.bit_depth, data)
}

pub fn build_file_of_each_format() -> [(&'static str, Vec<u8>); 4] {
    [
        ("a.nii", build_nifti_ramp(&[2, 3, 4])),
        ("a.nii.gz", compress_gzip(&build_nifti_ramp(&[2, 3, 4]))),
        ("a.npy", build_npy_ramp(&[2, 3, 4])),
        ("a.png", build_png([2, 2], ColorType::Rgb, BitDepth::Eight, &[7; 12])),
    ]
}
