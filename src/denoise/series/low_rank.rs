//! Finds the signal that is of low rank only locally, by shrinking the singular values of patches.

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use super::SeriesAnalysis;
use super::matrix::iter_frames_mut;
use super::patches::{
    LARGE_PATCH_LENGTHS, PatchGrid, TruncatedSvd, compute_gram_matrix, compute_noise_edge,
};
use crate::noise::compute_correlation_volume;

/// The side lengths, in 2D and in 3D, of the patches that find a few voxels with their own time course.
const SMALL_PATCH_LENGTHS: [usize; 2] = [4, 3];

/// The estimated signal of a patch, as the product of two matrices with one column per component.
struct PatchSignal {
    voxels: Vec<usize>,
    spatial_factors: DMatrix<f32>,
    temporal_factors: DMatrix<f32>,
}

/// Estimates the signal in the rows `voxels` of `residual`. Returns `None` if there is none.
fn estimate_patch_signal(
    residual: &DMatrix<f32>,
    voxels: &[usize],
    correlation_volume: f64,
) -> Option<PatchSignal> {
    let patch = residual.select_rows(voxels);
    let (spatial, temporal) = (patch.nrows() as f64, patch.ncols() as f64 * correlation_volume);
    let edge = compute_noise_edge(patch.nrows(), patch.ncols(), correlation_volume);
    // The largest eigenvalue of noise has a Tracy-Widom distribution, with this scale.
    let fluctuation = edge.sqrt() * (spatial.sqrt().recip() + temporal.sqrt().recip()).cbrt();
    let (threshold, gram_matrix) = (1.02 * edge + 1.5 * fluctuation, compute_gram_matrix(&patch));
    // Most patches hold only noise, which a Cholesky factorization proves at a tenth of the cost.
    let size = gram_matrix.nrows();
    if (DMatrix::from_diagonal_element(size, size, threshold) - &gram_matrix).cholesky().is_some() {
        return None;
    }
    let svd = TruncatedSvd::new(&patch, gram_matrix, |eigenvalues| {
        eigenvalues.partition_point(|&eigenvalue| eigenvalue > threshold)
    })?;
    // The optimal shrinker for the operator norm (Gavish and Donoho 2017), which estimates the
    // noise-free singular value. That for the Frobenius norm would reduce weak effects more.
    let spatial_factors = svd.scale_spatial_vectors(|value| {
        let excess = value * value - spatial - temporal;
        (0.5 * (excess + (excess * excess - 4.0 * spatial * temporal).sqrt())).sqrt()
    });
    Some(PatchSignal {
        voxels: voxels.to_vec(),
        spatial_factors,
        temporal_factors: svd.temporal_vectors,
    })
}

/// Subtracts the locally low-rank signal from `residual`, whose noise has unit variance.
pub fn subtract_local_signal(residual: &mut DMatrix<f32>, analysis: &SeriesAnalysis) {
    let layout = analysis.slice_layout;
    subtract_patch_signals(
        residual,
        analysis,
        &PatchGrid::new(layout, LARGE_PATCH_LENGTHS, 0.67),
        1.0,
    );
    // A small structure is found only by the patches that cover all of it, so those weigh more.
    subtract_patch_signals(
        residual,
        analysis,
        &PatchGrid::new(layout, SMALL_PATCH_LENGTHS, 0.55),
        4.0,
    );
}

/// Subtracts from `residual` the mean of the signal estimates of the patches that overlap each
/// voxel. A patch with signal has `signal_weight`, and the others 1.
fn subtract_patch_signals(
    residual: &mut DMatrix<f32>,
    analysis: &SeriesAnalysis,
    patch_grid: &PatchGrid,
    signal_weight: f32,
) {
    let correlation_volume = compute_correlation_volume(analysis.noise.correlation());
    let iter_patches = || 0..patch_grid.get_patch_count();
    let list_voxels = |patch_index| patch_grid.list_voxels(patch_index, &analysis.is_excluded);
    let signals: Vec<PatchSignal> = iter_patches()
        .into_par_iter()
        .filter_map(|index| {
            estimate_patch_signal(residual, &list_voxels(index)?, correlation_volume)
        })
        .collect();
    let mut total_weights = vec![0.0f32; residual.nrows()];
    iter_patches().filter_map(list_voxels).flatten().for_each(|voxel| total_weights[voxel] += 1.0);
    for &voxel in signals.iter().flat_map(|signal| &signal.voxels) {
        total_weights[voxel] += signal_weight - 1.0;
    }
    iter_frames_mut(residual).enumerate().for_each(|(frame_index, frame)| {
        for PatchSignal { voxels, spatial_factors, temporal_factors } in &signals {
            let values: DVector<f32> =
                spatial_factors * temporal_factors.row(frame_index).transpose();
            for (&voxel, value) in voxels.iter().zip(&values) {
                frame[voxel] -= signal_weight * value / total_weights[voxel];
            }
        }
    });
}
