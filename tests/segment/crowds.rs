//! Many objects per image: crowding, sizes, brightness, texture, voxel spacing and channels.

use std::collections::HashMap;

use pgdl::analysis::{SegmentOptions, segment};
use pgdl::phantom::{BlendMode, LayerField, LayerRegion, Scene, SceneLayer, Simulation, simulate};
use pgdl::{Device, Grid, Image};
use png::ColorType;

use super::{PLANE_GRID, map_voxels, segment_on_cpu};
use crate::common::command::CliWorkingDirectory;
use crate::common::files::{decode_image, encode_image};

/// Creates balls of `radius` voxels and value 1, on a hexagonal lattice of `pitch` in the plane
/// z = 0 of a grid whose longest side is `extent`.
fn create_lattice(extent: f64, radius: f64, pitch: f64) -> Vec<SceneLayer> {
    let count = (extent / pitch - 0.5) as u16;
    let create_cell = |index: u16| {
        let (column, row) = (f64::from(index % count), f64::from(index / count));
        let [x, y] = [column + 0.5 * (row % 2.0), 0.87 * row].map(|step| (step + 0.52) * pitch);
        SceneLayer {
            centre: [x / extent - 0.5, y / extent - 0.5, 0.0],
            label: index + 1,
            seed: index.into(),
            region: LayerRegion::Ellipsoid { radii: [radius / extent; 3], roughness: 0.0 },
            ..SceneLayer::default()
        }
    };
    (0..count * count).map(create_cell).collect()
}

fn simulate_layers(grid: Grid, layers: Vec<SceneLayer>) -> Simulation {
    simulate(&Device::cpu(), &Scene::new(layers), grid, 0.07, 3).unwrap()
}

/// Computes the F1 score of the objects, which match if their intersection over union exceeds 0.5.
fn compute_f1_score(actual: &Image, expected: &Image) -> f64 {
    let (mut intersections, mut sizes) = (HashMap::new(), [HashMap::new(), HashMap::new()]);
    for (&a, &b) in actual.samples().iter().zip(expected.samples()) {
        let pair = [a as u32, b as u32];
        *intersections.entry(pair).or_insert(0) += 1;
        for side in (0..2).filter(|&side| pair[side] > 0) {
            *sizes[side].entry(pair[side]).or_insert(0) += 1;
        }
    }
    let matches = intersections.iter().filter(|&(&[a, b], &intersection)| {
        a > 0 && b > 0 && 3 * intersection > sizes[0][&a] + sizes[1][&b]
    });
    2.0 * matches.count() as f64 / (sizes[0].len() + sizes[1].len()) as f64
}

#[track_caller]
fn assert_objects_are_found(case: &str, Simulation { noisy, labels, .. }: &Simulation) {
    let score = compute_f1_score(&segment_on_cpu(noisy).labels, labels);
    assert!(score >= 0.97, "{case}: F1 is {score}");
}

#[test]
fn crowded_and_touching_cells_are_separated() {
    for (radius, pitch) in [(2.2, 7.0), (4.0, 9.5), (7.0, 14.0), (16.0, 31.0)] {
        let simulation = simulate_layers(PLANE_GRID, create_lattice(128.0, radius, pitch));
        assert_objects_are_found(&format!("radius {radius}"), &simulation);
    }
}

#[test]
fn cells_are_found_despite_outliers_ramps_texture_and_membranes() {
    let create_cells = || create_lattice(128.0, 8.0, 22.0);
    let mut with_outlier = create_cells();
    with_outlier[12].field = LayerField::Constant { base: 120.0 };
    let mut with_ramp = create_cells();
    let field = LayerField::Wave { base: 0.0, amplitude: 4.0, wavelength: 5.0, phase: 0.0 };
    with_ramp.push(SceneLayer { blend: BlendMode::Add, field, ..SceneLayer::default() });
    let field =
        LayerField::Texture { base: 1.0, amplitude: 0.9, cell: [0.05; 3], octaves: 2, gain: 0.5 };
    let textured = create_cells().into_iter().map(|cell| SceneLayer { field, ..cell }).collect();
    let interiors = create_lattice(128.0, 6.5, 22.0)
        .into_iter()
        .map(|cell| SceneLayer { field: LayerField::Constant { base: 0.05 }, ..cell });
    let membranes = create_cells().into_iter().chain(interiors).collect();
    for (case, layers) in [
        ("outlier", with_outlier),
        ("ramp", with_ramp),
        ("texture", textured),
        ("membranes", membranes),
    ] {
        assert_objects_are_found(case, &simulate_layers(PLANE_GRID, layers));
    }
}

#[test]
fn small_cells_and_an_object_beyond_the_trained_size_are_found_together() {
    let mut layers = create_lattice(320.0, 4.0, 17.0);
    layers.retain(|cell| cell.centre[0].hypot(cell.centre[1]) > 0.35);
    let region = LayerRegion::Ellipsoid { radii: [0.32; 3], roughness: 0.0 };
    layers.push(SceneLayer { label: 1000, region, ..SceneLayer::default() });
    let simulation = simulate_layers(Grid::plane(320, 320), layers);
    let segmentation = segment_on_cpu(&simulation.noisy);
    assert!(compute_f1_score(&segmentation.labels, &simulation.labels) >= 0.97);
    assert!((segmentation.objects[0].radius - 102.4).abs() < 1.0, "{:?}", segmentation.objects[0]);
}

#[test]
fn balls_in_thick_slices_are_whole() {
    // The 3D network segments the first volume, and the 2D network the slices of the second.
    for (thickness, radius) in [(4.0, 10.0), (8.0, 13.0)] {
        let grid = Grid::volume(80, 80, 10);
        let layers = create_lattice(80.0, radius, 30.0);
        let scene = Scene { voxel_size: [1.0, 1.0, thickness], ..Scene::new(layers) };
        let simulation = simulate(&Device::cpu(), &scene, grid, 0.07, 3).unwrap();
        let mut nifti_bytes = encode_image("a.nii", &simulation.noisy).unwrap();
        // Overwrite `srow_z[2]`.
        nifti_bytes[320..324].copy_from_slice(&(thickness as f32).to_le_bytes());
        let segmentation = segment_on_cpu(&decode_image("a.nii", &nifti_bytes).unwrap());
        assert_eq!(compute_f1_score(&segmentation.labels, &simulation.labels), 1.0, "{thickness}");
        for object in segmentation.objects {
            assert!((object.radius / radius - 1.0).abs() < 0.1, "{object:?}");
        }
    }
}

#[test]
fn diameter_sets_the_scale_and_min_size_drops_small_objects() {
    let mut layers = create_lattice(200.0, 30.0, 75.0);
    layers[0].region = LayerRegion::Ellipsoid { radii: [0.06; 3], roughness: 0.0 };
    let Simulation { noisy, labels, .. } = simulate_layers(Grid::plane(200, 200), layers);
    let mut options = SegmentOptions::default();
    options.diameter = Some(64.0);
    let segmentation = segment(&Device::cpu(), &noisy, &options).unwrap();
    assert_eq!((segmentation.shrink[0], compute_f1_score(&segmentation.labels, &labels)), (3, 1.0));
    options.min_size = Some(1000);
    assert_eq!(segment(&Device::cpu(), &noisy, &options).unwrap().objects.len(), 3);
    options.diameter = Some(0.01);
    let error = segment(&Device::cpu(), &noisy, &options).unwrap_err();
    assert!(error.to_string().contains("voxel size"), "{error}");
}

#[test]
fn color_image_gives_one_label_image_and_is_measured_in_every_channel() {
    let directory = CliWorkingDirectory::new();
    let cells = simulate_layers(PLANE_GRID, create_lattice(128.0, 8.0, 25.0)).noisy;
    // The blue channel shows only the cells of the upper half.
    let upper_cells = map_voxels(&cells, |[_, y, _], value| if y < 46 { value } else { 0.0 });
    let pixels = cells.samples().iter().zip(upper_cells.samples());
    let bytes = pixels
        .flat_map(|(all, upper)| [220.0 - 100.0 * all, 180.0 - 120.0 * all, 200.0 - 50.0 * upper]);
    let file = std::fs::File::create(directory.resolve_path("stain.png")).unwrap();
    let mut encoder = png::Encoder::new(file, 128, 128);
    encoder.set_color(ColorType::Rgb);
    let bytes: Vec<u8> = bytes.map(|value| value as u8).collect();
    encoder.write_header().unwrap().write_image_data(&bytes).unwrap();

    let summary = directory.run_json_command("segment stain.png -o all.png --report a.html");
    assert_eq!(summary["objects"].as_array().unwrap().len(), 16);
    assert_eq!(directory.run_json_command("info all.png")["shape"], serde_json::json!([128, 128]));
    let summary = directory.run_json_command("segment stain.png -o blue.png --channel 2");
    assert_eq!(summary["objects"].as_array().unwrap().len(), 8);
    for (channel, expected) in [-100.0, -120.0, -50.0].into_iter().enumerate() {
        let contrast = summary["objects"][0]["channels"][channel]["contrast"].as_f64().unwrap();
        assert!((contrast / expected - 1.0).abs() < 0.08, "channel {channel}: {contrast}");
    }
    directory.assert_command_fails(
        "segment stain.png -o c.png --channel 3",
        1,
        &["channel count is 3"],
    );
}
