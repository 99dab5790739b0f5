//! Noise estimation on invalid voxels, unusual sizes, and signal that resembles noise.

use std::assert_matches;

use pgdl::denoise::estimate_sigma;
use pgdl::error::DenoiseError;
use pgdl::instrument::Degradation;
use pgdl::noise::{NoiseDistribution, NoiseKind};
use pgdl::phantom::{
    BlendMode, LayerField, LayerRegion, Scenario, Scene, SceneLayer, Simulation, add_gaussian_noise,
};
use pgdl::{Error, Grid, Image};

use super::{
    GRIDS, SIGMA, assert_close, compute_sum, denoise_image, hash_to_unit_interval,
    measure_error_ratio, simulate_brain, simulate_scene, try_denoise_image,
};
use crate::common::compute_rms_error;

#[test]
fn noise_free_textured_images_are_nearly_unchanged() {
    for (grid, seed) in GRIDS.into_iter().flat_map(|grid| (0..6).map(move |seed| (grid, seed))) {
        let clean =
            simulate_scene(&Scenario::Paper.scene(grid, seed), grid, Degradation::default(), 0.0)
                .clean;
        let (denoised, noise) = denoise_image(&clean, NoiseKind::Auto);
        assert!(
            compute_rms_error(&denoised, clean.samples()) < 1e-3,
            "{noise} in scene {seed} on {grid}"
        );
    }
}

#[test]
fn invalid_voxels_are_preserved_for_every_noise_kind_and_scale() {
    let correlated = Degradation { correlation: 0.7, ..Degradation::default() };
    for degradation in [
        correlated,
        Degradation { rician: true, ..correlated },
        Degradation { gain: 0.01, ..Degradation::default() },
    ] {
        let Simulation { clean, noisy, .. } = simulate_brain(GRIDS[0], degradation, SIGMA);
        let denoise_with_invalid_voxels = |scale: f32| {
            let corrupt_value = |(index, value): (usize, &f32)| match index % 4999 {
                0 => f32::NAN,
                1 => f32::NEG_INFINITY,
                2 => 1e6 * scale,
                _ => value * scale,
            };
            let image = noisy
                .with_samples(noisy.samples().iter().enumerate().map(corrupt_value).collect())
                .unwrap();
            let voxels = denoise_image(&image, NoiseKind::Auto)
                .0
                .into_iter()
                .zip(image.samples())
                .enumerate();
            let check_and_unscale = |(index, (output, input)): (usize, (f32, &f32))| {
                let is_valid = index % 4999 > 2;
                assert!(is_valid || output.to_bits() == input.to_bits());
                if is_valid { output / scale } else { clean.samples()[index] }
            };
            voxels.map(check_and_unscale).collect::<Vec<f32>>()
        };
        let baseline_error =
            compute_rms_error(&denoise_image(&noisy, NoiseKind::Auto).0, clean.samples());
        let unscaled = denoise_with_invalid_voxels(1.0);
        assert!(
            compute_rms_error(&unscaled, clean.samples()) < 1.15 * baseline_error,
            "{degradation:?}"
        );
        for scale in [1e-20, 1e20] {
            assert!(
                compute_rms_error(&denoise_with_invalid_voxels(scale), &unscaled) < 0.05 * SIGMA,
                "{degradation:?} at scale {scale}"
            );
        }
    }
}

#[test]
fn denoise_rejects_inconsistent_noise_kind() {
    let noisy = simulate_brain(Grid::plane(64, 64), Degradation::default(), SIGMA).noisy;
    assert_matches!(
        try_denoise_image(&noisy, NoiseKind::Rician, None).unwrap_err(),
        Error::Denoise(DenoiseError::NegativeMagnitudes { .. })
    );
    assert_matches!(
        try_denoise_image(&noisy, NoiseKind::Poisson, Some(0.1)).unwrap_err(),
        Error::Denoise(DenoiseError::SigmaWithPoissonNoise)
    );
}

#[test]
fn small_and_degenerate_images_give_bounded_output() {
    let patterns: [fn(usize, f32) -> f32; 5] = [
        |_, value| value,
        |_, value| value.abs(),
        |_, value| (value * 3.0).round().max(0.0),
        |index, value| value * (index % 7) as f32,
        |index, _| (index % 2) as f32,
    ];
    for size in ["3x3", "9x1", "8x8", "17x33", "70x64", "300x4", "8x8x8", "2x40x40", "21x20x22"] {
        let degradation = Degradation { correlation: 0.8, ..Degradation::default() };
        let noisy = simulate_brain(size.parse().unwrap(), degradation, 0.1).noisy;
        for (pattern_index, apply_pattern) in patterns.iter().enumerate() {
            let values = noisy
                .samples()
                .iter()
                .enumerate()
                .map(|(index, &value)| apply_pattern(index, value));
            let image = noisy.with_samples(values.collect()).unwrap();
            for kind in [NoiseKind::Auto, NoiseKind::Rician, NoiseKind::Poisson] {
                match try_denoise_image(&image, kind, None) {
                    Ok(denoised) => assert!(
                        denoised.image.samples().iter().all(|value| value.abs() < 10.0),
                        "size {size}, pattern {pattern_index}, {kind:?}"
                    ),
                    Err(error) => assert_matches!(
                        error,
                        Error::Denoise(
                            DenoiseError::TooFewValidBlocks { .. }
                                | DenoiseError::NegativeMagnitudes { .. }
                        ),
                        "size {size}, pattern {pattern_index}, {kind:?}"
                    ),
                }
            }
        }
    }
}

#[test]
fn dense_spots_are_not_removed_as_correlated_noise() {
    let grid = Grid::plane(200, 200);
    let create_spot = |index| SceneLayer {
        centre: [hash_to_unit_interval(index, 1) - 0.5, hash_to_unit_interval(index, 2) - 0.5, 0.0],
        blend: BlendMode::Add,
        field: LayerField::Gaussian {
            base: 0.0,
            amplitude: 0.5 + 0.5 * hash_to_unit_interval(index, 3),
            width: [1.5 / 200.0; 3],
        },
        ..SceneLayer::default()
    };
    let background =
        SceneLayer { field: LayerField::Constant { base: 0.02 }, ..SceneLayer::default() };
    for spot_count in [450, 700, 1000] {
        let scene = Scene::new(
            [background.clone()].into_iter().chain((0..spot_count).map(create_spot)).collect(),
        );
        let simulation =
            simulate_scene(&scene, grid, Degradation { gain: 1e-3, ..Degradation::default() }, 0.0);
        let (error_ratio, noise) = measure_error_ratio(&simulation, NoiseKind::Auto);
        assert!(error_ratio < 1.0, "error ratio {error_ratio} with {noise} and {spot_count} spots");
    }
}

#[test]
fn fine_tissue_structure_is_not_removed_as_correlated_noise() {
    for (grid, seed) in GRIDS.into_iter().flat_map(|grid| (0..2).map(move |seed| (grid, seed))) {
        let cell = [7.0 / grid.width as f64; 3];
        let create_tissue = |level, base| SceneLayer {
            seed,
            region: LayerRegion::Islands { cell, level, roughness: 0.3 },
            field: LayerField::Constant { base },
            ..SceneLayer::default()
        };
        let field =
            LayerField::Gaussian { base: 0.0, amplitude: 3.0 * f64::from(seed), width: [0.3; 3] };
        let shading = SceneLayer { blend: BlendMode::Add, field, ..SceneLayer::default() };
        let layers = vec![
            SceneLayer::default(),
            create_tissue(-0.3, 0.6),
            create_tissue(0.25, 0.2),
            shading,
        ];
        let scene = Scene { blur: [0.5; 3], ..Scene::new(layers) };
        let simulation = simulate_scene(&scene, grid, Degradation::default(), 0.008);
        let (error_ratio, noise) = measure_error_ratio(&simulation, NoiseKind::Auto);
        assert!(error_ratio < 1.05, "error ratio {error_ratio} with {noise} on {grid}");
    }
}

#[test]
fn sparse_photon_sum_is_preserved_despite_one_fractional_count() {
    for grid in GRIDS {
        let Simulation { clean, noisy, .. } =
            simulate_brain(grid, Degradation { gain: 30.0, ..Degradation::default() }, 0.0);
        let mut counts = noisy.samples().to_vec();
        counts[777] = 11.0;
        let (denoised, noise) =
            denoise_image(&noisy.with_samples(counts.clone()).unwrap(), NoiseKind::Auto);
        assert_close(compute_sum(&denoised), compute_sum(&counts), 0.05);
        assert!(
            compute_rms_error(&denoised, clean.samples())
                < 0.2 * compute_rms_error(&counts, clean.samples()),
            "{noise}"
        );
    }
}

#[test]
fn rician_noise_is_detected_despite_one_negative_voxel() {
    let noisy =
        simulate_brain(GRIDS[0], Degradation { rician: true, ..Degradation::default() }, 0.08)
            .noisy;
    let values = [&[-1.0], &noisy.samples()[1..]].concat();
    let (_, noise) = denoise_image(&noisy.with_samples(values).unwrap(), NoiseKind::Auto);
    assert_eq!(noise.distribution, NoiseDistribution::Rician);
}

#[test]
fn label_images_and_masks_with_small_regions_are_unchanged() {
    for (grid, label_count) in GRIDS.into_iter().flat_map(|grid| [(grid, 2.0), (grid, 900.0)]) {
        let compute_label = |[x, y, z]: [usize; 3]| {
            let region_index = (x + y / 3) / 5 + 100 * (y / 5 + 100 * (z / 5));
            (hash_to_unit_interval(region_index, 4) * label_count).floor() as f32
        };
        let labels = Image::new(grid, grid.iter_positions().map(compute_label).collect()).unwrap();
        assert_eq!(
            denoise_image(&labels, NoiseKind::Auto).0,
            labels.samples(),
            "{label_count} labels on {grid}"
        );
    }
}

#[test]
fn noise_below_one_quantization_step_is_not_taken_for_labels() {
    let grid = Grid::plane(96, 96);
    let clean: Vec<f32> = grid.iter_positions().map(|[x, ..]| 1.9 + f32::from(x > 60)).collect();
    let noisy = add_gaussian_noise(&Image::new(grid, clean).unwrap(), 0.35, 1).unwrap();
    let rounded = noisy.with_samples(noisy.samples().iter().map(|value| value.round()).collect());
    let (_, noise) = denoise_image(&rounded.unwrap(), NoiseKind::Auto);
    assert!((0.25..0.6).contains(&noise.sigma), "{noise}");
}

#[test]
fn large_frame_sigma_is_estimated_even_if_excerpt_misses_valid_voxels() {
    let grid = Grid::volume(400, 300, 150);
    let constant = Image::new(grid, vec![3.0; grid.voxel_count()]).unwrap();
    let noisy = add_gaussian_noise(&constant, 0.2, 1).unwrap();
    // No patch of the excerpt includes x < 4.
    let mask_voxel = |([x, ..], value): ([usize; 3], &f32)| if x < 4 { *value } else { f32::NAN };
    let thin_slab =
        noisy.with_samples(grid.iter_positions().zip(noisy.samples()).map(mask_voxel).collect());
    for image in [noisy, thin_slab.unwrap()] {
        assert_close(estimate_sigma(&image).unwrap()[0], 0.2, 0.02);
    }
}
