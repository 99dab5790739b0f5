//! Property-based tests of round trips and corrupt files.

use pgdl::{Grid, Image};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::builders::{build_file_of_each_format, build_npy_ramp};
use crate::common::files::*;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn format_round_trips_preserve_any_shape(shape in vec(1..4usize, 1..=5)) {
        let source = decode_image("a.npy", &build_npy_ramp(&shape)).unwrap();
        let mut image = source.clone();
        for name in ["a.npy", "a.tif", "a.npy", "a.nii", "a.nii.gz", "a.npy"] {
            image = round_trip_image(name, &image);
            prop_assert_eq!(&image.shape(), &shape);
            let matched = image.reorder_to_match(&source).unwrap();
            prop_assert_eq!(matched.samples(), source.samples());
        }
    }

    #[test]
    fn round_trip_preserves_any_float(values in vec(prop::num::f32::ANY, 1..50)) {
        let image = Image::new(Grid::plane(values.len(), 1), values.clone()).unwrap();
        for name in ["a.npy", "a.nii.gz"] {
            for (&actual, &expected) in round_trip_image(name, &image).samples().iter().zip(&values) {
                prop_assert!(actual == expected || actual.is_nan() && expected.is_nan());
            }
        }
    }

    #[test]
    fn read_rejects_truncated_file(length: Index) {
        for (name, file) in build_file_of_each_format() {
            assert_file_error(decode_image(name, &file[..length.index(file.len())]), name, "again");
        }
    }

    #[test]
    fn corrupt_files_never_panic(mutations in vec(any::<(Index, u8)>(), 1..8)) {
        for (name, mut file) in build_file_of_each_format() {
            for (offset, byte) in &mutations {
                *offset.get_mut(&mut file) = *byte;
            }
            if let Ok(image) = decode_image(name, &file) {
                let _ = image.affine();
                prop_assert_eq!(round_trip_image("a.nii", &image).shape(), image.shape());
            }
        }
    }
}
