//! Splits the predicted foreground into basins, each of which lies within one object.

use rayon::prelude::*;

use super::prediction::{Prediction, compute_sigmoid};
use crate::analysis::coordinates::{flood_fill, iter_face_neighbors};
use crate::filter::apply_gaussian_filter;

/// In voxels. Without flows, the boundary map is smoothed to close its gaps.
const BOUNDARY_BLUR_SIGMA: f64 = 1.0;
/// Lower heights count as 0, so that the interior of an object is one basin.
const MIN_HEIGHT: f32 = 0.02;

/// An oversegmentation of the foreground.
pub struct Basins {
    /// The number of each voxel's basin, from 1, or 0 for the background.
    pub labels: Vec<u32>,
    pub count: usize,
    /// Each voxel's boundary probability.
    pub heights: Vec<f32>,
}

/// Computes the watershed transform of the boundary probability, by steepest descent.
pub fn find_basins(prediction: &Prediction) -> Basins {
    let (grid, heights) = (prediction.grid, compute_heights(prediction));
    let is_foreground = |index: usize| prediction.object_logits()[index] > 0.0;
    let find_lower_neighbor = |index: usize| {
        iter_face_neighbors(grid, index)
            .filter(|&neighbor| is_foreground(neighbor) && heights[neighbor] < heights[index])
            .min_by(|&a, &b| heights[a].total_cmp(&heights[b]))
    };
    let (mut labels, mut count, mut path) = (vec![0; grid.voxel_count()], 0, Vec::new());
    for mut index in (0..labels.len()).filter(|&index| is_foreground(index)) {
        while labels[index] == 0
            && let Some(neighbor) = find_lower_neighbor(index)
        {
            path.push(std::mem::replace(&mut index, neighbor));
        }
        if labels[index] == 0 {
            count += 1;
            flood_fill(grid, index, |other| {
                let is_on_plateau =
                    labels[other] == 0 && is_foreground(other) && heights[other] == heights[index];
                labels[other] = if is_on_plateau { count } else { labels[other] };
                is_on_plateau
            });
        }
        path.drain(..).for_each(|upstream| labels[upstream] = labels[index]);
    }
    Basins { labels, count: count as usize, heights }
}

fn compute_heights(prediction: &Prediction) -> Vec<f32> {
    let logits = prediction.boundary_logits().par_iter().with_min_len(1 << 14);
    let mut heights: Vec<f32> = logits.map(|&logit| compute_sigmoid(logit)).collect();
    if prediction.flows().is_empty() {
        (heights, _) =
            apply_gaussian_filter(&heights, prediction.grid, [BOUNDARY_BLUR_SIGMA; 3], [1; 3]);
    }
    heights.iter_mut().filter(|height| **height < MIN_HEIGHT).for_each(|height| *height = 0.0);
    heights
}
