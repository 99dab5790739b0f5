//! Tests of segmentation and object measurement.

mod crowds;

use crate::common::command::CliWorkingDirectory;
use crate::common::files::{decode_image, encode_image};
use crate::common::open_gpu_device;
use pgdl::analysis::{FieldClass, SegmentOptions, Segmentation, ShapeClass, segment};
use pgdl::instrument::Degradation;
use pgdl::io::{self, Output, Overwrite};
use pgdl::phantom::{
    LayerField, LayerRegion, Scenario, Scene, SceneLayer, Simulation, Simulator, simulate,
};
use pgdl::{Device, Grid, Image};
use png::ColorType;

const PLANE_GRID: Grid = Grid::plane(128, 128);
const DISC_REGION: LayerRegion = LayerRegion::Ellipsoid { radii: [0.2; 3], roughness: 0.0 };
const BRIGHT_FIELD: LayerField = LayerField::Constant { base: 0.9 };

/// Simulates `objects`, each a center, a region and a field, on a background gradient.
fn simulate_objects(grid: Grid, objects: &[([f64; 3], LayerRegion, LayerField)]) -> Simulation {
    let gradient = LayerField::Wave { base: 0.3, amplitude: 0.15, wavelength: 4.0, phase: 0.0 };
    let object_layers = (1..).zip(objects).map(|(label, &(centre, region, field))| SceneLayer {
        centre,
        region,
        field,
        label,
        rotation: [0.0, 0.0, 25.0],
        ..SceneLayer::default()
    });
    let background_layer = SceneLayer { field: gradient, ..SceneLayer::default() };
    let layers = [background_layer].into_iter().chain(object_layers);
    simulate(&Device::cpu(), &Scene::new(layers.collect()), grid, 0.05, 1).unwrap()
}

fn segment_on_cpu(image: &Image) -> Segmentation {
    segment(&Device::cpu(), image, &SegmentOptions::default()).unwrap()
}

/// Applies `transform` to the position and the value of each voxel of `image`.
fn map_voxels(image: &Image, transform: impl Fn([usize; 3], f32) -> f32) -> Image {
    let voxels = image.grid().iter_positions().zip(image.samples());
    image
        .with_samples(voxels.map(|(position, &value)| transform(position, value)).collect())
        .unwrap()
}

/// Computes the Dice coefficient of the foregrounds of two label images.
fn compute_dice_coefficient(a: &Image, b: &Image) -> f64 {
    let count_voxels = |predicate: fn(bool, bool) -> bool| {
        let pairs = a.samples().iter().zip(b.samples());
        pairs.filter(|(a, b)| predicate(**a > 0.0, **b > 0.0)).count() as f64
    };
    2.0 * count_voxels(|a, b| a && b) / (count_voxels(|a, _| a) + count_voxels(|_, b| b))
}

#[test]
fn shapes_and_fields_are_classified_in_2d_and_3d() {
    let (base, amplitude, radii) = (0.8, 0.3, [0.26, 0.17, 0.2]);
    let cases = [
        (
            DISC_REGION,
            ShapeClass::Circular,
            LayerField::Gaussian { base, amplitude, width: [0.1; 3] },
            FieldClass::Gaussian,
        ),
        (
            LayerRegion::Ellipsoid { radii, roughness: 0.0 },
            ShapeClass::Elliptical,
            LayerField::Step { base, amplitude },
            FieldClass::Step,
        ),
        (
            LayerRegion::Box { radii, roughness: 0.0 },
            ShapeClass::Rectangular,
            LayerField::Wave { base, amplitude: amplitude / 2.0, wavelength: 0.2, phase: 0.0 },
            FieldClass::Wave,
        ),
        (
            LayerRegion::Ellipsoid { radii, roughness: 0.5 },
            ShapeClass::Irregular,
            BRIGHT_FIELD,
            FieldClass::Constant,
        ),
    ];
    for (grid, min_dice) in [(PLANE_GRID, 0.98), (Grid::volume(56, 56, 56), 0.97)] {
        for (region, expected_shape, field, expected_field) in cases {
            let phantom = simulate_objects(grid, &[([0.03, -0.02, 0.0], region, field)]);
            let segmentation = segment_on_cpu(&phantom.noisy);
            let classes: Vec<_> =
                segmentation.objects.iter().map(|object| (object.shape, object.field)).collect();
            assert_eq!(classes, [(expected_shape, expected_field)], "{grid}");
            let dice = compute_dice_coefficient(&segmentation.labels, &phantom.labels);
            assert!(dice > min_dice, "{grid}, {expected_shape:?}: {dice}");
        }
    }
}

#[test]
fn wave_with_troughs_near_the_background_does_not_split_its_object() {
    let region = LayerRegion::Box { radii: [0.26, 0.17, 0.2], roughness: 0.0 };
    let field = LayerField::Wave { base: 0.8, amplitude: 0.3, wavelength: 0.2, phase: 0.0 };
    for (grid, min_dice) in [(PLANE_GRID, 0.98), (Grid::volume(56, 56, 56), 0.97)] {
        let phantom = simulate_objects(grid, &[([0.03, -0.02, 0.0], region, field)]);
        let segmentation = segment_on_cpu(&phantom.noisy);
        let fields: Vec<_> = segmentation.objects.iter().map(|object| object.field).collect();
        assert_eq!(fields, [FieldClass::Wave], "{grid}");
        assert!(
            compute_dice_coefficient(&segmentation.labels, &phantom.labels) > min_dice,
            "{grid}"
        );
    }
}

#[test]
fn dark_and_touching_objects_are_measured_in_physical_units() {
    let small_disc = LayerRegion::Ellipsoid { radii: [0.12; 3], roughness: 0.0 };
    let dark_field = LayerField::Constant { base: -0.1 };
    let phantom = simulate_objects(
        PLANE_GRID,
        &[
            ([-0.2, -0.15, 0.0], DISC_REGION, BRIGHT_FIELD),
            ([0.09, -0.15, 0.0], small_disc, BRIGHT_FIELD),
            ([0.0, 0.3, 0.0], small_disc, dark_field),
        ],
    );
    // Overwrite `srow_x` and `srow_y`: a voxel size of 0.5 mm, and the origin at x = 10.
    let mut nifti_bytes = encode_image("a.nii", &phantom.noisy).unwrap();
    nifti_bytes[280..312]
        .copy_from_slice(bytemuck::cast_slice(&[0.5f32, 0.0, 0.0, 10.0, 0.0, 0.5, 0.0, 0.0]));
    let objects = segment_on_cpu(&decode_image("a.nii", &nifti_bytes).unwrap()).objects;
    assert_eq!(objects.len(), 3, "{objects:?}");
    let dark_object = objects.iter().find(|object| object.contrast < Some(0.0)).unwrap();
    let [x, y, _] = dark_object.centre;
    assert!((x - 41.75).abs() < 0.1 && (y - 50.95).abs() < 0.1, "{dark_object:?}");
    assert!((dark_object.radius / (0.12 * 64.0) - 1.0).abs() < 0.02, "{dark_object:?}");
    assert!((dark_object.size - 0.25 * dark_object.voxels as f64).abs() < 1e-9, "{dark_object:?}");
    assert!((dark_object.mean + 0.1).abs() < 0.03, "{dark_object:?}");
    assert!(dark_object.confidence > 0.95 && !dark_object.is_cut, "{dark_object:?}");
}

#[test]
fn background_only_image_has_no_objects() {
    for grid in [PLANE_GRID, Grid::plane(400, 300), Grid::volume(48, 40, 36), Grid::plane(3, 2)] {
        assert!(segment_on_cpu(&simulate_objects(grid, &[]).noisy).objects.is_empty(), "{grid}");
    }
    let degradation = Degradation { correlation: 3.0, ..Degradation::default() };
    let scene = Scene::new(vec![SceneLayer::default()]);
    let mut simulator = Simulator::new(&Device::cpu(), PLANE_GRID, degradation);
    assert!(segment_on_cpu(&simulator.simulate(&scene, 0.1, 1).unwrap().noisy).objects.is_empty());
    let constant_image = Image::new(PLANE_GRID, vec![2.0; PLANE_GRID.voxel_count()]).unwrap();
    assert!(segment_on_cpu(&constant_image).objects.is_empty());
}

#[test]
fn large_object_is_segmented_after_downsampling() {
    let phantom = simulate_objects(Grid::plane(700, 610), &[([0.0; 3], DISC_REGION, BRIGHT_FIELD)]);
    let segmentation = segment_on_cpu(&phantom.noisy);
    assert!(segmentation.shrink[0] > 1);
    assert_eq!(segmentation.objects.len(), 1);
    assert!(compute_dice_coefficient(&segmentation.labels, &phantom.labels) > 0.99);
}

#[test]
fn segmentation_is_invariant_to_intensity_scale_and_offset() {
    let image = simulate_objects(PLANE_GRID, &[([0.0; 3], DISC_REGION, BRIGHT_FIELD)]).noisy;
    let rescaled = map_voxels(&image, |_, value| 3000.0 * value - 1024.0);
    let [actual, expected] = [&rescaled, &image].map(|image| segment_on_cpu(image).labels);
    assert!(compute_dice_coefficient(&actual, &expected) > 0.999);
}

#[test]
fn masked_and_nan_voxels_belong_to_no_object() {
    let image = simulate_objects(PLANE_GRID, &[([0.0; 3], DISC_REGION, BRIGHT_FIELD)]).noisy;
    let mut options = SegmentOptions::default();
    options.mask = Some(map_voxels(&image, |[x, ..], _| (x < 75).into()));
    let masked = segment(&Device::cpu(), &image, &options).unwrap();
    let with_nan = map_voxels(&image, |[x, ..], value| if x < 75 { value } else { f32::NAN });
    assert!(masked.labels.samples() == segment_on_cpu(&with_nan).labels.samples());
    assert!(masked.objects.len() == 1 && masked.objects[0].is_cut);
    let mut voxels = PLANE_GRID.iter_positions().zip(masked.labels.samples());
    assert!(voxels.all(|([x, ..], &label)| x < 75 || label == 0.0));
}

#[test]
fn gpu_segmentation_matches_cpu() {
    let scene = Scenario::Geometry.scene(PLANE_GRID, 1000);
    let image = simulate(&Device::cpu(), &scene, PLANE_GRID, 0.05, 1).unwrap().noisy;
    let mut options = SegmentOptions::default();
    options.shrink = Some(1);
    let [gpu_result, cpu_result] = [open_gpu_device(), Device::cpu()]
        .map(|device| segment(&device, &image, &options).unwrap());
    assert!(!gpu_result.objects.is_empty());
    assert!(compute_dice_coefficient(&gpu_result.labels, &cpu_result.labels) > 0.999);
}

#[test]
fn cli_segment_and_locate_write_tables_and_reports() {
    let directory = CliWorkingDirectory::new();
    directory.run_json_command("simulate --scenario sizes -o sim");
    let capture_stdout = |command_line: &str| {
        String::from_utf8(directory.build_command(command_line).output().unwrap().stdout).unwrap()
    };
    let table = capture_stdout(
        "segment sim/noisy.npy -o labels.png --boundaries edges.tif --report a.html",
    );
    assert!(
        table.starts_with("label\t") && table.lines().count() == 2 && table.contains("circular"),
        "{table}"
    );
    assert_eq!(directory.run_json_command("info labels.png")["values"]["max"], 1.0);
    assert!(directory.run_json_command("info edges.tif")["values"]["max"].as_f64() > Some(0.9));
    assert!(String::from_utf8(directory.read_file("a.html")).unwrap().contains("<path d=\"M"));

    let background_samples = simulate_objects(PLANE_GRID, &[]).noisy.into_samples();
    let output = Output::new(directory.resolve_path("empty.nii"), Overwrite::Refuse).unwrap();
    io::write(&Image::new(PLANE_GRID, background_samples).unwrap(), output).unwrap();
    assert_eq!(capture_stdout("locate empty.nii --report b.html").lines().count(), 1);
    assert_eq!(
        directory.run_json_command("segment empty.nii -o none.nii")["objects"],
        serde_json::json!([])
    );
    directory.assert_command_fails("segment empty.nii -o empty.nii --force", 1, &["the input"]);
    directory.assert_command_fails("locate empty.nii --rate 2", 1, &["rate"]);
}

#[test]
fn segmentation_is_robust_to_hot_voxels_padding_and_zeroed_background() {
    let Simulation { noisy, labels, .. } =
        simulate_objects(PLANE_GRID, &[([0.05, 0.0, 0.0], DISC_REGION, BRIGHT_FIELD)]);
    let with_hot_voxels = map_voxels(&noisy, |position, value| {
        if position == [5, 90, 0] || position == [70, 64, 0] { 650.0 } else { value }
    });
    let with_sentinel_patch =
        map_voxels(
            &noisy,
            |[x, y, _], value| {
                if x.abs_diff(20) < 2 && y.abs_diff(30) < 2 { -1e6 } else { value }
            },
        );
    let objects = segment_on_cpu(&with_sentinel_patch).objects;
    assert!((objects[0].radius - 25.6).abs() < 0.3, "{objects:?}");
    let with_circular_padding = map_voxels(&noisy, |[x, y, _], value| {
        if x.abs_diff(64).pow(2) + y.abs_diff(64).pow(2) > 4000 { -20.0 } else { value }
    });
    let with_edge_padding =
        map_voxels(&noisy, |[x, ..], value| if x > 120 { -300.0 } else { value });
    let with_zeroed_background = map_voxels(&noisy, |position, value| {
        (value + 5.0) * labels.samples()[PLANE_GRID.linear_index(position)]
    });
    for (case, image) in [
        ("hot voxels", with_hot_voxels),
        ("circular padding", with_circular_padding),
        ("edge padding", with_edge_padding),
        ("zeroed background", with_zeroed_background),
    ] {
        let segmentation = segment_on_cpu(&image);
        assert!(compute_dice_coefficient(&segmentation.labels, &labels) > 0.98, "{case}");
        assert!(matches!(&segmentation.objects[..], [object] if object.mean < 6.0), "{case}");
    }
}

#[test]
fn grayscale_image_stored_as_rgb_yields_each_object_once() {
    let directory = CliWorkingDirectory::new();
    let image = simulate_objects(PLANE_GRID, &[([0.0; 3], DISC_REGION, BRIGHT_FIELD)]).noisy;
    for (file_name, channel_count, color_type) in
        [("gray.png", 1, ColorType::Grayscale), ("rgb.png", 3, ColorType::Rgb)]
    {
        let file = std::fs::File::create(directory.resolve_path(file_name)).unwrap();
        let mut encoder = png::Encoder::new(file, 128, 128);
        encoder.set_color(color_type);
        let bytes =
            image.samples().iter().flat_map(|value| vec![(200.0 * value) as u8; channel_count]);
        encoder.write_header().unwrap().write_image_data(&bytes.collect::<Vec<_>>()).unwrap();
    }
    let gray_summary = directory.run_json_command("segment gray.png -o a.png");
    assert_eq!(gray_summary["objects"].as_array().unwrap().len(), 1);
    assert_eq!(directory.run_json_command("segment rgb.png -o b.png"), gray_summary);
    assert_eq!(directory.read_file("a.png"), directory.read_file("b.png"));
}

#[test]
fn cli_rejects_output_path_that_is_the_mask_or_the_input() {
    let directory = CliWorkingDirectory::with_phantom();
    for prefix in ["segment -o", "locate --report", "denoise -o", "denoise -o a.npy --residual"] {
        let command_line =
            format!("{prefix} sim/labels.npy sim/noisy.npy --mask sim/labels.npy --force");
        directory.assert_command_fails(&command_line, 1, &["labels.npy", "among the inputs"]);
    }
    directory.assert_command_fails("denoise sim/noisy.npy -o sim/", 1, &["the input itself"]);
}

#[test]
fn fine_tuned_model_segments_only_the_labeled_class() {
    let directory = CliWorkingDirectory::new();
    let small_disc = LayerRegion::Ellipsoid { radii: [0.13; 3], roughness: 0.0 };
    let simulate_example = |index: usize| {
        let offset = 0.25 * (index as f64).cos();
        let phantom = simulate_objects(
            PLANE_GRID,
            &[
                ([offset, 0.22, 0.0], small_disc, BRIGHT_FIELD),
                ([-offset, -0.22, 0.0], small_disc, LayerField::Constant { base: -0.3 }),
            ],
        );
        // Only the bright object is labeled.
        (map_voxels(&phantom.labels, |_, label| (label == 1.0).into()), phantom.noisy)
    };
    let write_image = |relative_path: &str, image: &Image| {
        let path = directory.resolve_path(relative_path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        io::write(image, Output::new(path, Overwrite::Refuse).unwrap()).unwrap();
    };
    for (index, (labels, noisy)) in (0..3).map(simulate_example).enumerate() {
        write_image(&format!("dataset/noisy/{index}.npy"), &noisy);
        write_image(&format!("dataset/labels/{index}.png"), &labels);
    }
    write_image("test.npy", &simulate_example(4).1);
    let recipe = pgdl::train::Recipe::built_in("tune-segment2d")
        .unwrap()
        .to_toml()
        .replace("steps = 600", "steps = 100");
    std::fs::write(directory.resolve_path("short.toml"), recipe).unwrap();
    directory.run_json_command("train short.toml --data dataset -o tuned.safetensors");
    let count_objects = |command_line: &str| {
        directory.run_json_command(command_line)["objects"].as_array().unwrap().len()
    };
    assert_eq!(count_objects("segment test.npy -o a.npy"), 2);
    assert_eq!(count_objects("segment test.npy -o b.npy --model tuned.safetensors"), 1);
    directory.assert_command_fails(
        "denoise test.npy -o c.npy --model tuned.safetensors",
        1,
        &["segment"],
    );
}
