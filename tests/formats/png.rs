//! Tests of the PNG format.

use std::assert_matches;
use std::fs;

use pgdl::io::{Output, Overwrite, write_rgb};
use pgdl::{Grid, Image};
use pgdl_image::error::Error;
use png::{BitDepth, ColorType};

use super::builders::{build_nifti_ramp, build_png, decode_png};
use crate::common::files::*;

#[test]
fn png_values_are_the_stored_integers() {
    use {BitDepth::*, ColorType::*};
    let cases: [(_, _, &[u8], &[f32]); 5] = [
        (Grayscale, One, &[0x80, 0], &[1.0, 0.0]),
        (Grayscale, Four, &[0x30, 0xf0], &[3.0, 15.0]),
        (Grayscale, Sixteen, &[1, 2, 255, 255], &[258.0, 65_535.0]),
        (GrayscaleAlpha, Eight, &[1, 100, 2, 200], &[1.0, 2.0]),
        (Rgba, Eight, &[1, 2, 3, 100, 4, 5, 6, 200], &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
    ];
    for (color_type, bit_depth, data, values) in cases {
        let image = decode_image("a.png", &build_png([1, 2], color_type, bit_depth, data)).unwrap();
        assert_eq!((image.grid(), image.samples()), (Grid::plane(1, 2), values));
        assert_eq!(
            decode_png(&encode_image("a.png", &image).unwrap()),
            (color_type, bit_depth, data.to_vec())
        );
    }
    let palette = decode_image("a.png", &build_png([2, 1], Indexed, One, &[0x80])).unwrap();
    assert_eq!(palette.samples(), [40.0, 10.0, 50.0, 20.0, 60.0, 30.0]);
    let array = round_trip_image("a.npy", &palette);
    assert_eq!(array.shape(), [1, 2, 3]);
    assert_eq!(array.samples(), [40.0, 50.0, 60.0, 10.0, 20.0, 30.0]);
}

#[test]
fn png_write_clamps_only_for_integer_source() {
    let source =
        decode_image("a.png", &build_png([3, 1], ColorType::Grayscale, BitDepth::Eight, &[0; 3]))
            .unwrap();
    let overshoot = source.with_samples(vec![-3.0, 7.6, 260.0]).unwrap();
    assert_eq!(round_trip_image("a.png", &overshoot).samples(), [0.0, 8.0, 255.0]);

    let build_image = |values: [f32; 2]| Image::new(Grid::plane(2, 1), values.to_vec()).unwrap();
    assert_eq!(round_trip_image("a.png", &build_image([0.4, 999.6])).samples(), [0.0, 1000.0]);
    assert_eq!(round_trip_image("a.png", &build_image([0.0, 1.0])).samples(), [0.0, 1.0]);
    for values in [[-3.0, 260.0], [0.0, 65_536.0], [0.0, f32::NAN], [0.3, 1.0]] {
        assert_file_error(encode_image("a.png", &build_image(values)), "a.png", ".npy or .nii.gz");
    }
}

#[test]
fn png_write_preserves_rows_of_nifti_slice() {
    let slice = decode_image("a.nii", &build_nifti_ramp(&[2, 1, 3])).unwrap();
    let png_image = round_trip_image("a.png", &slice);
    assert_eq!(png_image.shape(), [2, 3]);
    assert_eq!(png_image.samples(), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
}

#[test]
fn write_rgb_writes_8_bit_rgb_png() {
    let directory = TestDirectory::new();
    let create_output =
        || Output::new(directory.resolve_path("a.png"), Overwrite::Replace).unwrap();
    write_rgb(1, 2, &[1, 2, 3, 4, 5, 6], create_output()).unwrap();
    assert_matches!(write_rgb(2, 2, &[0; 6], create_output()), Err(Error::RgbSizeMismatch { .. }));
    let contents = decode_png(&fs::read(directory.resolve_path("a.png")).unwrap());
    assert_eq!(contents, (ColorType::Rgb, BitDepth::Eight, vec![1, 2, 3, 4, 5, 6]));
}
