//! Tests of sample types and of conversions between formats.

use pgdl::io::{Dtype, Output, Overwrite, Writer, open, read};
use pgdl::{Grid, Image};

use super::builders::{build_nifti, build_npy, build_npy_ramp, patch_bytes, to_le_bytes};
use crate::common::files::*;

#[test]
fn read_supports_every_real_dtype() {
    let cases = [
        (2, "u1", vec![200], 200.0),
        (256, "i1", to_le_bytes!([-100i8]), -100.0),
        (4, "i2", to_le_bytes!([-300i16]), -300.0),
        (512, "u2", to_le_bytes!([60_000u16]), 60_000.0),
        (8, "i4", to_le_bytes!([-70_000i32]), -70_000.0),
        (768, "u4", to_le_bytes!([3_000_000_000u32]), 3e9),
        (1024, "i8", to_le_bytes!([-5_000_000_000i64]), -5e9),
        (1280, "u8", to_le_bytes!([10_000_000_000_000_000_000u64]), 1e19),
        (16, "f4", to_le_bytes!([f32::INFINITY]), f32::INFINITY),
        (64, "f8", to_le_bytes!([-0.1f64]), -0.1),
    ];
    for (datatype, descriptor, mut data, value) in cases {
        assert_eq!(
            decode_image("a.nii", &build_nifti(&[1], datatype, &data)).unwrap().samples(),
            [value]
        );
        for order in ['<', '>'] {
            let file = build_npy(&format!("'{order}{descriptor}'"), "False", "(1,)", &data);
            assert_eq!(
                decode_image("a.npy", &file).unwrap().samples(),
                [value],
                "{order}{descriptor}"
            );
            data.reverse();
        }
    }
    for (descriptor, data, value) in [("'|b1'", &[1][..], 1.0), ("'<f2'", &[0, 0xbe], -1.5)] {
        assert_eq!(
            decode_image("a.npy", &build_npy(descriptor, "False", "(1,)", data)).unwrap().samples(),
            [value]
        );
    }
}

#[test]
fn conversion_preserves_int64_values_exactly() {
    let directory = TestDirectory::new();
    let data = to_le_bytes!([i64::MAX - 1, -(1 << 24) - 1]);
    let mut input_path =
        directory.write_file("a.npy", &build_npy("'<i8'", "False", "(1, 2)", &data));
    for name in ["a.nii.gz", "a.tif", "b.npy"] {
        convert_file(&input_path, &directory.resolve_path(name), None).unwrap();
        input_path = directory.resolve_path(name);
    }
    assert_eq!(open(input_path, &Default::default()).unwrap().read_stored().unwrap(), data);
}

#[test]
fn conversion_rejects_lossy_cast() {
    let directory = TestDirectory::new();
    let cases = [
        ("f8", to_le_bytes!([0.1f64]), Dtype::Float32, "round"),
        ("f4", to_le_bytes!([0.5f32]), Dtype::Int16, "round"),
        ("i4", to_le_bytes!([(1i32 << 24) + 1]), Dtype::Float32, "round"),
        ("i8", to_le_bytes!([(1i64 << 53) + 1]), Dtype::Uint64, "round"),
        ("i2", to_le_bytes!([-1i16]), Dtype::Uint16, "0 to 65535"),
        ("f4", to_le_bytes!([1e5f32]), Dtype::Float16, "65504"),
        ("f4", to_le_bytes!([f32::NAN]), Dtype::Int32, "NaN"),
    ];
    for (descriptor, data, dtype, expected_text) in cases {
        let input_path = directory
            .write_file("a.npy", &build_npy(&format!("'<{descriptor}'"), "False", "(1,)", &data));
        assert_file_error(
            convert_file(&input_path, &directory.resolve_path("b.npy"), Some(dtype)),
            "b.npy",
            expected_text,
        );
    }
    assert_eq!(directory.count_files(), 1);
    let input_path = directory
        .write_file("a.npy", &build_npy("'<f8'", "False", "(2,)", &to_le_bytes!([3f64, 255.0])));
    convert_file(&input_path, &directory.resolve_path("b.npy"), Some(Dtype::Uint8)).unwrap();
    assert_eq!(read(directory.resolve_path("b.npy")).unwrap().samples(), [3.0, 255.0]);
}

#[test]
fn integer_output_preserves_scaling_and_never_wraps() {
    let directory = TestDirectory::new();
    let file = patch_bytes(
        build_nifti(&[3], 4, &to_le_bytes!([0i16; 3])),
        112,
        &to_le_bytes!([0.5f32, 10.0]),
    );
    let header = read(directory.write_file("a.nii", &file)).unwrap().header().clone();
    let round_trip_values = |dtype, values: [f32; 3]| {
        let output = Output::new(directory.resolve_path("b.nii"), Overwrite::Replace)?;
        Writer::new_for_floats(&header, output.path(), Some(dtype))?.write([Ok(values)], output)?;
        read(directory.resolve_path("b.nii"))
    };
    assert_eq!(
        round_trip_values(Dtype::Int16, [9.4, 10.8, 1e6]).unwrap().samples(),
        [9.5, 11.0, 16_393.5]
    );
    assert_eq!(
        round_trip_values(Dtype::Uint8, [0.4, 10.8, 255.0]).unwrap().samples(),
        [0.0, 11.0, 255.0]
    );
    assert_file_error(round_trip_values(Dtype::Uint8, [0.0, 1.0, 256.0]), "b.nii", "0 to 255");
    assert_file_error(round_trip_values(Dtype::Uint8, [0.0, 0.4, 1.0]), "b.nii", "coarse");
}

#[test]
fn every_format_preserves_history() {
    let mut image = Image::new(Grid::plane(3, 2), build_ramp(6)).unwrap();
    for (index, name) in ["a.nii.gz", "a.npy", "a.tif", "a.png", "a.ome.tif"].iter().enumerate() {
        image.append_history("step", serde_json::json!({ "number": index }));
        image = round_trip_image(name, &image);
        let history = image.header().history();
        assert_eq!((history.len(), &history[index]["number"]), (index + 1, &index.into()));
        assert_eq!(history[0]["pgdl"], env!("CARGO_PKG_VERSION"));
    }
}

#[test]
fn multi_block_conversion_preserves_sample_order() {
    let (directory, shape) = (TestDirectory::new(), [64, 50, 40, 20]);
    let input_path = directory.write_file("a.npy", &build_npy_ramp(&shape));
    let expected = read(&input_path).unwrap();
    for name in ["b.nii.gz", "b.tif", "b.npy"] {
        convert_file(&input_path, &directory.resolve_path(name), None).unwrap();
        let source = open(directory.resolve_path(name), &Default::default()).unwrap();
        let header = source.header().clone();
        let blocks: Vec<_> = source.into_frame_blocks().collect();
        assert!(blocks.len() > 1);
        let image = Image::from_blocks(header, blocks).unwrap();
        assert!(
            image.reorder_to_match(&expected).unwrap().samples() == expected.samples(),
            "{name}"
        );
    }
}
