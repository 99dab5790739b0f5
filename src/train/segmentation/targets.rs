//! Converts a label image to the targets of a segmenter.

use glam::DVec3;
use pgdl_core::to_dvec3;

use super::samples::LabelledSample;
use crate::Grid;
use crate::analysis::RegionMoments;
use crate::analysis::coordinates::{flood_fill, iter_face_neighbors};
use crate::nn::{BOUNDARY_CHANNEL, FIRST_FLOW_CHANNEL, OBJECT_CHANNEL};

/// The flows of an object with this many voxels have weight 1, in a plane and in a volume. The
/// weight falls with the square root of the voxel count, so that large objects do not dominate.
const UNIT_WEIGHT_VOXEL_COUNTS: [f64; 2] = [400.0, 4000.0];
const FLOW_WEIGHT_RANGE: (f64, f64) = (0.5, 3.0);
/// The weight of a boundary between two objects. Such boundaries are rare, and decide the partition.
const CONTACT_WEIGHT: f32 = 5.0;

/// Computes the targets and their loss weights, each with `channel_count` values per voxel. Each
/// connected component of a label is one object, so a binary mask is a valid label image.
pub fn compute_targets(sample: &LabelledSample, grid: Grid, channel_count: usize) -> [Vec<f32>; 2] {
    let LabelledSample { labels, valid_mask, .. } = sample;
    let mut targets = vec![0.0; labels.len() * channel_count];
    let mut weights = targets.clone();
    let mut is_visited = vec![false; labels.len()];
    for (index, &is_valid) in valid_mask.iter().enumerate() {
        weights[index * channel_count..][..FIRST_FLOW_CHANNEL].fill(is_valid);
    }
    for seed_index in (0..labels.len()).filter(|&index| labels[index] > 0.0) {
        let voxels = flood_fill(grid, seed_index, |index| {
            labels[index] == labels[seed_index] && !std::mem::replace(&mut is_visited[index], true)
        });
        if voxels.is_empty() {
            continue;
        }
        let get_position = |index: usize| to_dvec3(grid.unravel_index(index));
        let moments = voxels.iter().fold(RegionMoments::EMPTY, |moments, &index| {
            moments + RegionMoments::from_voxel(get_position(index), DVec3::ZERO)
        });
        let (centroid, whitening) =
            (moments.compute_centroid(), moments.compute_whitening_matrix());
        let weight = (UNIT_WEIGHT_VOXEL_COUNTS[grid.dimension_count() - 2] / moments.voxel_count)
            .sqrt()
            .clamp(FLOW_WEIGHT_RANGE.0, FLOW_WEIGHT_RANGE.1);
        for index in voxels {
            let offset = index * channel_count;
            targets[offset + OBJECT_CHANNEL] = 1.0;
            for neighbor in iter_face_neighbors(grid, index) {
                if labels[neighbor] != labels[index] {
                    targets[offset + BOUNDARY_CHANNEL] = 1.0;
                    targets[neighbor * channel_count + BOUNDARY_CHANNEL] = 1.0;
                    if labels[neighbor] > 0.0 {
                        weights[offset + BOUNDARY_CHANNEL] = CONTACT_WEIGHT * valid_mask[index];
                    }
                }
            }
            let flow = whitening * (centroid - get_position(index));
            for channel in FIRST_FLOW_CHANNEL..channel_count {
                targets[offset + channel] = flow[channel - FIRST_FLOW_CHANNEL] as f32;
                weights[offset + channel] = weight as f32 * valid_mask[index];
            }
        }
    }
    [targets, weights]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_have_unit_variance_and_reverse_between_touching_objects() {
        let grid = Grid::plane(30, 12);
        let labels =
            grid.iter_positions().map(|[x, ..]| [1.0, 2.0, 2.0, 2.0, 0.0][x / 6]).collect();
        let valid_mask = vec![1.0; grid.voxel_count()];
        let sample = LabelledSample { values: Vec::new(), labels, valid_mask };
        let [targets, weights] = compute_targets(&sample, grid, 4);
        let (targets, weights) = (targets.as_chunks::<4>().0, weights.as_chunks::<4>().0);
        assert!(targets[5][2] < -1.4 && targets[6][2] > 1.4);
        assert_eq!(
            [4, 5, 6, 7, 24].map(|x| targets[x][BOUNDARY_CHANNEL]),
            [0.0, 1.0, 1.0, 0.0, 1.0]
        );
        assert_eq!((targets[27], weights[27]), ([0.0; 4], [1.0, 1.0, 0.0, 0.0]));
        for channel in FIRST_FLOW_CHANNEL..4 {
            let energy: f32 = targets.iter().map(|voxel| voxel[channel].powi(2)).sum();
            assert!((energy / (24.0 * 12.0) - 1.0).abs() < 0.02, "{energy}");
        }
    }
}
