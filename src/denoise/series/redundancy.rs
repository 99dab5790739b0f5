//! Decides whether the frames of a window share enough to be denoised jointly.

use nalgebra::{DMatrix, DVector};
use pgdl_image::statistics::estimate_robust_std;

use super::SeriesAnalysis;
use super::matrix::TemporalBasis;
use crate::noise::smoothstep;

/// The number of Haar coefficients that are sampled per scale.
const COEFFICIENT_COUNT: usize = 4096;
/// Frames share a noise model if the quartiles of their sigmas differ by less than this factor.
const MAX_SIGMA_RATIO: f32 = 1.5;
/// Without structure both bases have the same cost up to sampling error, and the joint one is used.
/// If even its weak components hold signal, it must be sparser by the second ratio.
const MAX_COST_RATIOS: [f64; 2] = [1.02, 0.8];

/// Samples the in-plane Haar coefficients of two adjacent blocks of `block_length` voxels a side.
/// The result has one column per frame.
fn sample_haar_coefficients(
    matrix: &DMatrix<f32>,
    analysis: &SeriesAnalysis,
    block_length: usize,
) -> DMatrix<f32> {
    let (layout, grid) = (analysis.slice_layout, analysis.slice_layout.image_grid());
    let [first_axis, second_axis, _] = layout.swap_axes([0, 1, 2]);
    let mut valid_voxels: Vec<usize> =
        (0..matrix.nrows()).filter(|&index| !analysis.is_excluded[index]).collect();
    valid_voxels = valid_voxels
        .iter()
        .copied()
        .step_by((valid_voxels.len() / COEFFICIENT_COUNT) | 1)
        .collect();
    let list_support = |(sample_index, &origin): (usize, &usize)| {
        let axes = if sample_index % 2 == 0 {
            [first_axis, second_axis]
        } else {
            [second_axis, first_axis]
        };
        let (position, [along, across]) = (grid.unravel_index(origin), axes);
        let is_inside = position[along] + 2 * block_length <= grid.sizes()[along]
            && position[across] + block_length <= grid.sizes()[across];
        let get_voxel = |index: usize| {
            origin
                + index / block_length * grid.strides()[along]
                + index % block_length * grid.strides()[across]
        };
        let voxels: Vec<usize> = (0..2 * block_length * block_length).map(get_voxel).collect();
        (is_inside && voxels.iter().all(|&voxel| !analysis.is_excluded[voxel])).then_some(voxels)
    };
    let supports: Vec<Vec<usize>> =
        valid_voxels.iter().enumerate().filter_map(list_support).collect();
    DMatrix::from_fn(supports.len(), matrix.ncols(), |row, column| {
        let (first, second) = supports[row].split_at(block_length * block_length);
        let differences =
            first.iter().zip(second).map(|(&a, &b)| matrix[(a, column)] - matrix[(b, column)]);
        differences.sum::<f32>() / (supports[row].len() as f32).sqrt()
    })
}

/// Computes an upper bound on the sigma of each frame of `matrix`, from its finest Haar coefficients:
/// the smaller of their spread and of the residual of their regression on the other frames.
pub fn bound_frame_sigmas(matrix: &DMatrix<f32>, analysis: &SeriesAnalysis) -> Option<Vec<f32>> {
    let (coefficients, frame_count) =
        (sample_haar_coefficients(matrix, analysis, 1), matrix.ncols());
    let basis = TemporalBasis::new(&coefficients, coefficients.nrows())?;
    let bound_sigma = |frame_index: usize| {
        let loadings = basis.vectors.row(frame_index);
        let terms = loadings.iter().zip(&basis.variances);
        let precision: f64 = terms.map(|(&x, variance)| f64::from(x * x) / (variance + 0.01)).sum();
        let regression_sigma = ((1.0 - 1.0 / frame_count as f64) / precision).sqrt();
        // Sparse photons have no robust standard deviation.
        match estimate_robust_std(coefficients.column(frame_index).as_slice()) {
            0.0 => regression_sigma as f32,
            sigma => sigma.min(regression_sigma) as f32,
        }
    };
    Some((0..frame_count).map(bound_sigma).collect())
}

/// Returns whether most of the frames' `sigmas` are about equal.
fn has_common_sigma(mut sigmas: Vec<f32>) -> bool {
    sigmas.sort_by(f32::total_cmp);
    let [low, high] =
        [sigmas.len() / 4, sigmas.len() - 1 - sigmas.len() / 4].map(|index| sigmas[index]);
    log::debug!("the quartiles of the frames' sigmas are {low:.2} and {high:.2}");
    high < MAX_SIGMA_RATIO * low
}

/// Returns whether the frames of `matrix`, whose noise has unit variance, have a common sigma and
/// are at least as sparse in `basis` as they are one by one.
pub fn has_redundant_frames(
    matrix: &DMatrix<f32>,
    basis: &TemporalBasis,
    analysis: &SeriesAnalysis,
) -> bool {
    if !bound_frame_sigmas(matrix, analysis).is_some_and(has_common_sigma) {
        return false;
    }
    let compute_cost = |coefficients: &DMatrix<f32>| {
        let costs = coefficients.iter().map(|x| f64::from((0.25 * x * x).ln_1p()));
        costs.sum::<f64>() / coefficients.len().max(1) as f64
    };
    let (mut frame_cost, mut joint_cost) = (0.0, 0.0);
    for block_length in [1, 2, 4] {
        let coefficients = sample_haar_coefficients(matrix, analysis, block_length);
        frame_cost += compute_cost(&coefficients) / block_length as f64;
        joint_cost += compute_cost(&(coefficients * &basis.vectors)) / block_length as f64;
    }
    log::debug!("the sparsity cost is {joint_cost:.3} jointly and {frame_cost:.3} frame by frame");
    let full_rank_weight = smoothstep(1.15, 1.35, basis.variances[basis.get_noise_index()]);
    let max_ratio =
        MAX_COST_RATIOS[0] + full_rank_weight * (MAX_COST_RATIOS[1] - MAX_COST_RATIOS[0]);
    // Isolated photons are sparse in each frame, although they are noise.
    joint_cost < max_ratio * frame_cost || analysis.invalid_masks[0].zero_count_value.is_some()
}

/// Returns whether the frames share a scene, `mean_image`, and otherwise differ by components of
/// equal variance. Those are noise even if they look like texture, because motion would give a
/// decaying spectrum.
pub fn has_static_scene(
    mean_image: &DMatrix<f32>,
    basis: &TemporalBasis,
    analysis: &SeriesAnalysis,
) -> bool {
    let voxels = mean_image.iter().zip(&analysis.sigma_factors).zip(&analysis.is_excluded);
    let values = voxels
        .filter(|(_, is_excluded)| !**is_excluded)
        .map(|((value, factor), _)| f64::from(value * factor));
    let scene_variance = DVector::from_vec(values.collect()).variance();
    let [strong, weak] =
        [basis.variances.len() / 4, basis.get_noise_index()].map(|index| basis.variances[index]);
    strong < 1.3 * weak && scene_variance > 2.0 * weak
}
