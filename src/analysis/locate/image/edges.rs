//! Detects extended edges, which distinguish anatomy from spots on a smooth background.

use glam::DVec3;
use pgdl_image::statistics::TARGET_SAMPLE_COUNT;

use super::smoothing::compute_local_means;
use crate::analysis::coordinates::to_dvec3;
use crate::analysis::locate::fitting::Decomposition;
use crate::analysis::locate::statistics::iter_sample_indices;

/// The standard deviation of the filter before differentiation, in local units.
const SMOOTHING_WIDTH: f64 = 1.5;
/// The distance across an edge at which the gradient is compared, in local units.
const NORMAL_DISTANCE: f64 = 5.0;
/// The distance along an edge, as a fraction of the frame, and its limits in local units.
const TANGENT_FRACTION: f64 = 1.0 / 16.0;
const TANGENT_DISTANCE_LIMITS: [f64; 2] = [5.0, 12.0];
/// The z-score of a significant gradient.
const MIN_GRADIENT_SCORE: f64 = 6.0;
/// Across an edge, the gradient falls below this fraction on both sides.
const MAX_NORMAL_RATIO: f64 = 0.35;
/// Along an edge, the gradient stays above this fraction in all directions. A Gaussian that is wide
/// enough for this is too wide for [`MAX_NORMAL_RATIO`].
const MIN_TANGENT_RATIO: f64 = 0.65;
/// In a dense field of spots, fewer of the sharp gradients are aligned by chance.
const MIN_EDGE_FRACTION: f64 = 0.2;
/// The number of edge voxels in anatomy, relative to that of a cross-section of the frame.
const MIN_RELATIVE_EDGE_AREA: f64 = 0.5;

/// Returns whether the residual of `decomposition` has sharp edges that extend over much of the
/// frame. `sigma` is the typical standard deviation of its noise.
pub fn has_extended_edges(decomposition: &Decomposition, sigma: f64) -> bool {
    let Decomposition { geometry, residual: values, correlation, .. } = decomposition;
    let grid = geometry.grid;
    if geometry.dimension_count < 2 {
        return false;
    }
    let smoothed = compute_local_means(values, grid, geometry.convert_to_voxels(SMOOTHING_WIDTH));
    let gradient_transform = geometry.local_to_voxel.transpose();
    let compute_gradient = |index: usize| {
        let position = grid.unravel_index(index);
        let differences = [0, 1, 2].map(|axis| {
            let previous = index - grid.strides()[axis] * usize::from(position[axis] > 0);
            let next =
                index + grid.strides()[axis] * usize::from(position[axis] + 1 < grid.sizes()[axis]);
            f64::from(smoothed[next] - smoothed[previous]) / 2.0
        });
        let gradient = gradient_transform * DVec3::from(differences);
        if geometry.dimension_count == 2 { gradient.with_z(0.0) } else { gradient }
    };
    let indices: Vec<usize> = iter_sample_indices(values.len(), TARGET_SAMPLE_COUNT).collect();
    let voxels_per_sample = values.len() as f64 / indices.len() as f64;
    let valid_indices = indices.into_iter().filter(|&index| !values[index].is_nan());
    let gradients: Vec<(usize, DVec3)> =
        valid_indices.map(|index| (index, compute_gradient(index))).collect();
    // The derivative of a Gaussian has about the response of this difference of Gaussians.
    let gradient_std = sigma
        * correlation.compute_difference_std([SMOOTHING_WIDTH, 2.0 * SMOOTHING_WIDTH], geometry)
        / SMOOTHING_WIDTH;

    let tangent_distance = (TANGENT_FRACTION * geometry.max_extent)
        .clamp(TANGENT_DISTANCE_LIMITS[0], TANGENT_DISTANCE_LIMITS[1]);
    let (mut sharp_count, mut edge_count) = (0.0, 0.0);
    for &(index, gradient) in &gradients {
        if gradient.length() < MIN_GRADIENT_SCORE * gradient_std {
            continue;
        }
        let point = geometry.voxel_to_local * to_dvec3(grid.unravel_index(index));
        let compute_ratios = |offset: DVec3| {
            [offset, -offset].map(|offset| {
                let probe_index = geometry.find_nearest_voxel(point + offset);
                compute_gradient(probe_index).dot(gradient) / gradient.length_squared()
            })
        };
        let normal = gradient.normalize();
        if compute_ratios(NORMAL_DISTANCE * normal).iter().all(|&ratio| ratio < MAX_NORMAL_RATIO) {
            let tangent = DVec3::Z.cross(normal).normalize_or(DVec3::X);
            let tangents =
                [tangent, normal.cross(tangent)].map(|tangent| tangent_distance * tangent);
            let mut ratios =
                tangents.into_iter().take(geometry.dimension_count - 1).flat_map(compute_ratios);
            sharp_count += 1.0;
            edge_count += f64::from(ratios.all(|ratio| ratio > MIN_TANGENT_RATIO));
        }
    }
    let cross_section = (values.len() as f64).powf(1.0 - 1.0 / geometry.dimension_count as f64);
    let relative_area = edge_count * voxels_per_sample / cross_section;
    log::debug!("{edge_count} of {sharp_count} gradients are edges, of area {relative_area:.2}");
    edge_count > MIN_EDGE_FRACTION * sharp_count && relative_area > MIN_RELATIVE_EDGE_AREA
}
