//! Private attributes of each vendor, the order of volumes, and BIDS sidecars.

use super::*;
use crate::common::command::CliWorkingDirectory;

const PHILIPS_PHASE_NUMBER: u32 = 0x2001_1008;
const PHILIPS_SCALE_SLOPE: u32 = 0x2005_100e;
const PHILIPS_FRAME_SEQUENCE: u32 = 0x2005_140f;
const PHILIPS_GRADIENT_INDEX: u32 = 0x2005_1413;
const PHILIPS_LABEL_TYPE: u32 = 0x2005_1429;
const PHILIPS_ACQUISITION_ORDER: u32 = 0x2005_1596;
const GE_SEQUENCE_NAME: u32 = 0x0019_109c;
const GE_GRADIENT_X: u32 = 0x0019_10bb;
const GE_B_VALUE: u32 = 0x0043_1039;
const GE_GROUP_DELAY: u32 = 0x0043_107c;
const SIEMENS_B_VALUE: u32 = 0x0019_100c;
const SIEMENS_GRADIENT: u32 = 0x0019_100e;
const UIH_B_VALUE: u32 = 0x0065_1009;
const UIH_GRADIENT: u32 = 0x0065_1037;
const UIH_SLICE_COUNT: u32 = 0x0065_1050;
const UIH_SLICE_SEQUENCE: u32 = 0x0065_1051;

fn encode_doubles(values: &[f64]) -> ElementValue {
    ElementValue::Bytes("FD", values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn encode_float(value: f32) -> ElementValue {
    ElementValue::Bytes("FL", value.to_le_bytes().into())
}

/// Builds volumes of two slices, whose pixels equal their volume's index. `numbers` are the instance
/// numbers, and `describe_volume` receives each slice with that index.
fn build_volumes(
    manufacturer: &str,
    numbers: &[usize],
    describe_volume: impl Fn(Dataset, usize) -> Dataset,
) -> Vec<Dataset> {
    let build_dataset = |(index, number): (usize, &usize)| {
        let dataset = build_slice(3.0 * (index % 2) as f64, index as i16 / 2)
            .with_text(MANUFACTURER, "LO", manufacturer)
            .with_text(INSTANCE_NUMBER, "IS", number);
        describe_volume(dataset, index / 2)
    };
    numbers.iter().enumerate().map(build_dataset).collect()
}

fn read_datasets(datasets: Vec<Dataset>) -> pgdl_image::Result<Image> {
    read(write_datasets(datasets).0.path())
}

fn list_summaries(datasets: Vec<Dataset>) -> Vec<String> {
    let series = Series::find_all(write_datasets(datasets).0.path()).unwrap();
    series.iter().map(ToString::to_string).collect()
}

fn find_sidecar(image: &Image, extension: &str) -> Option<String> {
    let sidecars = pgdl::io::get_bids_sidecars(image.header(), "a.nii".as_ref());
    sidecars.iter().find(|(other, _)| *other == extension).map(|(_, text)| text.clone())
}

#[test]
fn philips_volumes_are_sorted_by_private_indices_or_refused() {
    let shuffled = [5, 2, 8, 7, 1, 6, 4, 3];
    let descriptions: [fn(Dataset, usize) -> Dataset; 3] = [
        |dataset, index| dataset.with_text(PHILIPS_ACQUISITION_ORDER, "IS", index + 1),
        |dataset, index| dataset.with_text(PHILIPS_GRADIENT_INDEX, "IS", index + 1),
        |dataset, index| {
            let dataset = dataset.with_text(PHILIPS_PHASE_NUMBER, "IS", index % 2 + 1);
            dataset.with_text(PHILIPS_LABEL_TYPE, "CS", ["CONTROL", "LABEL"][index / 2])
        },
    ];
    let expected = [0.0, 0.0, 1.0, 1.0, 2.0, 2.0, 3.0, 3.0];
    for describe_volume in descriptions {
        let image = read_datasets(build_volumes("Philips", &shuffled, describe_volume)).unwrap();
        assert_eq!(collect_first_samples(&image), expected);
    }
    let read_numbered =
        |numbers| read_datasets(build_volumes("Philips", numbers, |dataset, _| dataset));
    assert_file_error(read_numbered(&shuffled), "", "irregular instance numbers");
    assert_eq!(collect_first_samples(&read_numbered(&[1, 5, 2, 6, 3, 7, 4, 8]).unwrap()), expected);
}

#[test]
fn volume_with_different_gradients_is_refused() {
    let datasets = build_volumes("Other", &[1, 4, 3, 2], |dataset, index| {
        dataset
            .with_value(DIFFUSION_B_VALUE, encode_doubles(&[1000.0]))
            .with_value(DIFFUSION_GRADIENT, encode_doubles(&[0.7, 0.7 * index as f64, 0.0]))
    });
    assert_file_error(read_datasets(datasets), "", "differ in their diffusion weighting");
}

/// The expected vectors follow dcm2niix, apart from its reversal of the y axis.
#[test]
fn gradients_of_each_vendor_become_fsl_tables() {
    type Description = fn(Dataset) -> Dataset;
    let cases: [(&str, &str, Description, [&str; 2]); 6] = [
        (
            "Other",
            "COL",
            |dataset| {
                dataset
                    .with_value(DIFFUSION_B_VALUE, encode_doubles(&[1000.0]))
                    .with_value(DIFFUSION_GRADIENT, encode_doubles(&[0.48, 0.6, 0.64]))
            },
            ["0 1000\n", "0 -0.48\n0 0.6\n0 0.64\n"],
        ),
        (
            "SIEMENS",
            "COL",
            |dataset| {
                dataset
                    .with_text(SIEMENS_B_VALUE, "IS", 700)
                    .with_value(SIEMENS_GRADIENT, encode_doubles(&[0.48, 0.6, 0.64]))
            },
            ["0 700\n", "0 -0.48\n0 0.6\n0 0.64\n"],
        ),
        (
            "GE MEDICAL SYSTEMS",
            "COL",
            describe_ge_gradient,
            ["0 500\n", "0 0.48\n0 -0.6\n0 0.64\n"],
        ),
        ("GE MEDICAL SYSTEMS", "ROW", describe_ge_gradient, ["0 500\n", "0 0.6\n0 0.48\n0 0.64\n"]),
        ("CANON_MEC", "COL", describe_canon_gradient, ["0 1500\n", "0 0.6\n0 -0.48\n0 0.64\n"]),
        ("CANON_MEC", "ROW", describe_canon_gradient, ["0 1500\n", "0 0.48\n0 0.6\n0 0.64\n"]),
    ];
    for (manufacturer, phase_axis, describe_gradient, expected) in cases {
        let datasets = build_volumes(manufacturer, &[1, 2, 3, 4], |dataset, index| {
            let dataset = dataset.with_text(PHASE_ENCODING_DIRECTION, "CS", phase_axis);
            if index == 0 { dataset } else { describe_gradient(dataset) }
        });
        let image = read_datasets(datasets).unwrap();
        let actual = ["bval", "bvec"].map(|extension| find_sidecar(&image, extension).unwrap());
        assert_eq!(actual, expected, "{manufacturer}, {phase_axis}");
    }
}

/// Describes a gradient of half the length, in a scan whose highest b-value is 2000.
fn describe_ge_gradient(dataset: Dataset) -> Dataset {
    let dataset = dataset.with_text(GE_B_VALUE, "IS", "1000002000\\8\\0\\0");
    (GE_GRADIENT_X..)
        .zip([0.24, 0.3, 0.32])
        .fold(dataset, |dataset, (tag, value)| dataset.with_decimal(tag, value))
}

fn describe_canon_gradient(dataset: Dataset) -> Dataset {
    dataset.with_value(DIFFUSION_B_VALUE, encode_doubles(&[1500.0])).with_text(
        IMAGE_COMMENTS,
        "LT",
        "b=1500(0.480,0.600,0.640)",
    )
}

#[test]
fn trace_images_and_field_maps_are_separate_series() {
    let diffusion = build_volumes("Philips", &[1, 2, 3, 4, 5, 6], |dataset, index| {
        dataset
            .with_value(DIFFUSION_B_VALUE, encode_doubles(&[800.0 * index.min(1) as f64]))
            .with_value(DIFFUSION_GRADIENT, encode_doubles(&[f64::from(index == 1), 0.0, 0.0]))
    });
    assert_eq!(
        list_summaries(diffusion),
        ["4a: other, 4 images of 3x2", "4b: other trace, 2 images of 3x2"]
    );
    let field_map = build_volumes("GE", &[1, 2, 3, 4], |dataset, _| {
        dataset.with_text(GE_SEQUENCE_NAME, "LO", "3db0map").with_text(
            IMAGES_IN_ACQUISITION,
            "IS",
            4,
        )
    });
    assert_eq!(
        list_summaries(field_map),
        ["4a: other, 2 images of 3x2", "4b: other field map, 2 images of 3x2"]
    );
}

#[test]
fn philips_scale_slope_is_applied_in_classic_and_enhanced_files() {
    let rescaled =
        build_slice(0.0, 6).with_decimal(RESCALE_SLOPE, 2).with_decimal(RESCALE_INTERCEPT, -4);
    let classic = rescaled.clone().with_value(PHILIPS_SCALE_SLOPE, encode_float(0.25));
    let private_item = Dataset::default()
        .with_decimal(RESCALE_SLOPE, 7)
        .with_value(PHILIPS_SCALE_SLOPE, encode_float(0.25));
    let enhanced = rescaled.with_item(
        PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE,
        Dataset::default().with_item(PHILIPS_FRAME_SEQUENCE, private_item),
    );
    for dataset in [classic, enhanced] {
        for (manufacturer, expected) in [("Philips Medical Systems", 16.0), ("Other", 8.0)] {
            let image = read_dataset(&dataset.clone().with_text(MANUFACTURER, "LO", manufacturer));
            assert_eq!(image.unwrap().samples(), [expected; 6], "{manufacturer}");
        }
    }
}

#[test]
fn united_imaging_grid_is_unpacked_along_its_slice_positions() {
    let slices = (0..5).map(|index| {
        Dataset::default().with_decimal(IMAGE_POSITION, format!("10\\20\\{}", 7 - 4 * index))
    });
    let grid = build_slice(0.0, 0)
        .without_tag(IMAGE_POSITION)
        .with_text(MANUFACTURER, "LO", "UIH")
        .with_text(IMAGE_TYPE, "CS", "ORIGINAL\\PRIMARY\\VFRAME")
        .with_decimal(UIH_SLICE_COUNT, 5)
        .with_value(UIH_SLICE_SEQUENCE, ElementValue::Sequence(slices.collect()))
        .with_u16(ROWS, 4)
        .with_u16(COLUMNS, 9)
        .with_decimal(IMAGE_ORIENTATION, "0\\1\\0\\-1\\0\\0")
        .with_value(UIH_B_VALUE, encode_doubles(&[1000.0]))
        .with_value(UIH_GRADIENT, encode_doubles(&[0.48, 0.6, 0.64]))
        .with_pixels(0..36);
    let image = read_dataset(&grid).unwrap();
    // The slices descend, so the voxel axes are left-handed.
    assert_eq!(find_sidecar(&image, "bvec").unwrap(), "0.48\n0.6\n-0.64\n");
    assert_eq!(collect_first_samples(&image), [0.0, 3.0, 6.0, 18.0, 21.0]);
    assert_world_position(&image, [0.0, 0.0, 1.0], [-10.0, -20.0, 3.0]);
}

#[test]
fn only_an_empty_file_with_the_name_of_a_slice_fails_its_series() {
    let directory = write_datasets([build_slice(0.0, 0), build_slice(3.0, 1)]);
    for name in ["notes1.txt", "DONE"] {
        directory.write_file(name, &[]);
    }
    let raw_data = build_image_dataset().without_tag(PIXEL_DATA);
    let raw_data =
        raw_data.with_text(MEDIA_STORAGE_SOP_CLASS_UID, "UI", "1.2.840.10008.5.1.4.1.1.66");
    directory.write_file("XX_0001", &raw_data.encode_file());
    assert_eq!(read(directory.0.path()).unwrap().shape(), [2, 2, 3]);
    directory.write_file("IM2", &[]);
    assert_file_error(read(directory.0.path()), "IM2", "truncated");
}

#[test]
fn convert_writes_anonymous_metadata_beside_nifti_only_and_keeps_existing_files() {
    let datasets = build_volumes("GE", &[1, 2, 3, 4], |dataset, _| {
        dataset
            .with_text(IMAGE_COMMENTS, "LT", PATIENT_TEXT)
            .with_decimal(REPETITION_TIME, 2000)
            .with_text(GE_SEQUENCE_NAME, "LO", "epiRT")
            .with_value(GE_GROUP_DELAY, encode_float(0.5))
    });
    let directory = CliWorkingDirectory::new();
    fs::create_dir(directory.resolve_path("scan")).unwrap();
    for (index, dataset) in datasets.iter().enumerate() {
        fs::write(directory.resolve_path(&format!("scan/{index}")), dataset.encode_file()).unwrap();
    }
    directory.run_json_command("convert scan -o a.nii.gz");
    assert_eq!(
        read(directory.resolve_path("a.nii.gz")).unwrap().header().geometry().time_step_seconds,
        Some(2.5)
    );
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&directory.read_file("a.json")).unwrap(),
        serde_json::json!({
            "Modality": "other", "Manufacturer": "GE", "RepetitionTime": 2.5, "SeriesNumber": 4,
            "ConversionSoftware": "pgdl",
        })
    );
    directory.run_json_command("convert scan -o b.npy");
    assert!(
        !directory.resolve_path("b.json").exists() && !directory.resolve_path("a.bval").exists()
    );
    fs::write(directory.resolve_path("c.json"), "{}").unwrap();
    directory.assert_command_fails("convert scan -o c.nii", 1, &["c.json", "--force"]);
    assert!(!directory.resolve_path("c.nii").exists());
}
