//! Compares the position error of [`locate()`] with two baselines and the Cramér-Rao bound.

use std::f64::consts::PI;

use glam::DVec3;
use pgdl_core::to_dvec3;
use serde::Serialize;

use super::NOISE_SIGMA;
use super::evaluator::FIRST_TEST_SEED;
use crate::analysis::locate;
use crate::filter::{apply_separable_filter, build_gaussian_kernel};
use crate::instrument::Degradation;
use crate::phantom::{Activation, BlendMode, LayerField, Scenario, Scene, SceneLayer, Simulator};
use crate::random::SeededRng;
use crate::{Denoiser, Device, Grid, Image, Result};

/// The edge length of the cubic test volume, in voxels.
const VOLUME_SIZE: usize = 40;
const VOLUME_GRID: Grid = Grid::volume(VOLUME_SIZE, VOLUME_SIZE, VOLUME_SIZE);
/// The range of an activation's width, the standard deviation of its Gaussian, in voxels.
const ACTIVATION_WIDTH_RANGE: [f64; 2] = [2.0, 3.5];
/// The range of the distance between the activations of a pair, in widths.
const PAIR_SEPARATION_RANGE: [f64; 2] = [2.0, 3.0];
/// The maximum distance from the true center to a matching detection or to a baseline's peak.
const SEARCH_RADIUS_IN_WIDTHS: f64 = 1.5;
/// The standard deviation, in voxels, of the Gaussian filter that produces the smooth noise.
const NOISE_BLUR_SIGMA: f64 = 1.5;
/// The half-width of a 95% normal confidence interval, in standard errors.
const Z_95: f64 = 1.959_964;

/// The localization scores of one test case. Each RMSE is a distance from the true center, in
/// voxels, over the detected activations.
#[derive(Clone, Debug, Serialize)]
pub struct LocalizationScores {
    /// A description of the simulated activations.
    pub case: String,
    /// The number of simulated activations.
    #[serde(rename = "activations")]
    pub activation_count: usize,
    /// The number of activations without a fitted Gaussian within the search radius.
    #[serde(rename = "missed")]
    pub false_negative_count: usize,
    /// The number of detections without an activation within the search radius.
    #[serde(rename = "spurious")]
    pub false_positive_count: usize,
    /// The RMSE of [`locate()`].
    #[serde(rename = "error")]
    pub rmse: f64,
    /// The Cramér-Rao lower bound on the RMSE, for an isolated activation on a known background.
    #[serde(rename = "bound")]
    pub cramer_rao_bound: f64,
    /// The RMSE of the peak voxel after denoising with the `general` network, which has no physics
    /// constraints.
    #[serde(rename = "network_peak")]
    pub network_peak_rmse: f64,
    /// The RMSE of the centroid above half maximum, after Gaussian smoothing with the true width.
    #[serde(rename = "smoothed_centroid")]
    pub smoothed_centroid_rmse: f64,
    /// The fraction of the coordinates whose 95% confidence interval contains the true value.
    pub coverage: f64,
}

/// The fractions of noise-only volumes in which [`locate()`] reports at least one detection.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FalseAlarmRates {
    /// The number of volumes per noise type.
    #[serde(rename = "volumes")]
    pub volume_count: usize,
    /// The rate for white noise.
    #[serde(rename = "white")]
    pub white_noise_rate: f64,
    /// The rate for Gaussian-filtered noise.
    #[serde(rename = "smooth")]
    pub smooth_noise_rate: f64,
}

/// Scores each test case on `scene_count` scenes. The last case is the brain phantom, with half as
/// many scenes.
pub fn evaluate_cases(device: &Device, scene_count: usize) -> Result<Vec<LocalizationScores>> {
    let evaluate_cube_case = |case, peak_snr: f64, activation_count| {
        evaluate_case(device, case, VOLUME_GRID, scene_count, |seed| {
            sample_activation_scene(peak_snr * NOISE_SIGMA, activation_count, seed)
        })
    };
    let (brain_grid, brain_count) = (Scenario::Brain.get_default_grid(), scene_count.div_ceil(2));
    Ok(vec![
        evaluate_cube_case("One of 2.5 sigma, on a slope", 2.5, 1)?,
        evaluate_cube_case("One of 5 sigma, on a slope", 5.0, 1)?,
        evaluate_cube_case("Overlapping pairs of 5 sigma", 5.0, 2)?,
        evaluate_case(device, "The brain's, of 4 to 8 sigma", brain_grid, brain_count, |seed| {
            Scenario::Brain.scene(brain_grid, seed)
        })?,
    ])
}

/// Samples a scene with `activation_count` collinear Gaussians of peak `amplitude`, near the center
/// of a background with a random gradient.
fn sample_activation_scene(amplitude: f64, activation_count: usize, seed: u64) -> Scene {
    let mut rng = SeededRng::new(seed, 0);
    let voxel_size = 1.0 / VOLUME_SIZE as f64;
    let background_field = LayerField::Wave {
        base: 0.3,
        amplitude: rng.sample_uniform(0.0, 0.3),
        wavelength: 8.0,
        phase: 0.0,
    };
    let mut layers = vec![SceneLayer {
        rotation: rng.sample_rotation(3),
        field: background_field,
        ..SceneLayer::default()
    }];
    let width =
        rng.sample_uniform(ACTIVATION_WIDTH_RANGE[0], ACTIVATION_WIDTH_RANGE[1]) * voxel_size;
    let midpoint = DVec3::from([(); 3].map(|()| rng.sample_uniform(-0.05, 0.05)));
    let separation = DVec3::from([(); 3].map(|()| rng.sample_normal())).normalize()
        * width
        * rng.sample_uniform(PAIR_SEPARATION_RANGE[0], PAIR_SEPARATION_RANGE[1]);
    let first_center = midpoint - separation * (activation_count - 1) as f64 / 2.0;
    let field = LayerField::Gaussian { base: 0.0, amplitude, width: [width; 3] };
    layers.extend((0..activation_count).map(|index| SceneLayer {
        centre: (first_center + separation * index as f64).into(),
        blend: BlendMode::Add,
        field,
        ..SceneLayer::default()
    }));
    Scene::new(layers)
}

/// Scores [`locate()`] and both baselines on `scene_count` scenes, which `sample_scene` generates
/// from a seed. `case` is the description of the result.
fn evaluate_case(
    device: &Device,
    case: &str,
    grid: Grid,
    scene_count: usize,
    sample_scene: impl Fn(u64) -> Scene,
) -> Result<LocalizationScores> {
    let mut simulator = Simulator::new(device, grid, Degradation::default());
    let mut denoiser = Denoiser::new(device, Default::default());
    let mut squared_error_sums = [0.0; 4];
    let [mut activation_count, mut matched_count, mut false_positive_count] = [0; 3];
    let mut covered_coordinate_count = 0;
    for seed in (FIRST_TEST_SEED..).take(scene_count) {
        let scene = sample_scene(seed);
        let activations = scene.activations(grid);
        let noisy = simulator.simulate(&scene, NOISE_SIGMA, seed)?.noisy;
        // The baselines use the true background and search only near the true center.
        let background_layers = scene.layers.iter().filter(|layer| !layer.is_activation());
        let background_scene = Scene::new(background_layers.cloned().collect());
        let background = simulator.simulate(&background_scene, 0.0, 0)?.clean;
        let subtract_background = |image: &Image| {
            image.samples().iter().zip(background.samples()).map(|(a, b)| a - b).collect::<Vec<_>>()
        };
        let noisy_signal = subtract_background(&noisy);
        let denoised_signal = subtract_background(&denoiser.denoise(&noisy)?.image);
        let mut detections = locate(device, &noisy, &Default::default())?.remove(0).detections;
        false_positive_count += detections
            .iter()
            .map(|detection| DVec3::from(detection.position))
            .filter(|&point| {
                !activations.iter().any(|activation| is_within_search_radius(activation, point))
            })
            .count();
        activation_count += activations.len();
        detections.retain(|detection| detection.fit.is_some());
        for activation in &activations {
            let is_in_voronoi_cell = |point: DVec3| {
                let distance = compute_distance(activation, point);
                activations.iter().all(|other| compute_distance(other, point) >= distance)
            };
            let best_match = detections
                .iter()
                .filter(|detection| {
                    let point = detection.position.into();
                    is_within_search_radius(activation, point) && is_in_voronoi_cell(point)
                })
                .max_by(|a, b| a.score.total_cmp(&b.score));
            let Some(detection) = best_match else { continue };
            let standard_errors = detection.fit.map_or([0.0; 3], |fit| fit.position_error);
            covered_coordinate_count += (0..3)
                .filter(|&axis| {
                    let error = (detection.position[axis] - activation.centre[axis]).abs();
                    error <= Z_95 * standard_errors[axis]
                })
                .count();
            // Each voxel within 3 widths is assigned to its nearest activation.
            let region_indices: Vec<usize> = (0..grid.voxel_count())
                .filter(|&index| {
                    let point = to_dvec3(grid.unravel_index(index));
                    compute_distance(activation, point) < 3.0 * activation.width[0]
                        && is_in_voronoi_cell(point)
                })
                .collect();
            let variance_bound = 6.0 * (NOISE_SIGMA / activation.amplitude).powi(2)
                / (PI.powf(1.5) * activation.width[0]);
            let estimates = [
                detection.position.into(),
                find_peak(&denoised_signal, grid, activation, &region_indices).0,
                compute_smoothed_centroid(&noisy_signal, grid, activation, &region_indices),
            ];
            let [fit_squared_error, peak_squared_error, centroid_squared_error] =
                estimates.map(|estimate| compute_distance(activation, estimate).powi(2));
            squared_error_sums
                .iter_mut()
                .zip([
                    fit_squared_error,
                    variance_bound,
                    peak_squared_error,
                    centroid_squared_error,
                ])
                .for_each(|(sum, squared_error)| *sum += squared_error);
            matched_count += 1;
        }
    }
    let [rmse, cramer_rao_bound, network_peak_rmse, smoothed_centroid_rmse] =
        squared_error_sums.map(|sum| (sum / matched_count.max(1) as f64).sqrt());
    Ok(LocalizationScores {
        case: case.into(),
        activation_count,
        false_negative_count: activation_count - matched_count,
        false_positive_count,
        rmse,
        cramer_rao_bound,
        network_peak_rmse,
        smoothed_centroid_rmse,
        coverage: covered_coordinate_count as f64 / (3 * matched_count.max(1)) as f64,
    })
}

/// Computes the distance, in voxels, from `point` to the center of `activation`.
fn compute_distance(activation: &Activation, point: DVec3) -> f64 {
    point.distance(activation.centre.into())
}

fn is_within_search_radius(activation: &Activation, point: DVec3) -> bool {
    compute_distance(activation, point) < SEARCH_RADIUS_IN_WIDTHS * activation.width[0]
}

/// Returns the position and value of the maximum of `values`, over the voxels of `region_indices`
/// within the search radius of `activation`.
fn find_peak(
    values: &[f32],
    grid: Grid,
    activation: &Activation,
    region_indices: &[usize],
) -> (DVec3, f32) {
    region_indices
        .iter()
        .map(|&index| (to_dvec3(grid.unravel_index(index)), values[index]))
        .filter(|&(point, _)| is_within_search_radius(activation, point))
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap_or((activation.centre.into(), 0.0))
}

/// Smooths `values` with a Gaussian of the width of `activation`, and computes the centroid of the
/// excess over half maximum in the voxels of `region_indices`.
fn compute_smoothed_centroid(
    values: &[f32],
    grid: Grid,
    activation: &Activation,
    region_indices: &[usize],
) -> DVec3 {
    let (smoothed, _) =
        apply_separable_filter(values, grid, &activation.width.map(build_gaussian_kernel), [1; 3]);
    let half_maximum = find_peak(&smoothed, grid, activation, region_indices).1 / 2.0;
    let (mut first_moment, mut total_weight) = (DVec3::ZERO, 1e-30);
    for &index in region_indices {
        let weight = f64::from(smoothed[index] - half_maximum).max(0.0);
        first_moment += to_dvec3(grid.unravel_index(index)) * weight;
        total_weight += weight;
    }
    first_moment / total_weight
}

/// Runs [`locate()`] on `volume_count` volumes of white noise and on their smoothed versions.
pub fn measure_false_alarm_rates(device: &Device, volume_count: usize) -> Result<FalseAlarmRates> {
    let kernel = build_gaussian_kernel(NOISE_BLUR_SIGMA);
    // Filtering a padded volume and cropping it keeps the noise variance constant up to the edges.
    let padding = kernel.len() / 2;
    let padded_grid = Grid::from([VOLUME_SIZE + 2 * padding; 3]);
    let mut alarm_counts = [0.0; 2];
    for seed in (FIRST_TEST_SEED..).take(volume_count) {
        let mut rng = SeededRng::new(seed, 0);
        let white_noise: Vec<f32> =
            (0..padded_grid.voxel_count()).map(|_| rng.sample_normal() as f32).collect();
        let kernels = [(); 3].map(|()| kernel.clone());
        let (smooth_noise, _) = apply_separable_filter(&white_noise, padded_grid, &kernels, [1; 3]);
        for (alarm_count, noise) in alarm_counts.iter_mut().zip([white_noise, smooth_noise]) {
            let cropped_samples = VOLUME_GRID.iter_positions().map(|position| {
                noise[padded_grid.linear_index(position.map(|coordinate| coordinate + padding))]
            });
            let image = Image::new(VOLUME_GRID, cropped_samples.collect())?;
            let frame_results = locate(device, &image, &Default::default())?;
            *alarm_count += f64::from(!frame_results[0].detections.is_empty());
        }
    }
    let [white_noise_rate, smooth_noise_rate] =
        alarm_counts.map(|alarm_count| alarm_count / volume_count as f64);
    Ok(FalseAlarmRates { volume_count, white_noise_rate, smooth_noise_rate })
}
