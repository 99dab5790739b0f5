//! The statistics of the faces that two adjacent regions share.

use std::ops::AddAssign;

use glam::DVec3;

use super::flow::RegionMoments;
use crate::Grid;
use crate::analysis::coordinates::compute_principal_axes;
use crate::filter::apply_gaussian_filter;

/// In voxels: the sigma of the blur that measures how close a voxel is to the background.
const SURFACE_BLUR_SIGMA: f64 = 1.5;
const SURFACE_WEIGHT_EXPONENT: i32 = 6;
/// In voxels: the largest standard deviation across a plane. Voxelization alone gives 0.4.
const MAX_PLANE_DEVIATION: f64 = 0.7;
/// In voxels: the smallest standard deviation along a plane.
const MIN_PLANE_EXTENT: f64 = 3.5;

/// Computes a weight that is 1 deep within the foreground of `labels`, and near 0 at its surface.
/// There the boundary probability is high whether or not two objects touch.
pub fn compute_depth_weights(labels: &[u32], grid: Grid) -> Vec<f32> {
    let background: Vec<f32> = labels.iter().map(|&label| f32::from(label == 0)).collect();
    let (mut weights, _) =
        apply_gaussian_filter(&background, grid, [SURFACE_BLUR_SIGMA; 3], [1; 3]);
    weights.iter_mut().for_each(|value| *value = (1.0 - *value).powi(SURFACE_WEIGHT_EXPONENT));
    weights
}

/// Sums over shared faces.
#[derive(Clone, Copy)]
pub struct Contact {
    weighted_height_sum: f64,
    weight_sum: f64,
    moments: RegionMoments,
}

impl Contact {
    pub fn from_face(position: DVec3, height: f64, weight: f64) -> Self {
        let moments = RegionMoments::from_voxel(position, DVec3::ZERO);
        Self { weighted_height_sum: height * weight, weight_sum: weight, moments }
    }

    pub fn compute_mean_height(&self) -> f64 {
        self.weighted_height_sum / self.weight_sum
    }

    /// Returns whether the faces lie on a line in 2D or a plane in 3D, over an extent at which the
    /// contour of a round object would bend visibly.
    pub fn is_planar(&self, dimension_count: usize) -> bool {
        let covariance = self.moments.compute_covariance();
        let (variances, _) =
            compute_principal_axes(dimension_count, |row, column| covariance.col(column)[row]);
        variances.min() < MAX_PLANE_DEVIATION.powi(2) && variances.max() > MIN_PLANE_EXTENT.powi(2)
    }
}

impl AddAssign for Contact {
    fn add_assign(&mut self, other: Self) {
        self.weighted_height_sum += other.weighted_height_sum;
        self.weight_sum += other.weight_sum;
        self.moments += other.moments;
    }
}
