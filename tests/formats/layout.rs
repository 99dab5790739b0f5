//! Tests of the grid, axes and memory order of an image in any format.

use std::assert_matches;
use std::borrow::Cow;

use pgdl::io::open;
use pgdl::{Grid, Image};
use pgdl_image::error::Error;

use super::builders::{build_nifti_ramp, build_npy_ramp, patch_bytes, to_le_bytes};
use crate::common::files::*;

#[test]
fn image_rejects_wrong_sample_count() {
    let build_image =
        |width, sample_count| Image::new(Grid::plane(width, 3), build_ramp(sample_count));
    assert_matches!(build_image(2, 5), Err(Error::GridMismatch { sample_count: 5, .. }));
    assert_matches!(build_image(0, 0), Err(Error::EmptyShape { .. }));
    assert_matches!(build_image(usize::MAX, 1), Err(Error::GridMismatch { sample_count: 1, .. }));
    assert_matches!(
        build_image(2, 6).unwrap().with_samples(build_ramp(7)),
        Err(Error::SampleCountMismatch { expected: 6, actual: 7 })
    );
}

#[test]
fn new_images_are_written_without_transposition() {
    let image = Image::new(Grid::volume(2, 3, 4), build_ramp(24)).unwrap();
    let (array, nifti_image) =
        (round_trip_image("a.npy", &image), round_trip_image("A.NII.GZ", &image));
    assert_eq!((array.shape(), array.samples()), (vec![4, 3, 2], image.samples()));
    assert_eq!((nifti_image.shape(), nifti_image.samples()), (vec![2, 3, 4], image.samples()));
    assert_eq!((array.affine(), nifti_image.affine()), (None, Some(glam::DMat4::IDENTITY)));
    assert_matches!(nifti_image.reorder_to_match(&image), Ok(Cow::Borrowed(_)));
}

#[test]
fn layouts_are_matched_by_logical_axes() {
    let array = decode_image("a.npy", &build_npy_ramp(&[2, 3])).unwrap();
    let nifti_image = decode_image("a.nii", &build_nifti_ramp(&[2, 1, 3])).unwrap();
    let matched = array.reorder_to_match(&nifti_image).unwrap();
    assert_eq!(matched.samples(), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(matched.grid(), nifti_image.grid());
    assert_eq!(round_trip_image("a.nii", &array).samples(), matched.samples());

    let other = decode_image("a.nii", &build_nifti_ramp(&[3, 2])).unwrap();
    let message = array.reorder_to_match(&other).unwrap_err().to_string();
    assert!(message.contains("[2, 3]") && message.contains("[3, 2]"), "{message}");
}

#[test]
fn axes_option_determines_frames() {
    let directory = TestDirectory::new();
    let path = directory.write_file("a.npy", &build_npy_ramp(&[2, 3, 2]));
    let read_with_axes =
        |axes| open(&path, &build_read_options(axes)).and_then(|source| source.read());
    assert_eq!(read_with_axes("TYX").unwrap().frames().next().unwrap(), build_ramp(6));
    assert_eq!(
        read_with_axes("yxc").unwrap().frames().next().unwrap(),
        [0.0, 2.0, 4.0, 6.0, 8.0, 10.0]
    );
    assert_eq!(
        round_trip_image("b.npy", &read_with_axes("YXC").unwrap()).samples(),
        build_ramp(12)
    );
    assert_eq!(round_trip_image("b.nii", &read_with_axes("TYX").unwrap()).shape(), [2, 3, 1, 2]);
    assert_file_error(read_with_axes("YX"), "a.npy", "[2, 3, 2]");
    let nifti_path = directory.write_file("a.nii", &build_nifti_ramp(&[2, 3, 2]));
    assert_file_error(open(nifti_path, &build_read_options("TYX")), "a.nii", "XYZ");
}

#[test]
fn reorder_matches_reoriented_grid_by_world_coordinates() {
    let build_image = |rows: [f32; 12], shape: &[i16]| {
        let file =
            patch_bytes(patch_bytes(build_nifti_ramp(shape), 254, &[1]), 280, &to_le_bytes!(rows));
        decode_image("a.nii", &file).unwrap()
    };
    let original =
        build_image([2.0, 0.0, 0.0, 5.0, 0.0, 3.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0], &[3, 2]);
    let rotated =
        build_image([0.0, -2.0, 0.0, 9.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0], &[2, 3]);
    assert_eq!(
        rotated.reorder_to_match(&original).unwrap().samples(),
        [4.0, 2.0, 0.0, 5.0, 3.0, 1.0]
    );
}
