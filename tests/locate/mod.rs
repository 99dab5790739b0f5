//! Tests of activation detection, on synthetic images with known ground truth.

mod maps;
mod spots;

use crate::common::files::{decode_image, encode_image};
use crate::common::open_gpu_device;
use glam::{DMat4, DQuat, DVec3};
use pgdl::analysis::{
    BackgroundModel, Detection, FrameDetections, InputKind, LocateOptions, ResultTable, locate,
    render_activation_report,
};
use pgdl::phantom::{Scenario, simulate};
use pgdl::{Device, Grid, Image};
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;

const VOLUME_GRID: Grid = Grid::volume(40, 36, 32);
const CENTER: DVec3 = DVec3::new(19.3, 17.6, 15.2);

fn compute_rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

/// Generates Gaussian noise of sigma 1. Each smoothing pass applies a circular two-tap box filter
/// along every axis.
fn generate_noise(grid: Grid, seed: u64, smoothing_pass_count: usize) -> Vec<f64> {
    let mut rng = Pcg64::seed_from_u64(seed);
    let mut values: Vec<f64> =
        (0..grid.voxel_count()).map(|_| rng.sample(StandardNormal)).collect();
    for stride in grid.strides()[..grid.dimension_count()].repeat(smoothing_pass_count) {
        values = (0..values.len())
            .map(|index| values[index] + values[(index + stride) % values.len()])
            .collect();
    }
    let rms = compute_rms(&values);
    values.iter().map(|value| value / rms).collect()
}

/// Evaluates an isotropic Gaussian with a peak of 1 and a standard deviation of `width`.
fn evaluate_gaussian(point: DVec3, center: DVec3, width: f64) -> f64 {
    (-0.5 * point.distance_squared(center) / (width * width)).exp()
}

/// Samples `compute_signal` at each voxel position, and adds `noise`.
fn build_image(grid: Grid, noise: Vec<f64>, compute_signal: impl Fn(DVec3) -> f64) -> Image {
    let points = grid.iter_positions().map(|position| position.map(|index| index as f64).into());
    let samples = points.zip(noise).map(|(point, noise)| (compute_signal(point) + noise) as f32);
    Image::new(grid, samples.collect()).unwrap()
}

fn build_noise_free_image(grid: Grid, compute_signal: impl Fn(DVec3) -> f64) -> Image {
    build_image(grid, vec![0.0; grid.voxel_count()], compute_signal)
}

fn locate_on_cpu(image: &Image) -> FrameDetections {
    locate(&Device::cpu(), image, &LocateOptions::default()).unwrap().remove(0)
}

/// Computes the error of each coordinate of `detection` from [`CENTER`], in standard errors.
fn compute_position_z_scores(detection: &Detection) -> [f64; 3] {
    let standard_errors = DVec3::from(detection.fit.unwrap().position_error);
    ((DVec3::from(detection.position) - CENTER) / standard_errors).to_array()
}

/// Asserts that each fitted parameter is within four standard errors of its expected value, that
/// the position's standard errors are small, and that the reduced chi-square is close to 1.
#[track_caller]
fn assert_gaussian_fit(detection: &Detection, center: DVec3, amplitude: f64, width: f64) {
    let fit = detection.fit.expect("expected a Gaussian fit");
    let standard_errors = DVec3::from(fit.position_error);
    let position_error = (DVec3::from(detection.position) - center).abs();
    assert!(position_error.cmple(4.0 * standard_errors).all(), "{detection:?}");
    assert!((detection.amplitude - amplitude).abs() < 4.0 * fit.amplitude_error, "{detection:?}");
    assert!((fit.width - width).abs() < 4.0 * fit.width_error, "{detection:?}");
    assert!(standard_errors.max_element() < 0.15 * width, "{detection:?}");
    assert!((0.7..1.3).contains(&fit.chi_square), "{detection:?}");
}

#[test]
fn position_error_attains_cramer_rao_bound_and_standard_errors_are_calibrated() {
    let trial_count = 40;
    let (mut mean_squared_error, mut z_scores) = (0.0, Vec::new());
    for seed in 0..trial_count {
        let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, seed, 0), |point| {
            2.5 * evaluate_gaussian(point, CENTER, 2.5) + 0.1 * point.x
        });
        let strongest = &locate_on_cpu(&image).detections[0];
        mean_squared_error +=
            DVec3::from(strongest.position).distance_squared(CENTER) / trial_count as f64;
        z_scores.extend(compute_position_z_scores(strongest));
    }
    let bound = 6.0 / (2.5 * 2.5 * std::f64::consts::PI.powf(1.5) * 2.5);
    assert!((mean_squared_error / bound).sqrt() < 1.15, "MSE {mean_squared_error}, bound {bound}");
    let z_score_rms = compute_rms(&z_scores);
    assert!((0.85..1.15).contains(&z_score_rms), "{z_score_rms}");
}

#[test]
fn standard_errors_are_calibrated_for_correlated_noise() {
    let mut z_scores = Vec::new();
    for seed in 0..30 {
        let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, seed, 5), |point| {
            9.0 * evaluate_gaussian(point, CENTER, 3.0)
        });
        z_scores.extend(compute_position_z_scores(&locate_on_cpu(&image).detections[0]));
    }
    let z_score_rms = compute_rms(&z_scores);
    assert!((0.8..1.25).contains(&z_score_rms), "{z_score_rms}");
}

#[test]
fn false_positive_rate_is_low_on_pure_noise() {
    for grid in [VOLUME_GRID, Grid::plane(150, 120)] {
        for smoothing_pass_count in [0, 8] {
            let false_positives = (0..40).filter(|&seed| {
                let image =
                    build_image(grid, generate_noise(grid, seed, smoothing_pass_count), |_| 7.0);
                !locate_on_cpu(&image).detections.is_empty()
            });
            assert!(
                false_positives.count() <= 3,
                "{grid}, {smoothing_pass_count} smoothing passes"
            );
        }
    }
    assert!(locate_on_cpu(&build_noise_free_image(VOLUME_GRID, |_| 3.0)).detections.is_empty());
}

#[test]
fn overlapping_and_negative_activations_are_resolved() {
    let neighbor_center = CENTER + DVec3::new(4.0, 3.0, 1.0);
    let negative_center = DVec3::new(8.0, 9.5, 22.0);
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 1, 0), |point| {
        8.0 * evaluate_gaussian(point, CENTER, 2.3)
            + 6.0 * evaluate_gaussian(point, neighbor_center, 2.0)
            - 4.0 * evaluate_gaussian(point, negative_center, 1.8)
    });
    let detections = locate_on_cpu(&image).detections;
    assert_eq!(detections.len(), 3, "{detections:?}");
    assert_gaussian_fit(&detections[0], CENTER, 8.0, 2.3);
    assert_gaussian_fit(&detections[1], neighbor_center, 6.0, 2.0);
    assert_gaussian_fit(&detections[2], negative_center, -4.0, 1.8);
}

#[test]
fn elongated_activation_is_a_single_detection() {
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 1, 0), |point| {
        10.0 * evaluate_gaussian((point - CENTER) / DVec3::new(4.0, 2.0, 2.0), DVec3::ZERO, 1.0)
    });
    let detections = locate_on_cpu(&image).detections;
    let [detection] = &detections[..] else { panic!("expected 1 detection, got {detections:?}") };
    assert_gaussian_fit(detection, CENTER, 10.0, 16f64.cbrt());
    assert!((detection.fit.unwrap().elongation - 2.0).abs() < 0.1);
}

#[test]
fn positions_and_widths_are_in_world_units_on_an_oblique_grid() {
    let rotation = DQuat::from_scaled_axis(DVec3::new(0.3, -0.5, 0.2));
    let affine = DMat4::from_scale_rotation_translation(
        DVec3::new(-1.5, 2.0, 3.0),
        rotation,
        DVec3::new(40.0, -7.0, 12.0),
    );
    let world_center = affine.transform_point3(CENTER);
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 2, 0), |point| {
        6.0 * evaluate_gaussian(affine.transform_point3(point), world_center, 5.0)
    });
    // Overwrite `srow_x`, `srow_y` and `srow_z` with the affine.
    let mut nifti_bytes = encode_image("a.nii", &image).unwrap();
    let affine_rows = affine.transpose().to_cols_array().map(|value| value as f32);
    nifti_bytes[280..328].copy_from_slice(bytemuck::cast_slice(&affine_rows[..12]));
    let detections = locate_on_cpu(&decode_image("a.nii", &nifti_bytes).unwrap()).detections;
    let [detection] = &detections[..] else { panic!("expected 1 detection, got {detections:?}") };
    assert_gaussian_fit(detection, world_center, 6.0, 5.0);
    assert!(DVec3::from(detection.voxel).distance(CENTER) < 0.4);
    assert_eq!(detection.fit.unwrap().elongation, 1.0);
}

#[test]
fn masked_and_nan_voxels_are_ignored_in_2d() {
    let grid = Grid::plane(90, 70);
    let centers = [DVec3::new(30.4, 22.7, 0.0), DVec3::new(70.0, 50.0, 0.0)];
    let compute_signal = |point: DVec3| match (point.x as usize * 7 + point.y as usize * 3) % 10 {
        0 => f64::NAN,
        _ => centers.iter().map(|&center| 7.0 * evaluate_gaussian(point, center, 3.0)).sum(),
    };
    let image = build_image(grid, generate_noise(grid, 3, 0), compute_signal);
    let mut options = LocateOptions::default();
    options.mask = Some(build_noise_free_image(grid, |point| (point.x < 55.0).into()));
    let frames = locate(&Device::cpu(), &image, &options).unwrap();
    assert_eq!(frames[0].detections.len(), 1);
    assert_gaussian_fit(&frames[0].detections[0], centers[0], 7.0, 3.0);
}

#[test]
fn frame_without_valid_voxels_is_skipped_in_a_series() {
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 3, 0), |point| {
        8.0 * evaluate_gaussian(point, CENTER, 2.0)
    });
    // Append a frame of NaN, and set `dim[0]` and `dim[4]` to match.
    let mut nifti_bytes = encode_image("a.nii", &image).unwrap();
    nifti_bytes.extend(f32::NAN.to_ne_bytes().repeat(VOLUME_GRID.voxel_count()));
    nifti_bytes[40..42].copy_from_slice(&4i16.to_ne_bytes());
    nifti_bytes[48..50].copy_from_slice(&2i16.to_ne_bytes());
    let series = decode_image("a.nii", &nifti_bytes).unwrap();
    for kind in [InputKind::Image, InputKind::Map] {
        let mut options = LocateOptions::default();
        options.kind = kind;
        let frames = locate(&Device::cpu(), &series, &options).unwrap();
        let [valid, skipped] = &frames[..] else { panic!("expected 2 frames, got {frames:?}") };
        assert!(CENTER.distance(valid.detections[0].position.into()) < 2.0, "{valid:?}");
        assert!(skipped.detections.is_empty() && skipped.sigma.is_nan(), "{skipped:?}");
        assert!(render_activation_report(&frames, &series).contains("too few valid voxels"));
    }
}

#[test]
fn box_is_reported_as_non_gaussian_with_its_volume() {
    let box_center = DVec3::new(20.0, 18.0, 15.0);
    let is_inside =
        |point: DVec3| (point - box_center).abs().cmple(DVec3::new(5.0, 4.0, 3.0)).all();
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 4, 0), |point| {
        6.0 * f64::from(is_inside(point))
    });
    let frame = locate_on_cpu(&image);
    let [region] = &frame.detections[..] else { panic!("expected 1 detection, got {frame:?}") };
    assert!(region.fit.is_none() && is_inside(region.position.into()), "{region:?}");
    assert!(DVec3::from(region.centre_of_mass).distance(box_center) < 0.3);
    assert!((0.75..1.05).contains(&(region.volume / (11.0 * 9.0 * 7.0))), "{region:?}");
    let table = ResultTable::from_activations(&[frame]);
    assert_eq!(table.rows[0].len(), table.column_names.len());
    assert!(table.to_tsv().contains("\tnot-gaussian\t"));
}

#[test]
fn z_score_map_with_widespread_signal_uses_zero_background() {
    let image = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 5, 6), |point| {
        2.0 * (point.x / 5.0).sin() - 0.8 - 9.0 * evaluate_gaussian(point, CENTER, 2.5)
    });
    let frame = locate_on_cpu(&image);
    assert_eq!(frame.background, BackgroundModel::Zero);
    assert!(frame.sigma < 1.2, "{frame:?}");
    assert!(DVec3::from(frame.detections[0].position).distance(CENTER) < 1.5, "{frame:?}");
}

#[test]
fn brain_phantom_yields_only_its_activations_on_cpu_and_gpu() {
    let grid = Scenario::Brain.get_default_grid();
    let scene = Scenario::Brain.scene(grid, 1004);
    let image = simulate(&Device::cpu(), &scene, grid, 0.05, 1004).unwrap().noisy;
    for device in [Device::cpu(), open_gpu_device()] {
        let frame = locate(&device, &image, &LocateOptions::default()).unwrap().remove(0);
        assert_eq!((frame.background, frame.detections.len()), (BackgroundModel::Anatomy, 2));
        for expected in scene.activations(grid) {
            let is_match = |detection: &Detection| {
                DVec3::from(detection.position).distance(expected.centre.into()) < 0.6
            };
            assert!(frame.detections.iter().any(is_match), "expected {expected:?} in {frame:?}");
        }
    }
}

#[test]
fn noise_free_activation_is_detected_once_on_constant_and_linear_backgrounds() {
    let backgrounds: [fn(DVec3) -> f64; 3] = [|_| 0.0, |_| 100.0, |point| 0.01 * point.x];
    for (grid, center) in [(VOLUME_GRID, CENTER), (Grid::plane(96, 80), CENTER.with_z(0.0))] {
        for compute_background in backgrounds {
            let image = build_noise_free_image(grid, |point| {
                evaluate_gaussian(point, center, 2.5) + compute_background(point)
            });
            let detections = locate_on_cpu(&image).detections;
            assert_eq!(detections.len(), 1, "{detections:?}");
            assert!(DVec3::from(detections[0].position).distance(center) < 1e-3, "{detections:?}");
        }
    }
}

#[test]
fn hot_voxel_causes_no_false_positive_or_false_negative() {
    let mut noise = generate_noise(VOLUME_GRID, 3, 0);
    noise[VOLUME_GRID.linear_index([5, 6, 7])] = 1e9;
    let image =
        build_image(VOLUME_GRID, noise, |point| 5.0 * evaluate_gaussian(point, CENTER, 2.0));
    let detections = locate_on_cpu(&image).detections;
    assert_eq!(detections.len(), 1, "{detections:?}");
    assert_gaussian_fit(&detections[0], CENTER, 5.0, 2.0);
}
