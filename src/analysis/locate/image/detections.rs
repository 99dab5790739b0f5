//! Converts the components of a search to detections.

use std::f64::consts::LN_2;

use pgdl_image::statistics::compute_median;
use rayon::prelude::*;

use super::null_distribution::StratifiedNull;
use super::preprocessing::NormalizedFrame;
use super::regions::{Region, RegionMap};
use super::search::{BackgroundEstimator, Search};
use crate::analysis::locate::fitting::{Gaussian, MeasuredComponent};
use crate::analysis::locate::geometry::FrameGeometry;
use crate::analysis::locate::{Detection, GaussianFit};

/// A smaller clutter factor is sampling error, and does not enlarge the standard errors.
const MIN_SIGNIFICANT_CLUTTER: f64 = 1.5;
/// The radius of a component's core, and the radii of its surround, in its standard deviations.
const CORE_RADIUS: f64 = 1.0;
const SURROUND_RADII: [f64; 2] = [2.0, 3.0];

/// Lists the detections of `search` by decreasing magnitude of their score.
pub fn list_detections(search: &Search, frame: &NormalizedFrame) -> Vec<Detection> {
    let (decomposition, geometry) = (&search.decomposition, search.decomposition.geometry);
    if decomposition.components.is_empty() {
        return Vec::new();
    }
    let null = StratifiedNull::estimate(decomposition);
    let components = decomposition.measure_components(frame.scale, |width| {
        Some(search.get_clutter_factor(width))
            .filter(|&factor| factor > MIN_SIGNIFICANT_CLUTTER)
            .unwrap_or(1.0)
    });
    // A flexible background can be wrong, so the sign is also verified without it.
    let has_correct_sign = |gaussian: &Gaussian| {
        search.background == BackgroundEstimator::Quadratic
            || has_contrast_of_same_sign(gaussian, &frame.values, geometry)
    };
    let (gaussians, others): (Vec<_>, Vec<_>) = components
        .into_par_iter()
        .filter(|component| has_correct_sign(&component.gaussian))
        .map(|component| (search.test_component(&component.gaussian, &null).0, component))
        .filter(|(score, component)| score * component.gaussian.amplitude > 0.0)
        .partition(|(_, component)| component.fit.is_some());

    let mut detections = Vec::new();
    let region_map = (!others.is_empty()).then(|| {
        let mut region_map = RegionMap::new(decomposition);
        let mut peaks: Vec<_> = others
            .iter()
            .filter_map(|(score, component)| {
                Some((region_map.find_peak(&component.gaussian)?, *score, component.gaussian))
            })
            .filter(|&((peak_index, _), _, gaussian)| {
                has_correct_sign(&Gaussian {
                    center: geometry.coordinates.map_index_to_local(peak_index),
                    ..gaussian
                })
            })
            .collect();
        peaks.sort_by(|a, b| b.0.1.total_cmp(&a.0.1).then(b.1.abs().total_cmp(&a.1.abs())));
        for ((peak_index, _), score, _) in peaks {
            let region = region_map.claim_region(peak_index);
            detections.extend(
                region.map(|region| describe_region(&region, score, frame.scale, geometry)),
            );
        }
        region_map
    });
    for (score, MeasuredComponent { gaussian, fit }) in gaussians {
        if !region_map.as_ref().is_some_and(|region_map| region_map.is_absorbed(&gaussian)) {
            detections.extend(fit.map(|fit| describe_gaussian(&gaussian, fit, score, geometry)));
        }
    }
    detections.sort_by(|a, b| b.score.abs().total_cmp(&a.score.abs()));
    detections
}

/// Returns whether `values` in the core of `gaussian` differ from those in its surround with the
/// sign of its amplitude: in the mean, which ignores slopes, or the median, which ignores
/// neighbors.
fn has_contrast_of_same_sign(
    gaussian: &Gaussian,
    values: &[f32],
    geometry: &FrameGeometry,
) -> bool {
    let [core_level, surround_level] =
        [CORE_RADIUS, SURROUND_RADII[0]].map(|radius| (-0.5 * radius * radius).exp());
    let template =
        if gaussian.compute_width() < 1.0 { gaussian.with_width(1.0) } else { *gaussian };
    let (mut core, mut surround) = (Vec::new(), Vec::new());
    template.visit_voxels(SURROUND_RADII[1], geometry, |index, profile| match values[index] {
        value if value.is_nan() => {}
        value if profile >= core_level => core.push(value),
        value if profile <= surround_level => surround.push(value),
        _ => {}
    });
    let compute_mean = |values: &[f32]| {
        values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64
    };
    core.is_empty()
        || surround.is_empty()
        || (compute_mean(&core) - compute_mean(&surround)) * gaussian.amplitude > 0.0
        || (compute_median(&mut core) - compute_median(&mut surround)) * gaussian.amplitude > 0.0
}

fn describe_region(region: &Region, score: f64, scale: f64, geometry: &FrameGeometry) -> Detection {
    let coordinates = &geometry.coordinates;
    Detection {
        position: coordinates
            .map_local_to_world(coordinates.map_index_to_local(region.peak_index))
            .into(),
        voxel: geometry.grid.unravel_index(region.peak_index).map(|coordinate| coordinate as f64),
        amplitude: region.amplitude * scale,
        score,
        centre_of_mass: coordinates.map_local_to_world(region.center_of_mass).into(),
        volume: region.voxel_count as f64 * coordinates.compute_voxel_volume(),
        fit: None,
        cluster: None,
    }
}

fn describe_gaussian(
    gaussian: &Gaussian,
    fit: GaussianFit,
    score: f64,
    geometry: &FrameGeometry,
) -> Detection {
    let half_maximum_radius = fit.width * (2.0 * LN_2).sqrt();
    Detection {
        position: fit.position,
        voxel: (geometry.local_to_voxel * gaussian.center).into(),
        amplitude: fit.amplitude,
        score,
        centre_of_mass: fit.position,
        volume: geometry.coordinates.unit_ball_volume()
            * half_maximum_radius.powi(geometry.dimension_count as i32),
        fit: Some(fit),
        cluster: None,
    }
}
