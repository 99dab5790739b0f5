//! The flow field that separates objects, and the moments from which it is computed.
//!
//! Within an object of centroid c and covariance C, the flow at p is C^(-1/2) (c - p). It points
//! towards the centroid, has unit variance for any size and elongation, and reverses where two
//! objects touch.

use std::ops::{Add, AddAssign};

use glam::{DMat3, DVec3};
use nalgebra::Matrix3;

/// The variance of a position within one voxel, along each axis.
const VOXEL_VARIANCE: f64 = 1.0 / 12.0;

/// Sums over the voxels of a region, of their positions p and their predicted flows f.
#[derive(Clone, Copy)]
pub struct RegionMoments {
    pub voxel_count: f64,
    position_sum: DVec3,
    /// The sum of p p^T.
    position_product_sum: DMat3,
    flow_sum: DVec3,
    /// The sum of p f^T.
    flow_product_sum: DMat3,
}

fn compute_outer_product(left: DVec3, right: DVec3) -> DMat3 {
    DMat3::from_cols(left * right.x, left * right.y, left * right.z)
}

impl RegionMoments {
    pub const EMPTY: Self = Self {
        voxel_count: 0.0,
        position_sum: DVec3::ZERO,
        position_product_sum: DMat3::ZERO,
        flow_sum: DVec3::ZERO,
        flow_product_sum: DMat3::ZERO,
    };

    pub fn from_voxel(position: DVec3, flow: DVec3) -> Self {
        Self {
            voxel_count: 1.0,
            position_sum: position,
            position_product_sum: compute_outer_product(position, position),
            flow_sum: flow,
            flow_product_sum: compute_outer_product(position, flow),
        }
    }

    pub fn compute_centroid(&self) -> DVec3 {
        self.position_sum / self.voxel_count
    }

    /// Computes the covariance of the positions, including the extent of each voxel.
    pub fn compute_covariance(&self) -> DMat3 {
        let centroid = self.compute_centroid();
        self.position_product_sum / self.voxel_count - compute_outer_product(centroid, centroid)
            + DMat3::IDENTITY * VOXEL_VARIANCE
    }

    /// Computes C^(-1/2), which maps the offset from a voxel to the centroid to its flow.
    pub fn compute_whitening_matrix(&self) -> DMat3 {
        let covariance = self.compute_covariance();
        let mut eigen = Matrix3::from(covariance.to_cols_array_2d()).symmetric_eigen();
        eigen.eigenvalues.apply(|variance| *variance = variance.max(VOXEL_VARIANCE).sqrt().recip());
        DMat3::from_cols_array_2d(&eigen.recompose().into())
    }

    /// Sums the inner product of the predicted flow with the flow that the region would have as one
    /// object. The latter has a fixed norm, so the partition of a set of voxels with the highest
    /// total score has the least squared error.
    pub fn compute_score(&self) -> f64 {
        let cross_moments =
            compute_outer_product(self.compute_centroid(), self.flow_sum) - self.flow_product_sum;
        let product = self.compute_whitening_matrix() * cross_moments;
        product.x_axis.x + product.y_axis.y + product.z_axis.z
    }
}

impl Add for RegionMoments {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            voxel_count: self.voxel_count + other.voxel_count,
            position_sum: self.position_sum + other.position_sum,
            position_product_sum: self.position_product_sum + other.position_product_sum,
            flow_sum: self.flow_sum + other.flow_sum,
            flow_product_sum: self.flow_product_sum + other.flow_product_sum,
        }
    }
}

impl AddAssign for RegionMoments {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}
