//! The clusters of a statistical map, and their peaks.

use std::collections::HashSet;

use glam::DVec3;

use crate::Grid;
use crate::analysis::coordinates::{flood_fill, to_dvec3};
use crate::analysis::locate::geometry::{FrameGeometry, iter_neighborhood};

/// The smallest distance between the peaks of a cluster in world units, as in SPM and nilearn.
const MIN_PEAK_DISTANCE: f64 = 8.0;
/// The largest number of peaks of a cluster, including the highest.
const MAX_PEAK_COUNT: usize = 4;

/// A face-connected set of voxels of one sign, whose magnitudes exceed a threshold.
pub struct Cluster {
    pub voxel_indices: Vec<usize>,
    /// The voxel indices of the peaks, by decreasing magnitude.
    pub peak_indices: Vec<usize>,
}

/// Finds the clusters of `values` with at least `min_size` voxels, by decreasing magnitude of their
/// peak.
pub fn find_clusters(
    values: &[f32],
    threshold: f64,
    min_size: usize,
    geometry: &FrameGeometry,
) -> Vec<Cluster> {
    let (mut is_visited, mut is_member) = (vec![false; values.len()], vec![false; values.len()]);
    let mut clusters = Vec::new();
    for (seed_index, seed) in
        values.iter().enumerate().filter(|(_, seed)| f64::from(seed.abs()) > threshold)
    {
        let voxel_indices = flood_fill(geometry.grid, seed_index, |index| {
            f64::from(values[index] * seed.signum()) > threshold
                && !std::mem::replace(&mut is_visited[index], true)
        });
        if voxel_indices.len() >= min_size.max(1) {
            voxel_indices.iter().for_each(|&index| is_member[index] = true);
            let get_height =
                |index: usize| if is_member[index] { values[index].abs() } else { 0.0 };
            let peak_indices = find_peaks(&voxel_indices, get_height, geometry);
            voxel_indices.iter().for_each(|&index| is_member[index] = false);
            clusters.push(Cluster { voxel_indices, peak_indices });
        }
    }
    clusters.sort_by(|a, b| {
        let [a, b] = [a, b].map(|cluster| values[cluster.peak_indices[0]]);
        b.abs().total_cmp(&a.abs())
    });
    clusters
}

/// Finds the highest local maxima of `get_height` among `voxel_indices` that are far enough apart.
fn find_peaks(
    voxel_indices: &[usize],
    get_height: impl Fn(usize) -> f32,
    geometry: &FrameGeometry,
) -> Vec<usize> {
    let (grid, coordinates) = (geometry.grid, &geometry.coordinates);
    let mut maxima = voxel_indices.to_vec();
    maxima.retain(|&index| {
        iter_neighborhood(grid, index).all(|neighbor| get_height(neighbor) <= get_height(index))
    });
    maxima.sort_by(|&a, &b| get_height(b).total_cmp(&get_height(a)));
    let mut unvisited: HashSet<usize> = maxima.iter().copied().collect();
    let plateaus = maxima
        .iter()
        .map(|&seed_index| flood_fill(grid, seed_index, |index| unvisited.remove(&index)));
    let mut peak_indices: Vec<usize> = Vec::new();
    for index in plateaus.filter_map(|plateau| find_central_voxel(&plateau, grid)) {
        let is_distant = |&other: &usize| {
            let distance = coordinates
                .map_index_to_local(index)
                .distance(coordinates.map_index_to_local(other));
            distance * coordinates.unit_length > MIN_PEAK_DISTANCE + 1e-6
        };
        if peak_indices.len() < MAX_PEAK_COUNT && peak_indices.iter().all(is_distant) {
            peak_indices.push(index);
        }
    }
    peak_indices
}

/// Returns the voxel of `plateau` that is nearest to its rounded centroid, if it has any voxel.
fn find_central_voxel(plateau: &[usize], grid: Grid) -> Option<usize> {
    let get_position = |index: usize| to_dvec3(grid.unravel_index(index));
    let centroid =
        plateau.iter().map(|&index| get_position(index)).sum::<DVec3>() / plateau.len() as f64;
    let center = centroid.map(f64::round_ties_even);
    plateau
        .iter()
        .copied()
        .min_by_key(|&index| (get_position(index).distance_squared(center) as u64, index))
}
