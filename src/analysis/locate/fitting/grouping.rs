//! Partitions components into groups that are fitted jointly, and schedules independent fits.

use std::collections::HashMap;

use super::Gaussian;
use crate::Grid;
use crate::analysis::locate::geometry::VoxelBox;

/// Components overlap if their distance is below this multiple of the sum of their widths.
const OVERLAP_DISTANCE: f64 = 2.0;
/// Components whose widths differ by a larger factor are nearly orthogonal, given a baseline.
const MAX_WIDTH_RATIO: f64 = 3.0;
/// Limits the cost of a joint fit. Backfitting resolves the overlap between groups.
const MAX_GROUP_SIZE: usize = 3;
/// The side length, in voxels, of the cells in which conflicts between fits are tracked.
const CONFLICT_CELL_SIZE: usize = 4;

/// Lists the overlapping pairs of `gaussians`, with their distance over the sum of their widths.
fn list_overlapping_pairs(gaussians: &[Gaussian]) -> Vec<(f64, usize, usize)> {
    let widths: Vec<f64> = gaussians.iter().map(Gaussian::compute_width).collect();
    // Each octave of widths has a spatial hash whose cells are as large as its overlap distance.
    let get_octave = |width: f64| width.log2().ceil() as i32;
    let get_cell = |gaussian: &Gaussian, octave: i32| {
        let cell_size = 2.0 * OVERLAP_DISTANCE * 2f64.powi(octave);
        (gaussian.center / cell_size).floor().to_array().map(|coordinate| coordinate as i32)
    };
    let mut cells: HashMap<(i32, [i32; 3]), Vec<usize>> = HashMap::new();
    for (index, gaussian) in gaussians.iter().enumerate() {
        let octave = get_octave(widths[index]);
        cells.entry((octave, get_cell(gaussian, octave))).or_default().push(index);
    }
    let mut pairs = Vec::new();
    for (index, (gaussian, &width)) in gaussians.iter().zip(&widths).enumerate() {
        let z_radius = i32::from(gaussian.dimension_count == 3);
        for octave in get_octave(width)..=get_octave(MAX_WIDTH_RATIO * width) {
            let [x, y, z] = get_cell(gaussian, octave);
            let neighbors = (z - z_radius..=z + z_radius)
                .flat_map(|z| (0..9).map(move |offset| [x + offset % 3 - 1, y + offset / 3 - 1, z]))
                .filter_map(|cell| cells.get(&(octave, cell)));
            for &other in neighbors.flatten() {
                let distance =
                    gaussian.center.distance(gaussians[other].center) / (width + widths[other]);
                if (width, index) < (widths[other], other)
                    && widths[other] < MAX_WIDTH_RATIO * width
                    && distance < OVERLAP_DISTANCE
                {
                    pairs.push((distance, index, other));
                }
            }
        }
    }
    pairs
}

/// Partitions the indices of `gaussians` by single-linkage clustering with a size limit.
pub fn build_groups(gaussians: &[Gaussian]) -> Vec<Vec<usize>> {
    let mut pairs = list_overlapping_pairs(gaussians);
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut group_indices: Vec<usize> = (0..gaussians.len()).collect();
    let mut groups: Vec<Vec<usize>> = (0..gaussians.len()).map(|index| vec![index]).collect();
    for (_, first, second) in pairs {
        let (target, source) = (group_indices[first], group_indices[second]);
        if target != source && groups[target].len() + groups[source].len() <= MAX_GROUP_SIZE {
            let members = std::mem::take(&mut groups[source]);
            members.iter().for_each(|&member| group_indices[member] = target);
            groups[target].extend(members);
        }
    }
    groups.retain(|group| !group.is_empty());
    groups
}

/// Splits `tasks` into batches whose boxes are disjoint, so that each batch can run in parallel.
/// Tasks with intersecting boxes keep their order.
pub fn schedule_batches<T>(
    tasks: impl IntoIterator<Item = T>,
    grid: Grid,
    compute_box: impl Fn(&T) -> VoxelBox,
) -> Vec<Vec<T>> {
    let cell_grid = Grid::from(grid.sizes().map(|size| size.div_ceil(CONFLICT_CELL_SIZE)));
    let mut next_batch_indices = vec![0; cell_grid.voxel_count()];
    let mut batches: Vec<Vec<T>> = Vec::new();
    for task in tasks {
        let VoxelBox { start, end } = compute_box(&task);
        let cells = VoxelBox {
            start: start.map(|coordinate| coordinate / CONFLICT_CELL_SIZE),
            end: end.map(|coordinate| coordinate.div_ceil(CONFLICT_CELL_SIZE)),
        };
        let iter_cells = || cells.iter_positions([1; 3]).map(|cell| cell_grid.linear_index(cell));
        let batch_index = iter_cells().map(|cell| next_batch_indices[cell]).max().unwrap_or(0);
        iter_cells().for_each(|cell| next_batch_indices[cell] = batch_index + 1);
        batches.resize_with(batches.len().max(batch_index + 1), Vec::new);
        batches[batch_index].push(task);
    }
    batches
}
