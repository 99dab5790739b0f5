//! Reading DICOM files and directories. Compressed files are fixtures; the others are generated.

mod builder;
mod tags;
mod vendors;

use std::fs;
use std::process::Command;

use glam::DVec3;
use pgdl::Image;
use pgdl::io::{Dtype, ReadOptions, Series, open, read};

use self::builder::TransferSyntax::*;
use self::builder::*;
use self::tags::*;
use crate::common::compute_max_abs_error;
use crate::common::files::*;

/// Returns the first sample of each 3x2 slice of `image`.
fn collect_first_samples(image: &Image) -> Vec<f32> {
    image.samples().iter().copied().step_by(6).collect()
}

fn read_dataset(dataset: &Dataset) -> pgdl_image::Result<Image> {
    decode_image("a.dcm", &dataset.encode_file())
}

/// Asserts that `voxel` maps to `expected` in RAS coordinates, also after a NIfTI round trip.
#[track_caller]
fn assert_world_position(image: &Image, voxel: [f64; 3], expected: [f64; 3]) {
    for image in [image, &round_trip_image("a.nii", image)] {
        let actual = image.affine().unwrap().transform_point3(voxel.into());
        assert!(actual.abs_diff_eq(DVec3::from(expected), 1e-4), "{actual}");
    }
}

/// Asserts that `pgdl convert` fails on `input_directory` with a message that contains `flag`.
#[track_caller]
fn assert_convert_suggests_flag(input_directory: &TestDirectory, flag: &str) {
    let output_directory = TestDirectory::new();
    let output = Command::new(env!("CARGO_BIN_EXE_pgdl"))
        .current_dir(&output_directory.0)
        .args(["convert", "-o", "a.nii"])
        .arg(input_directory.0.path())
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && stderr.contains(flag), "{stderr}");
}

#[test]
fn read_decodes_every_compressed_transfer_syntax() {
    let cases = [
        ("deflated.dcm", Dtype::Int16, 1, 0.0),
        ("rle.dcm", Dtype::Int16, 1, 0.0),
        ("rle-rgb.dcm", Dtype::Uint8, 3, 0.0),
        ("jpeg.dcm", Dtype::Uint16, 1, 0.0),
        ("jpeg12.dcm", Dtype::Uint16, 1, 2.0),
        ("jpegls.dcm", Dtype::Int16, 1, 0.0),
        ("jpeg2000.dcm", Dtype::Int16, 1, 0.0),
        ("jp2.dcm", Dtype::Uint16, 1, 0.0),
        ("htj2k.dcm", Dtype::Int16, 1, 0.0),
    ];
    for (name, dtype, samples_per_pixel, tolerance) in cases {
        let actual = read_c_order_values(&resolve_image_fixture_path(name));
        let expected = build_fixture_pattern(2 * 18 * 20 * samples_per_pixel, dtype);
        assert!(compute_max_abs_error(&actual, &expected) <= tolerance, "{name}");
    }
}

#[test]
fn read_masks_unused_bits_and_extends_sign_in_every_native_syntax() {
    let dataset = build_image_dataset()
        .with_u16(BITS_STORED, 12)
        .with_pixels([0x0fff, 0x7001, 0x0800, 3, 4, 5]);
    let files = [Implicit, ExplicitLittle, ExplicitBig]
        .map(|syntax| dataset.encode_file_with_syntax(syntax));
    let headerless_file = dataset.encode_elements(Implicit);
    for file in files.iter().chain([&headerless_file]) {
        assert_eq!(
            decode_image("1.2.840", file).unwrap().samples(),
            [-1.0, 1.0, -2048.0, 3.0, 4.0, 5.0]
        );
    }
}

#[test]
fn read_decodes_float_pixel_data() {
    let bytes = [0.25f32; 6].map(f32::to_le_bytes).concat();
    let dataset = build_image_dataset()
        .with_u16(BITS_ALLOCATED, 32)
        .without_tag(PIXEL_DATA)
        .with_value(FLOAT_PIXEL_DATA, ElementValue::Bytes("OF", bytes));
    assert_eq!(read_dataset(&dataset).unwrap().samples(), [0.25; 6]);
}

#[test]
fn read_applies_modality_lookup_table() {
    let table = Dataset::default()
        .with_value(LUT_DESCRIPTOR, ElementValue::Words("US", vec![3, (-1i16).cast_unsigned(), 16]))
        .with_value(LUT_DATA, ElementValue::Words("OW", vec![7, 60_000, 9]));
    let dataset = build_image_dataset().with_item(MODALITY_LUT_SEQUENCE, table).with_pixels(-3..3);
    assert_eq!(read_dataset(&dataset).unwrap().samples(), [7.0, 7.0, 7.0, 60_000.0, 9.0, 9.0]);
}

#[test]
fn read_decodes_planar_and_ybr_color() {
    let color_dataset = build_image_dataset()
        .with_u16(SAMPLES_PER_PIXEL, 3)
        .with_u16(BITS_ALLOCATED, 8)
        .with_u16(PIXEL_REPRESENTATION, 0);
    let planar_dataset = color_dataset
        .clone()
        .with_u16(PLANAR_CONFIGURATION, 1)
        .with_value(PIXEL_DATA, ElementValue::Bytes("OB", (0..18).collect()));
    assert_eq!(read_dataset(&planar_dataset).unwrap().samples(), build_ramp(18));
    let ybr_dataset = color_dataset
        .with_text(PHOTOMETRIC_INTERPRETATION, "CS", "YBR_FULL")
        .with_value(PIXEL_DATA, ElementValue::Bytes("OB", [76, 85, 255].repeat(6)));
    assert_eq!(collect_first_samples(&read_dataset(&ybr_dataset).unwrap()), [254.0, 0.0, 0.0]);
}

#[test]
fn read_sorts_directory_by_position_and_rescales_each_slice() {
    let directory = write_datasets([(6.0, "3"), (0.0, "0,5"), (3.0, "2")].map(|(z, slope)| {
        build_slice(z, 10).with_decimal(RESCALE_SLOPE, slope).with_decimal(RESCALE_INTERCEPT, "-1")
    }));
    directory.write_file("notes.txt", b"stray");
    directory.write_file("empty", b"");
    directory.write_file("IM1 - Copy", &fs::read(directory.resolve_path("IM1")).unwrap());
    let image = read(&directory.0).unwrap();
    assert_eq!(image.shape(), [3, 2, 3]);
    assert_eq!(collect_first_samples(&image), [4.0, 19.0, 29.0]);
    assert_world_position(&image, [2.0, 1.0, 2.0], [-11.0, -22.0, 6.0]);
    assert_eq!(round_trip_image("a.nii", &image).shape(), [3, 2, 3]);
}

#[test]
fn gantry_tilt_produces_sheared_affine() {
    let slices = [0.0, 5.0, 10.0]
        .map(|z| build_slice(z, 0).with_decimal(IMAGE_ORIENTATION, "1\\0\\0\\0\\0.8\\-0.6"));
    let image = read(&write_datasets(slices).0).unwrap();
    assert_world_position(&image, [0.0, 1.0, 2.0], [-10.0, -21.6, 8.8]);
    assert_eq!(
        encode_image("a.nii", &image).unwrap()[252..256],
        [0, 0, 1, 0],
        "expected qform_code 0 and sform_code 1, because only the sform can store a shear"
    );
}

#[test]
fn slices_at_same_position_form_time_series() {
    let slices = [(2.0, 10), (0.0, 9), (0.0, 1), (2.0, 2)].map(|(z, instance_number)| {
        build_slice(z, instance_number)
            .with_text(INSTANCE_NUMBER, "IS", instance_number)
            .with_decimal(REPETITION_TIME, 1500)
    });
    let image = read(&write_datasets(slices.clone()).0).unwrap();
    assert_eq!(image.shape(), [2, 2, 2, 3]);
    assert_eq!(collect_first_samples(&image), [1.0, 2.0, 9.0, 10.0]);
    assert_eq!(round_trip_image("a.nii", &image).header().geometry().time_step_seconds, Some(1.5));
    assert_file_error(read(&write_datasets(slices[..3].to_vec()).0), "", "missing");
}

#[test]
fn read_applies_per_frame_position_and_slope_of_enhanced_file() {
    let frame_groups = [(4, 1), (0, 2), (8, 3)].map(|(y, slope)| {
        let position = Dataset::default().with_decimal(IMAGE_POSITION, format!("0\\{y}\\0"));
        let rescale = Dataset::default().with_decimal(RESCALE_SLOPE, slope);
        Dataset::default()
            .with_item(PLANE_POSITION_SEQUENCE, position)
            .with_item(PIXEL_VALUE_TRANSFORMATION_SEQUENCE, rescale)
    });
    let orientation = Dataset::default().with_decimal(IMAGE_ORIENTATION, "1\\0\\0\\0\\0\\-1");
    let shared_groups = Dataset::default().with_item(PLANE_ORIENTATION_SEQUENCE, orientation);
    let dataset = build_image_dataset()
        .with_text(NUMBER_OF_FRAMES, "IS", 3)
        .with_item(SHARED_FUNCTIONAL_GROUPS_SEQUENCE, shared_groups)
        .with_value(
            PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE,
            ElementValue::Sequence(frame_groups.into()),
        )
        .with_pixels([1; 18]);
    for syntax in [Implicit, ExplicitLittle] {
        let image = decode_image("a.dcm", &dataset.encode_file_with_syntax(syntax)).unwrap();
        assert_eq!(collect_first_samples(&image), [2.0, 1.0, 3.0]);
        assert_world_position(&image, [0.0, 1.0, 2.0], [0.0, -8.0, -2.0]);
    }
}

#[test]
fn read_unpacks_mosaic_along_csa_slice_normal() {
    let encode_csa_item = |text: &&str| {
        [&[0; 4], &[4, 0, 0, 0], &[0; 8][..], format!("{text:\0<4}").as_bytes()].concat()
    };
    let encode_csa_entry = |name: &str, items: &[&str]| {
        let entry_header =
            [format!("{name:\0<76}").as_bytes(), &[items.len() as u8, 0, 0, 0], &[0; 4]].concat();
        [entry_header, items.iter().flat_map(encode_csa_item).collect()].concat()
    };
    let csa_header = [
        b"SV10\0\0\0\0\0\0\0\0\0\0\0\0".into(),
        encode_csa_entry("NumberOfImagesInMosaic", &["3"]),
        encode_csa_entry("SliceNormalVector", &["0", "0", "-1"]),
    ];
    let mosaic = build_slice(0.0, 0)
        .with_text(IMAGE_TYPE, "CS", "ORIGINAL\\PRIMARY\\MOSAIC")
        .with_decimal(SPACING_BETWEEN_SLICES, 3)
        .with_u16(ROWS, 4)
        .with_u16(COLUMNS, 6)
        .with_pixels(0..24);
    assert_file_error(read_dataset(&mosaic), "a.dcm", "private attributes");
    let mosaic =
        mosaic.with_value(SIEMENS_CSA_IMAGE_HEADER, ElementValue::Bytes("OB", csa_header.concat()));
    let image = read_dataset(&mosaic).unwrap();
    assert_eq!(image.shape(), [3, 2, 3]);
    assert_eq!(collect_first_samples(&image), [0.0, 3.0, 12.0]);
    assert_world_position(&image, [0.0, 0.0, 1.0], [-10.75, -22.0, -3.0]);
}

#[test]
fn read_rejects_gaps_and_uneven_spacing_unless_allowed() {
    let mut options = ReadOptions::default();
    options.allows_uneven_spacing = true;
    for (z_positions, expected_text) in
        [([0.0, 2.0, 6.0, 8.0], "missing after slice 2"), ([0.0, 2.0, 4.0, 7.0], "uneven")]
    {
        let directory = write_datasets(z_positions.map(|z| build_slice(z, 0)));
        assert_file_error(read(&directory.0), "", expected_text);
        assert_eq!(open(&directory.0, &options).unwrap().header().shape(), [4, 2, 3]);
        assert_convert_suggests_flag(&directory, "--allow-uneven");
    }
}

#[test]
fn read_accepts_rounded_slice_positions() {
    let directory = write_datasets([0.0, 0.63, 1.25, 1.88].map(|z| build_slice(z, 0)));
    assert_eq!(read(&directory.0).unwrap().shape(), [4, 2, 3]);
}

#[test]
fn read_rejects_series_with_truncated_file() {
    let directory = write_datasets([0.0, 2.0, 4.0].map(|z| build_slice(z, 0)));
    let file = fs::read(directory.resolve_path("IM2")).unwrap();
    for length in 132..file.len() {
        directory.write_file("IM2", &file[..length]);
        assert_file_error(read(&directory.0), "IM2", "again");
    }
}

#[test]
fn multiple_series_are_listed_and_selectable() {
    let second_series_slice = build_slice(0.0, 7)
        .with_text(SERIES_INSTANCE_UID, "UI", "1.2.4")
        .with_text(SERIES_NUMBER, "IS", 12);
    let sagittal_slice = build_slice(0.0, 5).with_decimal(IMAGE_ORIENTATION, "0\\1\\0\\0\\0\\-1");
    let directory = write_datasets([
        sagittal_slice,
        build_slice(0.0, 1),
        second_series_slice,
        build_slice(2.0, 2),
    ]);
    assert_file_error(read(&directory.0), "3 series", "4a: other, 2 images of 3x2");
    assert_file_error(Series::find_by_names(&directory.0, &["5".into()]), "12:", "no series 5");
    let read_first_samples = |series: &Series| {
        collect_first_samples(&series.open(&Default::default()).unwrap().read().unwrap())
    };
    let samples_by_series: Vec<_> =
        Series::find_all(&directory.0).unwrap().iter().map(read_first_samples).collect();
    assert_eq!(samples_by_series, [&[1.0, 2.0][..], &[5.0], &[7.0]]);
    assert_convert_suggests_flag(&directory, "--series");
}

#[test]
fn outputs_and_messages_contain_no_patient_identifier() {
    let noise = (0..48 * 48)
        .map(|index: i32| (index.wrapping_mul(index).wrapping_mul(2_654_435) >> 20) as i16 % 50);
    let input_directory = write_datasets([
        build_slice(0.0, 0).with_u16(ROWS, 48).with_u16(COLUMNS, 48).with_pixels(noise),
        build_slice(0.0, 0)
            .with_text(SERIES_NUMBER, "IS", PATIENT_TEXT)
            .with_decimal(RESCALE_SLOPE, PATIENT_TEXT),
    ]);
    let (output_directory, mut outputs) = (TestDirectory::new(), Vec::new());
    let cases = [
        ("info", 1),
        ("info --json", 1),
        ("convert -o a.nii", 1),
        ("convert --series all --format tif -o ./", 1),
        ("denoise --series 4 -o b.nii --report b.html --uncertainty c.npy --json", 0),
    ];
    for (arguments, expected_exit_code) in cases {
        let output = Command::new(env!("CARGO_BIN_EXE_pgdl"))
            .current_dir(&output_directory.0)
            .env("PGDL_LOG", "trace")
            .args(arguments.split(' '))
            .arg(input_directory.0.path())
            .args(["--device", "cpu"])
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(expected_exit_code), "{arguments}");
        outputs.extend([output.stdout, output.stderr]);
    }
    assert_eq!(output_directory.count_files(), 5);
    for entry in fs::read_dir(&output_directory.0).unwrap() {
        outputs.push(fs::read(entry.unwrap().path()).unwrap());
    }
    assert!(outputs.iter().all(|bytes| !String::from_utf8_lossy(bytes).contains("Person")));
}

#[test]
fn time_step_follows_acquisition_times_unless_time_point_is_missing() {
    let read_time_series = |acquisitions: [(i16, &str); 3]| {
        let slices = acquisitions.map(|(acquisition_number, acquisition_time)| {
            build_slice(0.0, acquisition_number)
                .with_text(ACQUISITION_NUMBER, "IS", acquisition_number)
                .with_text(ACQUISITION_TIME, "TM", acquisition_time)
                .with_decimal(REPETITION_TIME, 4.5)
        });
        read(&write_datasets(slices).0).unwrap()
    };
    let get_time_step = |image: Image| image.header().geometry().time_step_seconds;
    let image = read_time_series([(3, "000006"), (1, "235950"), (2, "235958.0")]);
    assert_eq!(collect_first_samples(&image), [1.0, 2.0, 3.0]);
    assert_eq!(get_time_step(image), Some(8.0));
    assert_eq!(get_time_step(read_time_series([(1, ""), (2, ""), (3, "")])), None);
    assert_eq!(
        get_time_step(read_time_series([(1, "100000"), (2, "100001"), (4, "100003")])),
        None
    );
}

#[test]
fn echoes_of_time_series_become_channels_despite_shared_instance_uid() {
    let directory = TestDirectory::new();
    for (echo_time, instance_number) in [(30, 1), (10, 2), (30, 2), (10, 1)] {
        let dataset = build_slice(0.0, echo_time + instance_number)
            .with_decimal(ECHO_TIME, echo_time)
            .with_text(INSTANCE_NUMBER, "IS", instance_number)
            .with_text(SOP_INSTANCE_UID, "UI", "1.1");
        directory.write_file(&format!("{echo_time}-{instance_number}"), &dataset.encode_file());
    }
    let image = read(&directory.0).unwrap();
    assert_eq!(image.header().axes().to_string(), "CTYX");
    assert_eq!(collect_first_samples(&image), [11.0, 12.0, 31.0, 32.0]);
}

#[test]
fn different_contrasts_and_stack_ids_form_separate_series() {
    let cases = [
        (IMAGE_TYPE, "ORIGINAL\\PRIMARY\\P", "phase"),
        (COMPLEX_IMAGE_COMPONENT, "IMAGINARY", "imaginary"),
        (IMAGE_TYPE, "DERIVED\\PRIMARY\\DIXON\\F", "fat"),
        (STACK_ID, "2", "1 image"),
    ];
    for (tag, value, expected_summary) in cases {
        let directory =
            write_datasets([build_slice(0.0, 1).with_text(tag, "CS", value), build_slice(0.0, 2)]);
        let series = Series::find_all(&directory.0).unwrap();
        assert!(series[1].summary().contains(expected_summary), "{value}");
    }
}

#[test]
fn read_rejects_coplanar_slices_with_distant_origins() {
    let shifted_slice = build_slice(0.0, 2).with_decimal(IMAGE_POSITION, "160\\20\\0");
    let directory = write_datasets([build_slice(0.0, 1), shifted_slice]);
    assert_file_error(read(&directory.0), "", "different in-plane positions");
}

#[test]
fn read_tolerates_position_drift_between_volumes() {
    let slices = [(0.0, 1), (3.0, 1), (0.0, 2), (3.0, 2)].map(|(z, time_index): (f64, i16)| {
        let drift = 0.05 * f64::from(time_index);
        build_slice(z + drift, time_index).with_text(TEMPORAL_POSITION_IDENTIFIER, "IS", time_index)
    });
    let image = read(&write_datasets(slices).0).unwrap();
    assert_eq!(image.shape(), [2, 2, 2, 3]);
    assert_eq!(collect_first_samples(&image), [1.0, 1.0, 2.0, 2.0]);
}

#[test]
fn slices_without_position_are_sorted_by_slice_location() {
    let build_located_slice =
        |z: i16| build_image_dataset().with_decimal(SLICE_LOCATION, z).with_pixels([z; 6]);
    let image = read(&write_datasets([6, 0, 3].map(build_located_slice)).0).unwrap();
    assert_eq!(collect_first_samples(&image), [0.0, 3.0, 6.0]);
    assert_eq!(image.spacing(), [0.5, 2.0, 3.0]);
    assert_file_error(read(&write_datasets([9, 0, 3].map(build_located_slice)).0), "", "missing");
}

#[test]
fn read_shifts_samples_stored_in_high_bits() {
    let dataset = build_image_dataset()
        .with_u16(BITS_STORED, 12)
        .with_u16(HIGH_BIT, 15)
        .with_pixels([1600, -16, 15, 0, 0, 0]);
    assert_eq!(read_dataset(&dataset).unwrap().samples()[..3], [100.0, -1.0, 0.0]);
}
