//! Measures the noise of a series from what a low-rank fit to each patch leaves unexplained.

use nalgebra::DMatrix;
use rayon::prelude::*;

use super::SeriesAnalysis;
use super::matrix::center_rows;
use super::patches::{
    LARGE_PATCH_LENGTHS, PatchGrid, TruncatedSvd, compute_gram_matrix, compute_noise_edge,
};
use crate::denoise::FrameInput;
use crate::noise::series_model::NoiseLevel;

/// The number of signal bins in a patch. Their widths grow geometrically.
const BIN_COUNT: usize = 12;
/// A bin with fewer degrees of freedom is dropped.
const MIN_DEGREES_OF_FREEDOM: f64 = 12.0;

/// The sums over the samples of one signal bin.
#[derive(Clone, Copy, Default)]
struct BinSums {
    weighted_signal: f64,
    energy: f64,
    degrees_of_freedom: f64,
    /// The sums of the powers 0 to 3 of the residuals.
    powers: [f64; 4],
    /// The factor by which the sum of centered cubes exceeds the third moment of the noise.
    cube_weight: f64,
}

impl BinSums {
    fn to_noise_level(self, correlation_volume: f64) -> Option<NoiseLevel> {
        let Self { weighted_signal, energy, degrees_of_freedom, powers, cube_weight } = self;
        let (mean, sigma) = (powers[1] / powers[0], (energy / degrees_of_freedom).sqrt());
        let cubes = powers[3] - 3.0 * mean * powers[2] + 2.0 * powers[0] * mean.powi(3);
        (degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM && energy > 0.0).then(|| NoiseLevel {
            signal: weighted_signal / degrees_of_freedom,
            sigma,
            skewness: (cube_weight >= MIN_DEGREES_OF_FREEDOM)
                .then(|| cubes / cube_weight / sigma.powi(3)),
            degrees_of_freedom: degrees_of_freedom / correlation_volume,
        })
    }
}

/// Counts the `eigenvalues` that exceed the Marchenko-Pastur edge for the noise that the smaller
/// ones imply, as in MP-PCA (Veraart et al. 2016).
fn count_signal_eigenvalues(
    eigenvalues: &[f64],
    [voxel_count, frame_count]: [usize; 2],
    correlation_volume: f64,
) -> usize {
    let max_rank = voxel_count.min(frame_count) - 1;
    let is_noise = |&rank: &usize| {
        let (rows, columns) = (voxel_count - rank, frame_count - rank);
        let variance = eigenvalues[rank..].iter().sum::<f64>() / (rows * columns) as f64;
        eigenvalues[rank] <= variance * compute_noise_edge(rows, columns, correlation_volume)
    };
    (0..max_rank).find(is_noise).unwrap_or(max_rank)
}

/// A low-rank fit to one patch. Its matrices have one row for each of `voxels`.
pub struct PatchFit {
    pub voxels: Vec<usize>,
    samples: DMatrix<f32>,
    residual: DMatrix<f32>,
    /// For each voxel and for each frame, 1 minus its leverage. Their product is the fraction of a
    /// sample's noise variance that remains in its residual.
    voxel_weights: Vec<f64>,
    frame_weights: Vec<f64>,
}

impl PatchFit {
    /// Fits the rows `voxels` of `matrix`. Returns `None` if they overflow.
    fn new(matrix: &DMatrix<f32>, voxels: Vec<usize>, correlation_volume: f64) -> Option<Self> {
        let samples = matrix.select_rows(&voxels);
        let ((voxel_count, frame_count), mut residual) = (samples.shape(), samples.clone());
        center_rows(&mut residual);
        let svd = TruncatedSvd::new(&residual, compute_gram_matrix(&residual), |eigenvalues| {
            count_signal_eigenvalues(
                eigenvalues,
                [voxel_count, frame_count - 1],
                correlation_volume,
            )
        })?;
        residual -= svd.scale_spatial_vectors(|value| value) * svd.temporal_vectors.transpose();
        let list_weights = |vectors: &DMatrix<f32>, mean_leverage: f64| -> Vec<f64> {
            let leverages = vectors.row_iter().map(|row| f64::from(row.norm_squared()));
            leverages.map(|leverage| (1.0 - mean_leverage - leverage).max(0.0)).collect()
        };
        let voxel_weights = list_weights(&svd.spatial_vectors, 0.0);
        let frame_weights = list_weights(&svd.temporal_vectors, 1.0 / frame_count as f64);
        Some(Self { voxels, samples, residual, voxel_weights, frame_weights })
    }

    /// Lists each voxel's sum of squared residuals, and its degrees of freedom.
    pub fn list_voxel_residuals(&self) -> Vec<[f64; 2]> {
        let total_frame_weight: f64 = self.frame_weights.iter().sum();
        let rows = self.residual.row_iter().zip(&self.voxel_weights);
        rows.map(|(row, weight)| [row.norm_squared().into(), weight * total_frame_weight]).collect()
    }

    /// Measures the stabilized sigma as a function of the signal, which is in the units of `frames`.
    pub fn measure_levels(
        &self,
        frames: &[FrameInput],
        correlation_volume: f64,
    ) -> Vec<NoiseLevel> {
        let Self { voxels, samples, residual, voxel_weights, frame_weights } = self;
        let (signal, voxel_residuals) = (samples - residual, self.list_voxel_residuals());
        let total_frame_weight: f64 = frame_weights.iter().sum();
        let total_weight = voxel_weights.iter().sum::<f64>() * total_frame_weight;
        let sigma = (f64::from(residual.norm_squared()) / total_weight).sqrt() as f32;
        // In a flat patch the fit varies only by noise, and all samples should share the first bin.
        let base = signal.min().max(signal.mean() - 1.5 * signal.variance().sqrt());
        let edges: [f32; BIN_COUNT - 1] =
            std::array::from_fn(|index| base + sigma * (0.5 * (index + 1) as f32).exp_m1());
        let mut bins = [BinSums::default(); BIN_COUNT];
        for (frame_index, frame_weight) in frame_weights.iter().enumerate() {
            // A residual has its own sample's variance with the weight `frame_weight`, and otherwise
            // that of the voxel's other frames, which is subtracted.
            let shared_fraction = frame_weight * (1.0 - frame_weight) / total_frame_weight;
            let frame_cube_weight = frame_weight * (2.0 * frame_weight - 1.0).max(0.0);
            for (row, (&voxel, voxel_weight)) in voxels.iter().zip(voxel_weights).enumerate() {
                // The leave-one-out fit selects the bin, as it is independent of the sample's noise.
                let value = f64::from(residual[(row, frame_index)]);
                let prediction = samples[(row, frame_index)]
                    - (value / (frame_weight * voxel_weight).max(0.1)) as f32;
                let bin = &mut bins[edges.iter().filter(|&&edge| prediction > edge).count()];
                let weight = frame_weight.powi(2) * voxel_weight;
                bin.weighted_signal += weight * f64::from(frames[frame_index].values[voxel]);
                bin.energy += value.powi(2) - shared_fraction * voxel_residuals[row][0];
                bin.degrees_of_freedom += weight;
                (0..4).for_each(|exponent| bin.powers[exponent] += value.powi(exponent as i32));
                bin.cube_weight += frame_cube_weight * voxel_weight.powi(3);
            }
        }
        bins.into_iter().filter_map(|bin| bin.to_noise_level(correlation_volume)).collect()
    }
}

/// Fits adjacent patches of `matrix`, and collects the results of `summarize_fit`.
pub fn fit_patches<T: Send>(
    matrix: &DMatrix<f32>,
    analysis: &SeriesAnalysis,
    correlation_volume: f64,
    summarize_fit: impl Fn(PatchFit) -> T + Sync,
) -> Vec<T> {
    let patch_grid = PatchGrid::new(analysis.slice_layout, LARGE_PATCH_LENGTHS, 1.0);
    let fit_patch = |patch_index| {
        let voxels = patch_grid.list_voxels(patch_index, &analysis.is_excluded)?;
        PatchFit::new(matrix, voxels, correlation_volume).map(&summarize_fit)
    };
    (0..patch_grid.get_patch_count()).into_par_iter().filter_map(fit_patch).collect()
}
