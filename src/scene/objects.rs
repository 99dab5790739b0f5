//! Random scenes for segmentation (labelled objects) and localization (activations).

use super::description::get_max_extent;
use super::paper::{self, sample_position};
use super::{
    BlendMode, FixedFactor, LayerField, LayerRegion, Scenario, Scene, SceneLayer, general,
};
use crate::Grid;
use crate::random::SeededRng;

/// Samples dark or bright labelled inclusions, cells or lesions on a nonuniform background. Some
/// scenes contain no object.
pub fn sample_objects_scene(grid: Grid, rng: &mut SeededRng) -> Scene {
    let mut layers = vec![paper::sample_smooth_background(grid, rng)];
    let (voxel_length, uses_inclusions) = (1.0 / get_max_extent(grid), rng.sample_bernoulli(0.55));
    let mut contrast = 0.5;
    match uses_inclusions {
        _ if rng.sample_bernoulli(0.08) => {}
        true => layers.extend(sample_inclusion_layers(grid, rng)),
        false => {
            contrast = rng.sample_uniform(0.3, 1.0);
            layers.extend(sample_cell_layers(grid, rng, contrast));
        }
    }
    let mut push_additive_layer = |rng: &mut SeededRng, field| {
        let (centre, rotation) =
            (sample_position(grid, rng, 1.0), rng.sample_rotation(grid.dimension_count()));
        layers.push(SceneLayer {
            centre,
            rotation,
            blend: BlendMode::Add,
            seed: rng.sample_key(),
            field,
            ..SceneLayer::default()
        });
    };
    if rng.sample_bernoulli(0.5) {
        let (amplitude, wavelength) =
            (rng.sample_log_uniform(0.03, 0.5), rng.sample_log_uniform(1.2, 6.0));
        let phase = rng.sample_uniform(0.0, 1.0);
        push_additive_layer(rng, LayerField::Wave { base: 0.0, amplitude, wavelength, phase });
    }
    if rng.sample_bernoulli(if uses_inclusions { 0.2 } else { 0.6 }) {
        let (amplitude, cell) = (
            contrast * rng.sample_log_uniform(0.03, 0.25),
            rng.sample_log_uniform(12.0, 60.0) * voxel_length,
        );
        let gain = rng.sample_uniform(0.1, 0.6);
        push_additive_layer(
            rng,
            LayerField::Texture { base: 0.0, amplitude, cell: [cell; 3], octaves: 3, gain },
        );
    }
    if rng.sample_bernoulli(0.4) {
        layers.push(SceneLayer {
            blend: BlendMode::Multiply,
            field: LayerField::Constant { base: -1.0 },
            ..SceneLayer::default()
        });
    }
    Scene::new(layers)
}

/// Samples labelled inclusions like those of [`paper`], with a wider range of sizes.
pub fn sample_inclusion_layers(grid: Grid, rng: &mut SeededRng) -> Vec<SceneLayer> {
    let (inclusion_count, pattern_probability) =
        (rng.sample_integer(1..=5), rng.sample_uniform(0.0, 1.2));
    let size_factor = if grid.dimension_count() == 3 {
        rng.sample_uniform(0.7, 1.5)
    } else {
        rng.sample_uniform(0.6, 1.3)
    };
    let softness = if rng.sample_bernoulli(0.7) { 1.5 } else { rng.sample_log_uniform(0.5, 4.0) };
    let sample_inclusion = |label: u32| {
        let radius = size_factor
            * (rng.sample_uniform(0.10, 0.25) + if inclusion_count == 1 { 0.05 } else { 0.0 });
        let layer = paper::sample_inclusion_layer(
            grid,
            rng,
            radius,
            pattern_probability,
            FixedFactor::None,
        );
        SceneLayer {
            label: label as u16,
            softness,
            centre: sample_position(grid, rng, 1.1 - 2.0 * radius),
            ..layer
        }
    };
    (1..=inclusion_count).map(sample_inclusion).collect()
}

/// Samples labelled, textured cells of similar size, with blurred edges and intensities
/// proportional to `contrast`. Cells may touch, and low-contrast tissue may surround them.
fn sample_cell_layers(grid: Grid, rng: &mut SeededRng, contrast: f64) -> Vec<SceneLayer> {
    let (voxel_length, dimension_count) = (1.0 / get_max_extent(grid), grid.dimension_count());
    let mean_radius = if dimension_count == 2 {
        rng.sample_log_uniform(3.0, 26.0)
    } else {
        rng.sample_log_uniform(2.5, 13.0)
    };
    let softness =
        rng.sample_log_uniform(1.0, mean_radius * if mean_radius < 8.0 { 1.5 } else { 0.6 });
    let (relative_texture_amplitude, roughness) =
        (rng.sample_log_uniform(0.03, 0.6), rng.sample_uniform(0.0, 0.4));
    let mut layers = Vec::new();
    if rng.sample_bernoulli(0.4) {
        let cell = [rng.sample_log_uniform(12.0, 70.0) * voxel_length; 3];
        layers.push(SceneLayer {
            blend: BlendMode::Add,
            seed: rng.sample_key(),
            softness: softness * rng.sample_uniform(1.0, 3.0),
            region: LayerRegion::Islands {
                cell,
                level: rng.sample_uniform(-0.3, 0.2),
                roughness: 0.4,
            },
            field: LayerField::Constant { base: contrast * rng.sample_uniform(0.03, 0.2) },
            ..SceneLayer::default()
        });
    }
    let mut bounding_spheres: Vec<(glam::DVec3, f64)> = Vec::new();
    for _ in 0..rng.sample_integer(1..=10) {
        let radius = mean_radius * rng.sample_uniform(0.7, 1.3) * voxel_length;
        let mut center = glam::DVec3::from(sample_position(grid, rng, 1.0));
        if let Some(&(other_center, other_radius)) =
            bounding_spheres.last().filter(|_| rng.sample_bernoulli(0.4))
        {
            center = other_center
                + (center - other_center).normalize_or_zero()
                    * (radius + other_radius)
                    * rng.sample_uniform(0.72, 1.0);
        }
        if bounding_spheres.iter().any(|&(other_center, other_radius)| {
            other_center.distance(center) < 0.7 * (radius + other_radius)
        }) {
            continue;
        }
        bounding_spheres.push((center, radius));
        // Some objects are much brighter, such as a dividing cell or a bladder next to a tumour.
        let brightness_factor =
            if rng.sample_bernoulli(0.12) { rng.sample_log_uniform(1.5, 4.5) } else { 1.0 };
        let (base, cell) = (
            contrast * brightness_factor * rng.sample_uniform(0.55, 1.3),
            radius * rng.sample_log_uniform(0.25, 1.5),
        );
        let field = match rng.sample_bernoulli(0.15) {
            true => LayerField::Gaussian {
                base: 0.2 + base,
                amplitude: -base * rng.sample_uniform(0.3, 0.9),
                width: [0.3 * radius; 3],
            },
            false => LayerField::Texture {
                base: 0.2 + base,
                amplitude: relative_texture_amplitude * base,
                cell: [cell; 3],
                octaves: 3,
                gain: 0.6,
            },
        };
        let radii = [1.0, rng.sample_uniform(0.6, 1.0), rng.sample_uniform(0.6, 1.0)]
            .map(|axis_ratio| axis_ratio * radius);
        layers.push(SceneLayer {
            centre: center.into(),
            rotation: rng.sample_rotation(dimension_count),
            label: bounding_spheres.len() as u16,
            softness,
            seed: rng.sample_key(),
            region: LayerRegion::Ellipsoid { radii, roughness },
            field,
            ..SceneLayer::default()
        });
    }
    layers
}

/// Samples Gaussian activations of either sign, which may overlap, on the brain or other anatomy.
pub fn sample_activations_scene(grid: Grid, rng: &mut SeededRng) -> Scene {
    const MAX_ANATOMY_LAYERS: usize = 8;
    let (scene, extent_fraction) = match rng.sample_index(10) {
        0..=4 => (paper::sample_brain_scene(grid, rng), 0.5),
        5 | 6 => (general::sample_scene(grid, rng), 0.9),
        7 => (Scenario::Steps.sample_scene(grid, rng), 0.9),
        _ => (Scenario::Geometry.sample_scene(grid, rng), 0.9),
    };
    let anatomy_layers = scene.layers.into_iter().filter(|layer| !layer.is_activation());
    let mut layers: Vec<SceneLayer> = anatomy_layers.take(MAX_ANATOMY_LAYERS).collect();
    let length_scale = if grid.dimension_count() == 2 { 1.3 } else { 1.0 } / get_max_extent(grid);
    for _ in 0..rng.sample_integer(2..=8) {
        let mean_width = rng.sample_log_uniform(1.3, 5.0) * length_scale;
        let max_stretch = if rng.sample_bernoulli(0.25) { 1.5 } else { 1.0 };
        let width =
            [(); 3].map(|()| mean_width * rng.sample_log_uniform(1.0 / max_stretch, max_stretch));
        let amplitude =
            rng.sample_log_uniform(0.12, 0.7) * if rng.sample_bernoulli(0.75) { 1.0 } else { -1.0 };
        layers.push(SceneLayer {
            centre: sample_position(grid, rng, extent_fraction),
            rotation: rng.sample_rotation(grid.dimension_count()),
            blend: BlendMode::Add,
            field: LayerField::Gaussian { base: 0.0, amplitude, width },
            ..SceneLayer::default()
        });
    }
    Scene::new(layers)
}
