//! Estimators of a smooth background.

use glam::DVec3;
use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use super::smoothing::compute_local_means;
use crate::Grid;
use crate::analysis::coordinates::to_dvec3;
use crate::analysis::locate::fitting::{QUADRATIC_TERM_COUNTS, evaluate_monomials};
use crate::analysis::locate::geometry::FrameGeometry;
use crate::analysis::locate::statistics::{estimate_clipped_variance, iter_sample_rows};

/// The number of blocks along each axis whose means are fitted, for 1, 2 and 3 dimensions.
const BLOCK_COUNTS: [usize; 3] = [512, 32, 10];
/// A block whose residual exceeds this many standard deviations is an outlier.
const OUTLIER_THRESHOLD: f64 = 3.5;
/// The block means of a larger frame are computed from a subsample of at least this size.
const MAX_SAMPLE_COUNT: usize = 1 << 20;

/// Fits a quadratic polynomial to the block means of `values` by least squares with sigma clipping,
/// and evaluates it at every voxel.
pub fn fit_quadratic(values: &[f32], geometry: &FrameGeometry) -> Vec<f32> {
    let grid = geometry.grid;
    let center = (to_dvec3(grid.sizes()) - 1.0) / 2.0;
    let compute_terms = |voxel: DVec3| {
        evaluate_monomials(geometry.voxel_to_local * (voxel - center) / geometry.max_extent)
    };
    let block_count = BLOCK_COUNTS[geometry.dimension_count - 1];
    let block_sizes = grid.sizes().map(|size| size.div_ceil(block_count));
    let block_grid =
        Grid::from([0, 1, 2].map(|axis| grid.sizes()[axis].div_ceil(block_sizes[axis])));
    let mut blocks = vec![(DVec3::ZERO, 0.0, 0f64); block_grid.voxel_count()];
    for row in iter_sample_rows(grid, MAX_SAMPLE_COUNT) {
        let first_block =
            block_grid.linear_index([0, 1, 2].map(|axis| row[axis] / block_sizes[axis]));
        let mut voxel = to_dvec3(row);
        let segments = values[grid.linear_index(row)..][..grid.width].chunks(block_sizes[0]);
        for (segment, (moment, sum, count)) in segments.zip(&mut blocks[first_block..]) {
            for &value in segment {
                if !value.is_nan() {
                    (*moment, *sum, *count) =
                        (*moment + voxel, *sum + f64::from(value), *count + 1.0);
                }
                voxel.x += 1.0;
            }
        }
    }
    blocks.retain(|&(_, _, count)| count > 0.0);

    let term_count = QUADRATIC_TERM_COUNTS[geometry.dimension_count - 1];
    let rows = blocks.iter().flat_map(|&(moment, _, count)| {
        compute_terms(moment / count).map(|term| term * count.sqrt()).into_iter().take(term_count)
    });
    let design = DMatrix::from_row_iterator(blocks.len(), term_count, rows);
    let means = DVector::from_iterator(
        blocks.len(),
        blocks.iter().map(|&(_, sum, count)| sum / count.sqrt()),
    );
    let (mut inlier_design, mut coefficients) = (design.clone(), DVector::zeros(term_count));
    for _ in 0..4 {
        // The ridge term resolves collinear terms, as along an axis of length 2.
        let normal_matrix =
            inlier_design.transpose() * &design + DMatrix::identity(term_count, term_count) * 1e-9;
        coefficients =
            normal_matrix.lu().solve(&inlier_design.tr_mul(&means)).unwrap_or(coefficients);
        let residuals: Vec<f32> =
            (&means - &design * &coefficients).iter().map(|&value| value as f32).collect();
        let limit = (OUTLIER_THRESHOLD * estimate_clipped_variance(&residuals).sqrt()) as f32;
        inlier_design.copy_from(&design);
        for row in (0..blocks.len()).filter(|&row| residuals[row].abs() > limit) {
            inlier_design.row_mut(row).fill(0.0);
        }
    }

    let mut polynomial = vec![0.0; values.len()];
    polynomial.par_chunks_mut(grid.width).enumerate().with_min_len(64).for_each(
        |(row_index, row)| {
            let start = to_dvec3(grid.unravel_index(row_index * grid.width));
            let [first, second, third] = [0.0, 1.0, 2.0].map(|x| {
                let terms = compute_terms(start.with_x(x));
                terms
                    .iter()
                    .zip(&coefficients)
                    .map(|(term, coefficient)| term * coefficient)
                    .sum::<f64>()
            });
            // Forward differences evaluate the parabola along the row.
            let (mut value, mut slope, curvature) =
                (first, second - first, third - 2.0 * second + first);
            for target in row {
                *target = value as f32;
                (value, slope) = (value + slope, slope + curvature);
            }
        },
    );
    polynomial
}

/// Smooths `values` with a Gaussian of `width` local units. Adding the smoothed residual (Tukey's
/// twicing) removes the bias where the background is curved.
pub fn fit_low_pass(values: &[f32], width: f64, geometry: &FrameGeometry) -> Vec<f32> {
    let smooth = |values: &[f32]| {
        compute_local_means(values, geometry.grid, geometry.convert_to_voxels(width))
    };
    let means = smooth(values);
    let residual: Vec<f32> = values.iter().zip(&means).map(|(value, mean)| value - mean).collect();
    means.iter().zip(smooth(&residual)).map(|(mean, correction)| mean + correction).collect()
}
