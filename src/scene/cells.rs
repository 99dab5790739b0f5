//! Random scenes for instance segmentation: crowded cells or inclusions, on nonuniform backgrounds.

use std::f64::consts::PI;

use glam::DVec3;

use super::description::get_max_extent;
use super::objects::sample_inclusion_layers;
use super::paper::{sample_position, sample_smooth_background};
use super::{BlendMode, LayerField, LayerRegion, Scene, SceneLayer};
use crate::Grid;
use crate::random::SeededRng;

/// A cell has up to three layers, so a scene stays within [`Scene::MAX_LAYERS`].
const MAX_CELL_COUNT: usize = 330;
/// The number of positions that are tried per cell, before the scene counts as full.
const ATTEMPTS_PER_CELL: usize = 6;
/// The [`MAX_CELL_COUNT`] lattice points nearest the origin have indices up to this magnitude.
const MAX_LATTICE_INDEX: i32 = 16;

/// Samples labelled cells or inclusions, dark or bright. Values are rarely negative, so any
/// instrument can measure the scene. Some scenes contain no object.
pub fn sample_scene(grid: Grid, rng: &mut SeededRng) -> Scene {
    let inclusion_probability = if grid.dimension_count() == 3 { 0.6 } else { 0.5 };
    let mut scene = Scene::new(Vec::new());
    let (mut contrast, mut max_value, mut clutter_probability) = (0.5, 1.3, 0.15);
    if rng.sample_bernoulli(0.12) {
        scene.layers.push(sample_smooth_background(grid, rng));
        if rng.sample_bernoulli(0.7) {
            let amplitude = rng.sample_log_uniform(0.2, 3.0);
            scene.layers.extend(sample_correlated_noise(grid, rng, amplitude));
        }
    } else if rng.sample_bernoulli(inclusion_probability) {
        scene.layers.push(sample_smooth_background(grid, rng));
        scene.layers.extend(sample_overlapping_inclusions(grid, rng));
    } else {
        let population = CellPopulation::sample_parameters(grid, rng);
        scene.layers = population.sample_layers(grid, rng);
        scene.voxel_size = population.voxel_size.into();
        if rng.sample_bernoulli(0.4) {
            scene.blur = [rng.sample_uniform(0.0, 1.0).min(0.15 * population.radius); 3];
        }
        (contrast, clutter_probability) = (population.contrast, 0.45);
        max_value = if population.outlier_fraction > 0.0 { f64::INFINITY } else { 2.0 * contrast };
    }
    scene.layers.extend(sample_background_layers(grid, rng, contrast, clutter_probability));
    if rng.sample_bernoulli(0.25 * clutter_probability) {
        let amplitude = contrast * rng.sample_log_uniform(0.02, 0.15);
        scene.layers.extend(sample_correlated_noise(grid, rng, amplitude));
    }
    if max_value.is_finite() && rng.sample_bernoulli(0.3) {
        let create_layer = |blend, base| SceneLayer {
            blend,
            field: LayerField::Constant { base },
            ..SceneLayer::default()
        };
        let offset = max_value + contrast;
        scene.layers.extend([
            create_layer(BlendMode::Multiply, -1.0),
            create_layer(BlendMode::Add, offset),
        ]);
    }
    scene
}

/// Samples inclusions, favoring higher counts and central positions, so that they often overlap.
fn sample_overlapping_inclusions(grid: Grid, rng: &mut SeededRng) -> Vec<SceneLayer> {
    let [first, second] = [(); 2].map(|()| sample_inclusion_layers(grid, rng));
    let (layers, spread) =
        (std::cmp::max_by_key(first, second, Vec::len), rng.sample_uniform(0.6, 1.0));
    let move_inward =
        |layer: SceneLayer| SceneLayer { centre: layer.centre.map(|x| spread * x), ..layer };
    layers.into_iter().map(move_inward).collect()
}

/// Samples layers whose sum resembles blurred Gaussian noise, with blobs that are not objects.
fn sample_correlated_noise(grid: Grid, rng: &mut SeededRng, amplitude: f64) -> [SceneLayer; 3] {
    let cell = [rng.sample_log_uniform(3.0, 20.0) / get_max_extent(grid); 3];
    [(); 3].map(|()| SceneLayer {
        centre: sample_position(grid, rng, 1.0),
        rotation: rng.sample_rotation(grid.dimension_count()),
        blend: BlendMode::Add,
        seed: rng.sample_key(),
        field: LayerField::Texture {
            base: 0.5 * amplitude,
            amplitude,
            cell,
            octaves: 1,
            gain: 0.5,
        },
        ..SceneLayer::default()
    })
}

/// Samples additive, nonnegative layers: an offset, a ramp, haze and faint tissue. The last two
/// each appear with `clutter_probability`.
fn sample_background_layers(
    grid: Grid,
    rng: &mut SeededRng,
    contrast: f64,
    clutter_probability: f64,
) -> Vec<SceneLayer> {
    let voxel_length = 1.0 / get_max_extent(grid);
    let mut layers = Vec::new();
    let mut add_layer = |rng: &mut SeededRng, region, field| {
        layers.push(SceneLayer {
            centre: sample_position(grid, rng, 1.0),
            rotation: rng.sample_rotation(grid.dimension_count()),
            blend: BlendMode::Add,
            seed: rng.sample_key(),
            softness: rng.sample_log_uniform(3.0, 16.0),
            region,
            field,
            ..SceneLayer::default()
        });
    };
    let everywhere = LayerRegion::Everywhere {};
    let base = contrast * rng.sample_log_uniform(0.02, 0.5);
    add_layer(rng, everywhere, LayerField::Constant { base });
    if rng.sample_bernoulli(0.45) {
        let (wavelength, phase) = (rng.sample_log_uniform(1.2, 8.0), rng.sample_uniform(0.0, 1.0));
        // Up to a slope of six contrasts per image.
        let amplitude = contrast * wavelength * rng.sample_log_uniform(0.02, 1.0);
        add_layer(
            rng,
            everywhere,
            LayerField::Wave { base: amplitude, amplitude, wavelength, phase },
        );
    }
    if rng.sample_bernoulli(clutter_probability) {
        let amplitude = contrast * rng.sample_log_uniform(0.03, 0.25);
        let cell = [rng.sample_log_uniform(10.0, 60.0) * voxel_length; 3];
        let gain = rng.sample_uniform(0.1, 0.6);
        let haze = LayerField::Texture { base: amplitude, amplitude, cell, octaves: 3, gain };
        add_layer(rng, everywhere, haze);
    }
    if rng.sample_bernoulli(0.5 * clutter_probability) {
        let cell = [rng.sample_log_uniform(16.0, 70.0) * voxel_length; 3];
        let level = rng.sample_uniform(-0.3, 0.2);
        let base = contrast * rng.sample_uniform(0.03, 0.2);
        let tissue = LayerRegion::Islands { cell, level, roughness: 0.4 };
        add_layer(rng, tissue, LayerField::Constant { base });
    }
    layers
}

/// The intensity pattern that all cells of a scene share, besides their texture.
#[derive(Clone, Copy, PartialEq)]
enum Stain {
    Uniform,
    /// The intensity falls from the center towards the contour.
    Dome,
    /// The interior has this fraction of the intensity of the membrane.
    Membrane(f64),
    /// Small spots multiply the intensity by this factor.
    Nucleoli(f64),
}

/// The parameters that the cells of one scene share. Lengths are in voxels of relative size 1.
struct CellPopulation {
    voxel_size: DVec3,
    radius: f64,
    /// The standard deviation of the logarithm of the radius.
    radius_spread: f64,
    min_axis_ratio: f64,
    roughness: f64,
    softness: f64,
    /// The summed cell volume to aim for, as a fraction of the image.
    coverage: f64,
    /// The minimum distance of two cells, as a fraction of the sum of their radii.
    min_separation: f64,
    /// The probability that a cell is attached to an earlier one.
    cluster_probability: f64,
    /// The distance between lattice points, if the cells form a regular array.
    lattice_pitch: Option<f64>,
    contrast: f64,
    /// The standard deviation of the logarithm of the brightness.
    brightness_spread: f64,
    /// The fraction of the cells that are up to 100 times brighter than the others.
    outlier_fraction: f64,
    /// The fraction of the cells that are darker than the background.
    dark_fraction: f64,
    texture_amplitude: f64,
    texture_length: f64,
    stain: Stain,
}

impl CellPopulation {
    fn sample_parameters(grid: Grid, rng: &mut SeededRng) -> Self {
        let is_volume = grid.dimension_count() == 3;
        let mut voxel_size = DVec3::ONE;
        if is_volume && rng.sample_bernoulli(0.4) {
            let axis = if rng.sample_bernoulli(0.7) { 2 } else { rng.sample_index(2) };
            voxel_size[axis] = rng.sample_log_uniform(1.5, 7.0);
        } else if rng.sample_bernoulli(0.05) {
            voxel_size[rng.sample_index(2)] = rng.sample_log_uniform(1.3, 3.0);
        }
        let min_radius = 2f64.max(voxel_size.max_element());
        let is_lattice = !is_volume && rng.sample_bernoulli(0.25);
        let max_radius = if is_volume {
            17.0
        } else if is_lattice {
            8.0
        } else {
            36.0
        };
        let radius = rng.sample_log_uniform(min_radius, max_radius);
        let stain = match rng.sample_index(10) {
            0 if radius > 4.0 => Stain::Membrane(rng.sample_uniform(0.0, 0.15)),
            1 if radius > 4.0 => Stain::Membrane(rng.sample_uniform(0.15, 0.8)),
            2 | 3 if radius > 6.0 => Stain::Nucleoli(rng.sample_log_uniform(0.15, 3.0)),
            4 => Stain::Dome,
            _ => Stain::Uniform,
        };
        let is_confluent = matches!(stain, Stain::Membrane(_)) && rng.sample_bernoulli(0.5);
        let sample_optional = |rng: &mut SeededRng, probability, low, high| {
            if rng.sample_bernoulli(probability) { rng.sample_log_uniform(low, high) } else { 0.0 }
        };
        let max_softness = match stain {
            Stain::Membrane(_) => 2.5,
            _ => f64::min(1.2 * radius, 3.0 + 0.4 * radius),
        };
        Self {
            voxel_size,
            radius,
            radius_spread: sample_optional(rng, 0.85, 0.05, 0.4),
            min_axis_ratio: 1.0 - sample_optional(rng, 0.8, 0.15, 0.65),
            roughness: sample_optional(rng, 0.7, 0.05, 0.4),
            softness: if rng.sample_bernoulli(0.2) {
                rng.sample_uniform(0.05, 1.0)
            } else {
                rng.sample_log_uniform(1.0, max_softness)
            },
            coverage: if is_confluent { 2.0 } else { rng.sample_log_uniform(0.04, 1.0) },
            min_separation: if is_confluent { 0.6 } else { rng.sample_uniform(0.72, 1.15) },
            cluster_probability: rng.sample_uniform(0.0, 0.7),
            lattice_pitch: is_lattice.then(|| radius * rng.sample_uniform(1.9, 4.5)),
            // Small cells need more contrast to be detectable at the same noise level.
            contrast: rng.sample_uniform(0.4, 1.0) * (8.0 / radius).clamp(1.0, 3.0),
            brightness_spread: sample_optional(rng, 0.8, 0.08, 0.5),
            outlier_fraction: sample_optional(rng, 0.18, 0.02, 0.25),
            dark_fraction: sample_optional(rng, 0.06, 0.2, 0.5),
            texture_amplitude: sample_optional(rng, 0.8, 0.05, 1.0),
            texture_length: f64::max(radius * rng.sample_log_uniform(0.15, 1.2), 2.5),
            stain,
        }
    }

    /// Samples the center and the radius of each cell, in voxels of relative size 1.
    fn sample_spheres(&self, grid: Grid, rng: &mut SeededRng) -> Vec<(DVec3, f64)> {
        let (dimension_count, extent) = (grid.dimension_count(), get_max_extent(grid));
        let sample_center = |rng: &mut SeededRng| {
            DVec3::from(sample_position(grid, rng, 1.1)) * extent * self.voxel_size
        };
        let ball_volume =
            [PI, 4.0 / 3.0 * PI][dimension_count - 2] * self.radius.powi(dimension_count as i32);
        let image_volume = grid.voxel_count() as f64 * self.voxel_size.element_product();
        let cell_count = (self.coverage * image_volume / ball_volume).ceil() as usize + 1;
        let cell_count = cell_count.min(MAX_CELL_COUNT);
        let mut spheres = Vec::new();
        if rng.sample_bernoulli(0.12) {
            let max_radius = if dimension_count == 3 { 22.0 } else { 60.0 };
            spheres.push((sample_center(rng), rng.sample_uniform(0.4, 1.0) * max_radius));
        }
        for _ in 0..ATTEMPTS_PER_CELL * cell_count {
            let radius = self.radius * (self.radius_spread * rng.sample_normal()).exp();
            let (mut center, radius) = (sample_center(rng), radius.max(1.8));
            // A small cell may overlap a large one only as far as it would overlap its equal.
            let compute_min_distance = |other_radius: f64| {
                radius + other_radius + 2.0 * radius.min(other_radius) * (self.min_separation - 1.0)
            };
            if !spheres.is_empty() && rng.sample_bernoulli(self.cluster_probability) {
                let (other_center, other_radius) = spheres[rng.sample_index(spheres.len())];
                let distance = compute_min_distance(other_radius) * rng.sample_uniform(1.0, 1.15);
                center = other_center + (center - other_center).normalize_or_zero() * distance;
            }
            let is_separated = |&(other_center, other_radius): &(DVec3, f64)| {
                center.distance(other_center) >= compute_min_distance(other_radius)
            };
            if spheres.len() < cell_count && spheres.iter().all(is_separated) {
                spheres.push((center, radius));
            }
        }
        spheres
    }

    /// Samples cells like [`Self::sample_spheres`], on a square or hexagonal lattice in a plane.
    fn sample_lattice(&self, grid: Grid, pitch: f64, rng: &mut SeededRng) -> Vec<(DVec3, f64)> {
        let angle = if rng.sample_bernoulli(0.5) { 0.0 } else { rng.sample_uniform(0.0, PI) };
        let basis_angle = if rng.sample_bernoulli(0.5) { PI / 2.0 } else { PI / 3.0 };
        let [first, second] = [angle, angle + basis_angle]
            .map(|angle| pitch * DVec3::new(angle.cos(), angle.sin(), 0.0));
        let origin = first * rng.sample_uniform(0.0, 1.0) + second * rng.sample_uniform(0.0, 1.0);
        let max_offset = 0.5 * get_max_extent(grid) * self.voxel_size + self.radius;
        let indices = || (-MAX_LATTICE_INDEX..=MAX_LATTICE_INDEX).map(f64::from);
        let mut centers: Vec<DVec3> = indices()
            .flat_map(|row| indices().map(move |column| origin + first * column + second * row))
            .filter(|center| center.abs().cmplt(max_offset).all())
            .collect();
        centers.sort_by(|a, b| a.length_squared().total_cmp(&b.length_squared()));
        centers.truncate(MAX_CELL_COUNT);
        centers.into_iter().map(|center| (center, self.radius)).collect()
    }

    fn sample_layers(&self, grid: Grid, rng: &mut SeededRng) -> Vec<SceneLayer> {
        let spheres = match self.lattice_pitch {
            Some(pitch) => self.sample_lattice(grid, pitch, rng),
            None => self.sample_spheres(grid, rng),
        };
        let mut layers = Vec::new();
        for (label, (center, radius)) in (1..).zip(spheres) {
            let centre = (center / self.voxel_size / get_max_extent(grid)).into();
            let rotation = rng.sample_rotation(grid.dimension_count());
            let cell = SceneLayer { centre, rotation, label, ..SceneLayer::default() };
            layers.extend(self.sample_cell_layers(cell, radius, 1.0 / get_max_extent(grid), rng));
        }
        if self.dark_fraction > 0.0 {
            let field = LayerField::Constant { base: 1.5 * self.contrast };
            layers.push(SceneLayer { blend: BlendMode::Add, field, ..SceneLayer::default() });
        }
        layers
    }

    /// Completes `cell`, which has a position and a label, and adds the layers of its stain.
    fn sample_cell_layers(
        &self,
        cell: SceneLayer,
        radius: f64,
        voxel_length: f64,
        rng: &mut SeededRng,
    ) -> Vec<SceneLayer> {
        let mut base = self.contrast * (self.brightness_spread * rng.sample_normal()).exp();
        if rng.sample_bernoulli(self.outlier_fraction) {
            base *= rng.sample_log_uniform(3.0, 130.0);
        } else if rng.sample_bernoulli(self.dark_fraction) {
            base = -base;
        }
        let elongation = rng.sample_uniform(self.min_axis_ratio, 1.0).sqrt();
        let radii = [1.0 / elongation, elongation, rng.sample_uniform(elongation, 1.0)]
            .map(|axis_ratio| axis_ratio * radius * voxel_length);
        let create_texture = |base, amplitude| LayerField::Texture {
            base,
            amplitude,
            cell: [self.texture_length * voxel_length; 3],
            octaves: 2,
            gain: 0.5,
        };
        let roughness = self.roughness;
        let cell = SceneLayer {
            seed: rng.sample_key(),
            softness: self.softness,
            region: LayerRegion::Ellipsoid { radii, roughness },
            field: create_texture(base, base * self.texture_amplitude),
            ..cell
        };
        let create_factor_layer = |seed, region, field| SceneLayer {
            blend: BlendMode::Multiply,
            nested: true,
            label: 0,
            seed,
            region,
            field,
            ..cell.clone()
        };
        let everywhere = LayerRegion::Everywhere {};
        let mut layers = vec![cell.clone()];
        if self.texture_amplitude > 0.5 {
            // The product of two textures is skewed, like a log-normal distribution.
            let texture = create_texture(1.0, self.texture_amplitude);
            layers.push(create_factor_layer(rng.sample_key(), everywhere, texture));
        }
        layers.extend(match self.stain {
            Stain::Uniform => None,
            Stain::Dome => {
                let width = radii.map(|radius| 0.6 * radius);
                let dome = LayerField::Gaussian { base: 0.5, amplitude: 1.0, width };
                Some(create_factor_layer(0, everywhere, dome))
            }
            Stain::Membrane(base) => {
                let thickness = (1.0 + 0.08 * radius) * rng.sample_uniform(1.0, 1.5) * voxel_length;
                let radii = radii.map(|radius| f64::max(radius - thickness, 0.3 * radius));
                let interior = LayerRegion::Ellipsoid { radii, roughness };
                Some(create_factor_layer(cell.seed, interior, LayerField::Constant { base }))
            }
            Stain::Nucleoli(base) => {
                let pitch = radius * rng.sample_uniform(0.5, 1.0) * voxel_length;
                let spots = LayerRegion::Spots {
                    cell: [pitch; 3],
                    occupancy: 0.6,
                    thickness: pitch,
                    roughness: 0.2,
                };
                Some(create_factor_layer(rng.sample_key(), spots, LayerField::Constant { base }))
            }
        });
        layers
    }
}
