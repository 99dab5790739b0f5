//! Tests whether the removed signal, the input minus the result, is consistent with noise alone.
//!
//! The tests use no noise model. Each compares the removed signal with an upper bound on the noise
//! that is measured in the input, block by block.

use pgdl_core::ensure;
use pgdl_image::statistics::compute_quantiles;
use rayon::prelude::*;
use serde::Serialize;

use crate::error::StudyError;
use crate::inference::SliceLayout;
use crate::{Grid, Image, Result};

/// The edge length of a block in 2D and in 3D. Both blocks have 64 voxels.
const BLOCK_SIZES: [usize; 2] = [8, 4];
/// With fewer blocks, sampling error alone can raise a ratio to [`Removed::MAX_RATIO`].
const MIN_BLOCK_COUNT: usize = 16;
/// The fraction of the blocks that may exceed a bound. It sets the smallest detectable region.
const TAIL_FRACTION: f64 = 0.02;
/// The fraction of the blocks, smoothest result first, in which the noise correlation is measured.
const SMOOTH_FRACTION: f64 = 0.1;
/// A block is flat if the Laplacian of the removed signal has at least this fraction of the energy
/// of the input's Laplacian.
const FLAT_ENERGY_FRACTION: f64 = 0.75;

/// The outcome of the tests on the removed signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Both ratios are at most [`Removed::MAX_RATIO`].
    Passed,
    /// The local ratio is within the limit, but the image has no flat region to compare with.
    Inconclusive,
    /// A ratio exceeds the limit: anatomy was probably removed.
    Failed,
}

/// The ratios of the removed signal's standard deviation to two upper bounds on the noise sigma.
///
/// A ratio is about 1 or less if only noise was removed. It is the 98th percentile over the image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Removed {
    /// The outcome of comparing both ratios with [`Removed::MAX_RATIO`].
    pub verdict: Verdict,
    /// The ratio to the input's highest frequencies in the same region. It detects over-smoothing.
    pub local_ratio: f64,
    /// The ratio to the highest noise sigma in flat regions, or `None` if there are none. It
    /// detects fine texture that was removed as noise.
    pub flat_ratio: Option<f64>,
    /// The center of the block in which the larger of the two ratios has its maximum.
    pub peak_voxel: [usize; 3],
}

impl Removed {
    /// The highest ratio that passes.
    pub const MAX_RATIO: f64 = 1.4;

    /// Compares the first frames of `input` and `result`, which may come from any denoiser.
    ///
    /// Non-finite voxels are ignored. Returns `None` if fewer than about 1000 voxels were changed,
    /// and [`StudyError::GridMismatch`] if the grids differ.
    pub fn measure(input: &Image, result: &Image) -> Result<Option<Self>> {
        let (input_grid, result_grid) = (input.grid(), result.grid());
        ensure!(input_grid == result_grid, StudyError::GridMismatch { input_grid, result_grid });
        Ok(Self::measure_frame(
            input.get_broadcast_frame(0),
            result.get_broadcast_frame(0),
            input_grid,
            SliceLayout::from_header(input.header()),
            |_| true,
        ))
    }

    /// Returns whether the verdict is [`Verdict::Passed`].
    pub fn looks_like_noise(&self) -> bool {
        self.verdict == Verdict::Passed
    }

    /// Compares the frames `input` and `result` on the voxels whose linear index satisfies
    /// `is_valid`. Returns `None` if there are fewer than [`MIN_BLOCK_COUNT`] measurable blocks.
    pub(super) fn measure_frame(
        input: &[f32],
        result: &[f32],
        grid: Grid,
        slice_layout: SliceLayout,
        is_valid: impl Fn(usize) -> bool + Sync,
    ) -> Option<Self> {
        let blocks = measure_blocks(input, result, grid, slice_layout, is_valid);
        if blocks.len() < MIN_BLOCK_COUNT {
            return None;
        }
        let local_ratios = compute_local_ratios(&blocks);
        let flat_ratios = compute_flat_ratios(&blocks);
        let compute_tail_quantile =
            |ratios: &[f64]| compute_quantiles(&mut ratios.to_vec(), [1.0 - TAIL_FRACTION])[0];
        let local_ratio = compute_tail_quantile(&local_ratios);
        let flat_ratio = flat_ratios.as_deref().map(compute_tail_quantile);
        let (larger_ratio, block_ratios) = match flat_ratio.zip(flat_ratios) {
            Some((ratio, ratios)) if ratio > local_ratio => (ratio, ratios),
            _ => (local_ratio, local_ratios),
        };
        let verdict = match flat_ratio {
            _ if larger_ratio > Self::MAX_RATIO => Verdict::Failed,
            Some(_) => Verdict::Passed,
            None => Verdict::Inconclusive,
        };
        let (peak_block, _) = blocks.iter().zip(block_ratios).max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Self { verdict, local_ratio, flat_ratio, peak_voxel: peak_block.center })
    }
}

/// Statistics of one block. The variances are taken about the block's mean, so a smooth bias
/// correction does not contribute to them.
#[derive(Clone, Copy)]
struct BlockStatistics {
    center: [usize; 3],
    input_variance: f64,
    result_variance: f64,
    removed_variance: f64,
    /// The variance of white noise that has the input's energy at the highest frequencies.
    high_frequency_variance: f64,
    /// Whether the result retains little of the input's detail; see [`FLAT_ENERGY_FRACTION`].
    is_flat: bool,
    /// The mean of `removed_variance` over this block and its neighbors.
    mean_removed_variance: f64,
    /// The mean of `high_frequency_variance` over this block and its neighbors.
    mean_high_frequency_variance: f64,
}

/// Computes each block's ratio of the removed signal to the noise sigma that the input's highest
/// frequencies imply.
///
/// Anatomy has less energy at the highest frequencies than at lower ones, whereas noise has a fixed
/// proportion there, independent of its local sigma. That proportion is measured where the result
/// is smoothest, and it is 1 for white noise.
fn compute_local_ratios(blocks: &[BlockStatistics]) -> Vec<f64> {
    let compute_roughness =
        |block: &BlockStatistics| block.result_variance / block.mean_removed_variance;
    let mut roughnesses: Vec<f64> = blocks.iter().map(compute_roughness).collect();
    let [max_roughness] = compute_quantiles(&mut roughnesses, [SMOOTH_FRACTION]);
    let mut correlation_factors: Vec<f64> = blocks
        .iter()
        .filter(|block| compute_roughness(block) <= max_roughness)
        .map(|block| block.input_variance / block.high_frequency_variance)
        .collect();
    let correlation_factor = compute_quantiles(&mut correlation_factors, [0.5])[0].max(1.0);
    let compute_ratio = |block: &BlockStatistics| {
        let noise_variance = correlation_factor * block.mean_high_frequency_variance;
        (block.mean_removed_variance / noise_variance).sqrt()
    };
    blocks.iter().map(compute_ratio).collect()
}

/// Computes each block's ratio of the removed signal to the highest noise sigma in flat blocks.
/// Returns `None` if too few blocks are flat.
///
/// Noise can be measured in isolation only in flat blocks. The image gives no evidence for a higher
/// sigma elsewhere, even if the removed signal is white there.
fn compute_flat_ratios(blocks: &[BlockStatistics]) -> Option<Vec<f64>> {
    let mut flat_variances: Vec<f64> =
        blocks.iter().filter(|block| block.is_flat).map(|block| block.removed_variance).collect();
    if (flat_variances.len() as f64) < TAIL_FRACTION * blocks.len() as f64 {
        return None;
    }
    let [variance_bound] = compute_quantiles(&mut flat_variances, [1.0 - TAIL_FRACTION]);
    Some(blocks.iter().map(|block| (block.removed_variance / variance_bound).sqrt()).collect())
}

/// One voxel of a stencil that is 3 voxels wide along each spatial axis.
struct StencilTap {
    /// The linear index relative to the stencil's first voxel.
    offset: usize,
    laplacian_weight: f64,
    /// The weight in the unit-norm product of the second differences along all spatial axes.
    high_frequency_weight: f64,
}

/// Builds the taps of the Laplacian and of the high-pass filter along `spatial_axes` of `grid`.
fn build_stencil(grid: Grid, spatial_axes: [bool; 3]) -> Vec<StencilTap> {
    let iter_axes = || (0..3).filter(|&axis| spatial_axes[axis]);
    let dimension_count = iter_axes().count() as i32;
    let build_tap = |position: [usize; 3]| {
        let central_axis_count = iter_axes().filter(|&axis| position[axis] == 1).count() as i32;
        StencilTap {
            offset: grid.linear_index(position),
            laplacian_weight: match dimension_count - central_axis_count {
                0 => -2.0 * f64::from(dimension_count),
                1 => 1.0,
                _ => 0.0,
            },
            high_frequency_weight: (-2f64).powi(central_axis_count)
                / 6f64.sqrt().powi(dimension_count),
        }
    };
    Grid::from(spatial_axes.map(|is_spatial| if is_spatial { 3 } else { 1 }))
        .iter_positions()
        .map(build_tap)
        .collect()
}

/// Divides `grid` into blocks, and computes the statistics of those in which at least half of the
/// voxels are valid and `result` differs from `input`.
fn measure_blocks(
    input: &[f32],
    result: &[f32],
    grid: Grid,
    slice_layout: SliceLayout,
    is_valid: impl Fn(usize) -> bool + Sync,
) -> Vec<BlockStatistics> {
    let is_valid =
        |index: usize| is_valid(index) && input[index].is_finite() && result[index].is_finite();
    let spatial_axes = slice_layout.spatial_axes();
    let block_size = BLOCK_SIZES[slice_layout.dimension_count() - 2];
    let (stencil, radii) = (build_stencil(grid, spatial_axes), spatial_axes.map(usize::from));
    let interior_sizes = [0, 1, 2].map(|axis| grid.sizes()[axis].saturating_sub(2 * radii[axis]));
    let block_counts = [0, 1, 2]
        .map(|axis| interior_sizes[axis] / if spatial_axes[axis] { block_size } else { 1 });
    let lattice = Grid::from(block_counts);

    let measure_block = |block_index: usize| {
        let position = lattice.unravel_index(block_index);
        let [start, end] = [0, 1].map(|corner| {
            [0, 1, 2]
                .map(|axis| (position[axis] + corner) * interior_sizes[axis] / block_counts[axis])
        });
        let block_grid = Grid::from([0, 1, 2].map(|axis| end[axis] - start[axis]));
        let mut samples: Vec<[f64; 3]> = Vec::with_capacity(block_grid.voxel_count());
        let (mut high_frequency_energy, mut input_energy, mut removed_energy) = (0.0, 0.0, 0.0);
        for voxel_offset in block_grid.iter_positions() {
            let stencil_start = grid.linear_index(start) + grid.linear_index(voxel_offset);
            if !stencil.iter().all(|tap| is_valid(stencil_start + tap.offset)) {
                continue;
            }
            let read_sample = |offset: usize| {
                let [input_value, result_value] =
                    [input, result].map(|frame| f64::from(frame[stencil_start + offset]));
                [input_value, result_value, input_value - result_value]
            };
            let (mut high_pass, mut input_laplacian, mut removed_laplacian) = (0.0, 0.0, 0.0);
            for tap in &stencil {
                let [input_value, _, removed_value] = read_sample(tap.offset);
                high_pass += tap.high_frequency_weight * input_value;
                input_laplacian += tap.laplacian_weight * input_value;
                removed_laplacian += tap.laplacian_weight * removed_value;
            }
            high_frequency_energy += high_pass * high_pass;
            input_energy += input_laplacian * input_laplacian;
            removed_energy += removed_laplacian * removed_laplacian;
            samples.push(read_sample(grid.linear_index(radii)));
        }
        let sample_count = samples.len() as f64;
        let [input_variance, result_variance, removed_variance] = [0, 1, 2].map(|component| {
            let values = samples.iter().map(|sample| sample[component]);
            let mean = values.clone().sum::<f64>() / sample_count;
            values.map(|value| (value - mean).powi(2)).sum::<f64>() / sample_count
        });
        let is_measurable = 2 * samples.len() >= block_grid.voxel_count()
            && input_variance > 0.0
            && removed_variance > 0.0
            && high_frequency_energy > 0.0;
        is_measurable.then(|| BlockStatistics {
            center: [0, 1, 2].map(|axis| (start[axis] + end[axis]) / 2 + radii[axis]),
            input_variance,
            result_variance,
            removed_variance,
            high_frequency_variance: high_frequency_energy / sample_count,
            is_flat: removed_energy >= FLAT_ENERGY_FRACTION * input_energy,
            mean_removed_variance: 0.0,
            mean_high_frequency_variance: 0.0,
        })
    };
    let blocks: Vec<Option<BlockStatistics>> =
        (0..lattice.voxel_count()).into_par_iter().map(measure_block).collect();
    average_neighbors(&blocks, lattice, radii)
}

/// Sets the `mean_*` fields of each of `blocks` to the means over the blocks within `radii` of it
/// in `lattice`, and drops the `None` entries.
fn average_neighbors(
    blocks: &[Option<BlockStatistics>],
    lattice: Grid,
    radii: [usize; 3],
) -> Vec<BlockStatistics> {
    let averaged_blocks = lattice.iter_positions().zip(blocks).filter_map(|(position, block)| {
        let block = (*block)?;
        let start = [0, 1, 2].map(|axis| position[axis].saturating_sub(radii[axis]));
        let window_sizes = [0, 1, 2].map(|axis| {
            (position[axis] + radii[axis] + 1).min(lattice.sizes()[axis]) - start[axis]
        });
        let neighbors: Vec<&BlockStatistics> = Grid::from(window_sizes)
            .iter_positions()
            .filter_map(|offset| {
                blocks[lattice.linear_index(start) + lattice.linear_index(offset)].as_ref()
            })
            .collect();
        let compute_mean = |get_field: fn(&BlockStatistics) -> f64| {
            neighbors.iter().copied().map(get_field).sum::<f64>() / neighbors.len() as f64
        };
        Some(BlockStatistics {
            mean_removed_variance: compute_mean(|neighbor| neighbor.removed_variance),
            mean_high_frequency_variance: compute_mean(|neighbor| neighbor.high_frequency_variance),
            ..block
        })
    });
    averaged_blocks.collect()
}
