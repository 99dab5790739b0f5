//! Family-wise p-values of peaks and clusters, from random field theory.

use std::f64::consts::LN_2;

use pgdl_image::statistics::{TARGET_SAMPLE_COUNT, estimate_robust_std};

use super::distribution::StatisticDistribution;
use crate::Grid;
use crate::analysis::locate::statistics::iter_sample_indices;

/// With fewer differences along an axis, the smoothness cannot be estimated.
const MIN_DIFFERENCE_COUNT: usize = 16;
/// The range of the correlation of adjacent voxels. The lower limit is a FWHM of one voxel.
const CORRELATION_RANGE: [f64; 2] = [0.25, 0.999];
/// The Euler characteristic counts clusters only at thresholds with a smaller tail probability.
const MAX_TAIL_PROBABILITY: f64 = 0.026;

/// Estimates the correlation of adjacent voxels along each axis, from the differences of `values`,
/// whose noise has variance 1. Returns `None` if too few of them are not NaN, or they are constant.
pub fn estimate_correlation(values: &[f32], grid: Grid) -> Option<[f64; 3]> {
    let valid_indices: Vec<usize> =
        (0..values.len()).filter(|&index| !values[index].is_nan()).collect();
    let mut correlations = [0.0; 3];
    for axis in (0..3).filter(|&axis| grid.sizes()[axis] > 1) {
        let differences: Vec<f32> = iter_sample_indices(valid_indices.len(), TARGET_SAMPLE_COUNT)
            .map(|rank| valid_indices[rank])
            .filter(|&index| grid.unravel_index(index)[axis] > 0)
            .map(|index| values[index] - values[index - grid.strides()[axis]])
            .filter(|difference| !difference.is_nan())
            .collect();
        let semivariance = estimate_robust_std(&differences).powi(2) / 2.0;
        if differences.len() < MIN_DIFFERENCE_COUNT || semivariance == 0.0 {
            return None;
        }
        correlations[axis] = (1.0 - semivariance).clamp(0.0, CORRELATION_RANGE[1]);
    }
    Some(correlations)
}

/// Computes the FWHM in voxels of the Gaussian blur that gives adjacent voxels this `correlation`.
pub fn compute_fwhm(correlation: f64) -> f64 {
    (-2.0 * LN_2 / correlation.max(CORRELATION_RANGE[0]).ln()).sqrt()
}

/// The null model of a map in its search region. All p-values are two-sided.
pub struct RandomField {
    distribution: StatisticDistribution,
    voxel_count: f64,
    dimension_count: usize,
    /// The resel counts of the search region in 0 to 3 dimensions, if the smoothness is known.
    resel_counts: Option<[f64; 4]>,
}

impl RandomField {
    /// `is_searched` marks the search region, and `correlation` is that of adjacent voxels.
    pub fn new(
        distribution: StatisticDistribution,
        is_searched: &[bool],
        grid: Grid,
        correlation: Option<[f64; 3]>,
    ) -> Self {
        Self {
            distribution,
            voxel_count: is_searched.iter().filter(|&&is_searched| is_searched).count() as f64,
            dimension_count: grid.sizes().iter().filter(|&&size| size > 1).count().max(1),
            resel_counts: correlation
                .map(|correlation| count_resels(is_searched, grid, correlation.map(compute_fwhm))),
        }
    }

    /// Computes the expected number of clusters of one sign above `threshold`, if that is known.
    fn compute_expected_cluster_count(&self, threshold: f64) -> Option<f64> {
        let densities = self.distribution.compute_euler_densities(threshold);
        let resel_counts = self.resel_counts.filter(|_| densities[0] < MAX_TAIL_PROBABILITY)?;
        let euler_characteristic: f64 = resel_counts
            .iter()
            .zip(densities)
            .map(|(count, density)| count * density.max(0.0))
            .sum();
        // The theory assumes a continuous field, but each cluster has at least one voxel.
        Some(euler_characteristic.min(self.voxel_count * densities[0]))
    }

    /// Computes the probability that noise has a voxel of at least this `magnitude`. Without a
    /// smoothness, this is the Bonferroni bound.
    pub fn compute_peak_p(&self, magnitude: f64) -> f64 {
        match self.compute_expected_cluster_count(magnitude) {
            Some(count) => -(-2.0 * count).exp_m1(),
            None => {
                (2.0 * self.voxel_count * self.distribution.compute_tail_probability(magnitude))
                    .min(1.0)
            }
        }
    }

    /// Computes the probability that noise has a cluster of at least `voxel_count` voxels above
    /// `threshold` (Friston et al., 1994), or `None` if the theory does not apply.
    pub fn compute_cluster_p(&self, voxel_count: usize, threshold: f64) -> Option<f64> {
        let cluster_count = self.compute_expected_cluster_count(threshold)?;
        if cluster_count <= 0.0 {
            return Some(0.0);
        }
        let mean_size = self.voxel_count * self.distribution.compute_tail_probability(threshold)
            / cluster_count;
        let half_dimension = self.dimension_count as f64 / 2.0;
        let exponent = (libm::tgamma(half_dimension + 1.0) * voxel_count as f64 / mean_size)
            .powf(half_dimension.recip());
        Some(-(-2.0 * cluster_count * (-exponent).exp()).exp_m1())
    }
}

/// Computes the resel counts of the lattice region `is_searched`, for `fwhms` in voxels (Worsley et
/// al., 1996). Sets of axes and the corners of a cell are bit masks.
fn count_resels(is_searched: &[bool], grid: Grid, fwhms: [f64; 3]) -> [f64; 4] {
    let iter_axes = |axes: usize| (0..3).filter(move |axis| axes >> axis & 1 == 1);
    // For each set of axes, the number of points, edges, faces or cubes that they span.
    let mut cell_counts = [0.0; 8];
    for (index, position) in
        grid.iter_positions().enumerate().filter(|&(index, _)| is_searched[index])
    {
        let has_corner: [bool; 8] = std::array::from_fn(|corner| {
            iter_axes(corner).all(|axis| position[axis] + 1 < grid.sizes()[axis])
                && is_searched
                    [index + iter_axes(corner).map(|axis| grid.strides()[axis]).sum::<usize>()]
        });
        for (axes, count) in cell_counts.iter_mut().enumerate() {
            *count += f64::from((0..8).all(|corner| corner & axes != corner || has_corner[corner]));
        }
    }
    let mut resel_counts = [0.0; 4];
    for axes in 0..8usize {
        let supersets = (0..8usize).filter(|superset| superset & axes == axes);
        let count: f64 = supersets
            .map(|superset| {
                cell_counts[superset] * (-1f64).powi((superset ^ axes).count_ones() as i32)
            })
            .sum();
        resel_counts[axes.count_ones() as usize] +=
            count / iter_axes(axes).map(|axis| fwhms[axis]).product::<f64>();
    }
    // Holes make the lower-dimensional counts negative, which would not be conservative.
    resel_counts.map(|count| count.max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resel_counts_of_a_box_are_its_intrinsic_volumes() {
        let grid = Grid::volume(9, 7, 5);
        assert_eq!(
            count_resels(&vec![true; grid.voxel_count()], grid, [2.0; 3]),
            [1.0, 9.0, 26.0, 24.0]
        );
    }
}
