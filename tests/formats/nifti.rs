//! Tests of the NIfTI and Analyze formats, and of their gzip compression.

use std::fs;
use std::io::Read;

use flate2::read::GzDecoder;
use glam::DVec3;
use pgdl::io::read;
use pgdl::{Grid, Image};

use super::builders::{build_nifti, build_nifti_ramp, compress_gzip, patch_bytes, to_le_bytes};
use crate::common::files::*;

#[test]
fn nifti_scaling_is_applied_once() {
    for (slope, values) in [(0.5, [9.0, 13.0]), (0.0, [-2.0, 6.0]), (f32::NAN, [-2.0, 6.0])] {
        let file = patch_bytes(
            build_nifti(&[2], 4, &to_le_bytes!([-2i16, 6])),
            112,
            &to_le_bytes!([slope, 10.0]),
        );
        let image = decode_image("a.nii", &file).unwrap();
        assert_eq!(image.samples(), values);
        assert_eq!(round_trip_image("a.nii", &image).samples(), values);
    }
}

#[test]
fn big_endian_nifti_2_is_read() {
    let fields = [
        (0, &540i32.to_be_bytes()[..]),
        (4, b"n+2\0\r\n\x1a\n"),
        (12, &4i16.to_be_bytes()),
        (16, &1i64.to_be_bytes()),
        (24, &2i64.to_be_bytes()),
        (168, &560i64.to_be_bytes()),
        (176, &2f64.to_be_bytes()),
        (348, &1i32.to_be_bytes()),
        (424, &0.1f64.to_be_bytes()),
        (560, &[1, 0, 0xff, 0xff]),
    ];
    let file =
        fields.iter().fold(vec![0; 564], |file, (offset, bytes)| patch_bytes(file, *offset, bytes));
    let image = round_trip_image("a.nii", &decode_image("a.nii", &file).unwrap());
    assert_eq!(image.samples(), [512.0, -2.0]);
    assert_eq!(image.affine().unwrap().w_axis.x, 0.1);
}

#[test]
fn axis_size_above_32767_selects_nifti_2() {
    for (width, magic_offset, magic) in [(32_767, 344, b"n+1"), (32_768, 4, b"n+2")] {
        let file =
            encode_image("a.nii", &Image::new(Grid::plane(width, 1), build_ramp(width)).unwrap())
                .unwrap();
        assert_eq!(&file[magic_offset..][..3], magic);
        assert_eq!(decode_image("a.nii", &file).unwrap().samples(), build_ramp(width));
    }
}

#[test]
fn nifti_affine_prefers_sform_then_qform_then_voxel_sizes() {
    let quaternion_90_degrees_about_z = [0.0, 0.0, 0.5f32.sqrt()];
    let file = patch_bytes(build_nifti_ramp(&[5, 5, 5]), 76, &to_le_bytes!([-1f32]));
    let file = patch_bytes(
        file,
        256,
        &to_le_bytes!([quaternion_90_degrees_about_z, [10.0, 20.0, 30.0]].concat()),
    );
    let rows = [0f32, 1.0, 0.0, 5.0, 2.0, 0.0, 0.0, 6.0, 0.0, 0.0, 3.0, 7.0];
    let file = patch_bytes(file, 280, &to_le_bytes!(rows));
    let cases =
        [([1i16, 1], [6.0, 8.0, 10.0]), ([1, 0], [7.0, 22.0, 26.0]), ([0, 0], [2.0, -3.0, -4.0])];
    for (codes, expected) in cases {
        let image =
            decode_image("a.nii", &patch_bytes(file.clone(), 252, &to_le_bytes!(codes))).unwrap();
        let world = image.affine().unwrap().transform_point3(DVec3::ONE);
        assert!(world.abs_diff_eq(expected.into(), 1e-5), "{codes:?} gave {world}");
    }
}

#[test]
#[cfg(target_endian = "little")]
fn nifti_round_trip_preserves_header_and_extensions() {
    let extension = [&to_le_bytes!([16i32, 6])[..], b"comment\0"].concat();
    let mut file =
        build_nifti(&[2, 1, 1, 2, 1, 1, 1], 16, &[extension, to_le_bytes!(build_ramp(4))].concat());
    for (offset, length) in [(39, 1), (56, 14), (74, 34), (120, 20), (148, 196)] {
        file = patch_bytes(file, offset, &(1..=length).map(|byte| byte % 100).collect::<Vec<u8>>());
    }
    file = patch_bytes(patch_bytes(file, 72, &[32]), 348, &[1]);
    file = patch_bytes(file, 108, &to_le_bytes!([368f32, 1.0]));
    let image = decode_image("a.nii", &file).unwrap();
    assert_eq!(image.frames().collect::<Vec<_>>(), [[0.0, 1.0], [2.0, 3.0]]);
    assert_eq!(encode_image("a.nii", &image.with_samples(build_ramp(4)).unwrap()).unwrap(), file);
}

#[test]
fn gzip_reads_multiple_members_and_writes_one() {
    let uncompressed = build_nifti_ramp(&[10, 10]);
    let members = [
        compress_gzip(&uncompressed[..100]),
        compress_gzip(&uncompressed[100..500]),
        compress_gzip(&uncompressed[500..]),
    ]
    .concat();
    assert_eq!(decode_image("a.nii.gz", &members).unwrap().samples(), build_ramp(100));

    let image = Image::new(Grid::plane(1000, 600), build_ramp(600_000)).unwrap();
    let (compressed, mut first_member) = (encode_image("a.nii.gz", &image).unwrap(), Vec::new());
    GzDecoder::new(&compressed[..]).read_to_end(&mut first_member).unwrap();
    assert!(first_member == encode_image("a.nii", &image).unwrap());
    assert!(compressed.len() < first_member.len());
}

#[test]
fn gzip_round_trip_preserves_incompressible_samples() {
    let advance_lcg =
        |bits: &u64| Some(bits.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let noise =
        std::iter::successors(Some(1), advance_lcg).map(|bits| f32::from_bits((bits >> 32) as u32));
    let samples = noise.filter(|value| value.is_normal()).take(300_000).collect();
    let image = Image::new(Grid::plane(1000, 300), samples).unwrap();
    assert!(round_trip_image("a.nii.gz", &image).samples() == image.samples());
}

#[test]
fn nifti_pair_resolves_from_either_file_in_any_case_and_compression() {
    let single_file = build_nifti_ramp(&[2, 3, 4]);
    let header = patch_bytes(patch_bytes(single_file[..348].to_vec(), 344, b"ni1"), 108, &[0; 4]);
    for (header_name, data_name) in [("a.hdr", "a.img"), ("A.HDR", "A.IMG"), ("a.hdr", "a.img.gz")]
    {
        let directory = TestDirectory::new();
        assert_file_error(read(directory.write_file(header_name, &header)), header_name, "missing");
        let samples = if data_name.ends_with("gz") {
            compress_gzip(&single_file[352..])
        } else {
            single_file[352..].into()
        };
        let image = read(directory.write_file(data_name, &samples)).unwrap();
        assert_eq!((image.shape(), image.samples()), (vec![2, 3, 4], &build_ramp(24)[..]));
        convert_file(&directory.resolve_path(header_name), &directory.resolve_path("b.hdr"), None)
            .unwrap();
        assert_eq!(fs::read(directory.resolve_path("b.img")).unwrap(), single_file[352..]);
        assert_eq!(read(directory.resolve_path("b.hdr")).unwrap().affine(), image.affine());
    }
}

#[test]
fn analyze_affine_uses_only_origin_and_voxel_size() {
    let single_file = build_nifti_ramp(&[5, 5, 5]);
    let header = patch_bytes(patch_bytes(single_file[..348].to_vec(), 344, &[0; 4]), 108, &[0; 4]);
    let directory = TestDirectory::new();
    directory.write_file("a.img", &single_file[352..]);
    let image =
        read(directory.write_file("a.hdr", &patch_bytes(header, 253, &to_le_bytes!([1i16, 2, 3]))))
            .unwrap();
    let world = round_trip_image("b.nii", &image).affine().unwrap().transform_point3(DVec3::ONE);
    assert_eq!(world, DVec3::new(-2.0, 0.0, -4.0));
}
