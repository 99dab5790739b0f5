//! Detects invalid voxels, which contain no measurement: NaN, infinities, and masked, padded or
//! saturated regions.

use pgdl_core::ensure;
use pgdl_image::statistics::{compute_median, is_mask_value_set};
use rayon::prelude::*;

use super::ChunkPlacement;
use super::block_sample::BlockPlan;
use super::blocks::{compute_block_offsets, iter_block_starts, list_block_sizes};
use super::cells::CellLayout;
use crate::error::DenoiseError;
use crate::inference::MIN_VOLUME_EXTENT;
use crate::{Grid, Result};

/// Masks, padding and saturation use few distinct values. Constant regions with more values than
/// this indicate a piecewise constant image.
const MAX_FILL_VALUE_COUNT: usize = 8;

/// The invalid voxels of an image, which denoising leaves unchanged.
#[derive(Clone)]
pub struct InvalidMask {
    pub is_invalid: Vec<bool>,
    /// Whether the image consists of constant regions, and so has no measurable noise.
    pub is_piecewise_constant: bool,
    /// The value of the darkest constant regions, if isolated photons in them show that it
    /// represents a count of zero. Voxels with this value are valid.
    pub zero_count_value: Option<f32>,
    /// The first few distinct values of the constant regions.
    pub fill_values: Vec<f32>,
}

impl InvalidMask {
    /// Copies from the noisy `values` to the denoised `output` the voxels in `passthrough_mask`, and the
    /// regions of zero counts.
    pub fn restore_unchanged_voxels(
        &self,
        values: &[f32],
        grid: Grid,
        passthrough_mask: &[bool],
        output: &mut [f32],
    ) {
        let voxels = output.par_iter_mut().zip(values).zip(passthrough_mask).with_min_len(1 << 14);
        voxels.for_each(|((output, &value), &is_passthrough)| {
            *output = if is_passthrough { value } else { *output }
        });
        if let Some(zero_count_value) = self.zero_count_value {
            restore_zero_count_regions(values, grid, zero_count_value, output);
        }
    }

    /// Creates a mask of voxels that are invalid for another reason than their values.
    pub fn from_invalid_voxels(is_invalid: Vec<bool>) -> Self {
        Self {
            is_invalid,
            is_piecewise_constant: false,
            zero_count_value: None,
            fill_values: Vec::new(),
        }
    }

    /// Stores `zero_count_value`, and marks the voxels that equal it as valid.
    pub fn unmask_zero_counts(&mut self, values: &[f32], zero_count_value: Option<f32>) {
        self.zero_count_value = zero_count_value;
        if let Some(zero_count_value) = zero_count_value {
            self.is_invalid
                .iter_mut()
                .zip(values)
                .for_each(|(is_invalid, &value)| *is_invalid &= value != zero_count_value);
        }
    }

    /// Invalidates the regions of a chunk that have one of the frame's `fill_values` and touch a
    /// face inside the frame. They are assumed to be part of a constant region in the adjacent
    /// chunk.
    pub fn flood_fill_from_chunk_faces(
        &mut self,
        values: &[f32],
        grid: Grid,
        fill_values: &[f32],
        ChunkPlacement { frame_grid, origin }: ChunkPlacement,
    ) {
        for axis in 0..3 {
            let (length, mut face_sizes) = (grid.sizes()[axis], grid.sizes());
            face_sizes[axis] = 1;
            let faces = [
                (0, origin[axis] > 0),
                (length - 1, origin[axis] + length < frame_grid.sizes()[axis]),
            ];
            for (coordinate, _) in faces.into_iter().filter(|(_, is_interior)| *is_interior) {
                let indices = Grid::from(face_sizes).iter_positions().map(|position| {
                    grid.linear_index(position) + coordinate * grid.strides()[axis]
                });
                for index in indices.filter(|&index| fill_values.contains(&values[index])) {
                    flood_fill(values, grid, index, &mut self.is_invalid);
                }
            }
        }
    }

    /// Selects the blocks on which to measure the noise. Returns `None` for a constant or piecewise
    /// constant image, and an error if the valid voxels are too scattered to form blocks.
    pub fn build_block_plan(&self, values: &[f32], grid: Grid) -> Result<Option<BlockPlan>> {
        if self.is_piecewise_constant || values.iter().all(|&value| value == values[0]) {
            return Ok(None);
        }
        // In a noise-free image of constant regions only the edges are valid, and few blocks fit
        // there.
        let constant_voxels = values
            .iter()
            .zip(&self.is_invalid)
            .filter(|&(value, &is_invalid)| is_invalid && value.is_finite());
        let valid_count = values.len() - count_invalid_voxels(&self.is_invalid);
        let may_be_edges = constant_voxels.count() >= valid_count;
        let plan = BlockPlan::new(grid, &self.is_invalid, if may_be_edges { 0.2 } else { 0.02 });
        ensure!(
            plan.is_some() || may_be_edges,
            DenoiseError::TooFewValidBlocks { valid_count, grid }
        );
        Ok(plan)
    }

    /// Invalidates the voxels that are not set in `mask`.
    pub fn invalidate_outside_mask(&mut self, mask: Option<&[f32]>) {
        let pairs = self.is_invalid.iter_mut().zip(mask.unwrap_or_default());
        pairs.for_each(|(is_invalid, &mask_value)| *is_invalid |= !is_mask_value_set(mask_value));
    }
}

/// Finds the non-finite voxels and the constant regions of an image.
///
/// Noise never leaves a whole block constant, so such a block, and all equal voxels connected to
/// it, were written by software. The exception is a region of zero counts, which is considered only
/// if `may_be_photon_counts`.
pub fn find_invalid_voxels(values: &[f32], grid: Grid, may_be_photon_counts: bool) -> InvalidMask {
    let mut is_invalid: Vec<bool> = values.iter().map(|value| !value.is_finite()).collect();
    let mut fill_values = Vec::new();
    for block_size in list_block_sizes(grid, 64).into_iter().filter(|size| size.voxel_count() >= 16)
    {
        let offsets = compute_block_offsets(grid, block_size);
        let steps = block_size.sizes().map(|size| size.div_ceil(2));
        iter_block_starts(grid, block_size, steps).for_each(|start| {
            let value = values[start];
            if !is_invalid[start] && offsets.iter().all(|offset| values[start + offset] == value) {
                flood_fill(values, grid, start, &mut is_invalid);
                if fill_values.len() <= MAX_FILL_VALUE_COUNT && !fill_values.contains(&value) {
                    fill_values.push(value);
                }
            }
        });
    }
    let min_fill_value = fill_values.iter().copied().reduce(f32::min);
    let zero_count_value = min_fill_value.filter(|&value| {
        may_be_photon_counts && has_isolated_counts(values, grid, &is_invalid, value)
    });
    let mut mask = InvalidMask { fill_values, ..InvalidMask::from_invalid_voxels(is_invalid) };
    mask.unmask_zero_counts(values, zero_count_value);
    mask.is_piecewise_constant = mask.fill_values.len() > MAX_FILL_VALUE_COUNT
        && 2 * count_invalid_voxels(&mask.is_invalid) > values.len()
        || has_mostly_equal_neighbors(values, grid, &mask.is_invalid);
    mask
}

/// Returns whether most valid voxels equal their neighbor, as in a label image. Voxels with the
/// minimum value are excluded, because zeros also repeat in an image with few photons. Noise
/// below one quantization step also repeats values, but leaves isolated voxels.
fn has_mostly_equal_neighbors(values: &[f32], grid: Grid, invalid_mask: &[bool]) -> bool {
    let stride = if grid.width >= MIN_VOLUME_EXTENT { 1 } else { grid.width };
    let iter_subsample = || (stride..values.len()).step_by(values.len() >> 16 | 1);
    let min_value = iter_subsample().map(|index| values[index]).fold(f32::MAX, f32::min);
    let iter_candidates =
        || iter_subsample().filter(|&index| !invalid_mask[index] && values[index] > min_value);
    let equal_count =
        iter_candidates().filter(|&index| values[index] == values[index - stride]).count();
    let is_isolated = |&index: &usize| {
        let mut neighbors =
            [1, grid.width].into_iter().flat_map(|step| [index.wrapping_sub(step), index + step]);
        neighbors.all(|neighbor| values.get(neighbor) != Some(&values[index]))
    };
    let candidate_count = iter_candidates().count();
    equal_count >= 64
        && 5 * equal_count > 3 * candidate_count
        && 50 * iter_candidates().filter(is_isolated).count() < candidate_count
}

/// Returns whether many of the valid voxels that border on constant regions of `background_value`
/// are completely surrounded by them. Sparse photons are, whereas a mask has a connected boundary.
fn has_isolated_counts(
    values: &[f32],
    grid: Grid,
    invalid_mask: &[bool],
    background_value: f32,
) -> bool {
    let strides: Vec<usize> = (0..3)
        .filter(|&axis| grid.sizes()[axis] >= MIN_VOLUME_EXTENT)
        .map(|axis| grid.strides()[axis])
        .collect();
    let margin = strides.last().copied().unwrap_or(values.len());
    let (mut boundary_count, mut isolated_count) = (0, 0);
    for index in (margin..values.len().saturating_sub(margin)).filter(|&index| !invalid_mask[index])
    {
        let neighbors = strides.iter().flat_map(|stride| [index - stride, index + stride]);
        let background_count = neighbors
            .filter(|&neighbor| invalid_mask[neighbor] && values[neighbor] == background_value)
            .count();
        boundary_count += usize::from(background_count > 0);
        isolated_count +=
            usize::from(background_count == 2 * strides.len() && values[index] > background_value);
    }
    isolated_count >= 16 && 30 * isolated_count > boundary_count
}

/// Resets `denoised` to `zero_count_value` in each cell where neither it nor an adjacent cell of
/// `noisy` contains a photon, such as outside the field of view.
fn restore_zero_count_regions(
    noisy: &[f32],
    grid: Grid,
    zero_count_value: f32,
    denoised: &mut [f32],
) {
    const CELL_SIZE: usize = 8;
    let cell_grid = CellLayout::new(grid, [true; 3], CELL_SIZE).get_cell_grid();
    // This runs per voxel, and unlike `CellLayout::find_cell_index` it divides by a constant.
    let find_cell_index = |index: usize| {
        cell_grid.linear_index(grid.unravel_index(index).map(|coordinate| coordinate / CELL_SIZE))
    };
    let mut has_photons = vec![false; cell_grid.voxel_count()];
    (0..noisy.len())
        .filter(|&index| noisy[index] != zero_count_value)
        .for_each(|index| has_photons[find_cell_index(index)] = true);
    let has_nearby_photons = |cell: [usize; 3]| {
        let get_neighbor = |offset: [usize; 3]| {
            [0, 1, 2].map(|axis| (cell[axis] + offset[axis]).clamp(1, cell_grid.sizes()[axis]) - 1)
        };
        Grid::volume(3, 3, 3)
            .iter_positions()
            .any(|offset| has_photons[cell_grid.linear_index(get_neighbor(offset))])
    };
    let dilated_mask: Vec<bool> = cell_grid.iter_positions().map(has_nearby_photons).collect();
    denoised
        .par_iter_mut()
        .enumerate()
        .filter(|(index, _)| !dilated_mask[find_cell_index(*index)])
        .for_each(|(_, value)| *value = zero_count_value);
}

pub fn count_invalid_voxels(invalid_mask: &[bool]) -> usize {
    invalid_mask.iter().filter(|&&is_invalid| is_invalid).count()
}

/// Subsamples a few thousand valid voxels, and returns their median and their values.
pub fn compute_median_and_sample(values: &[f32], invalid_mask: &[bool]) -> (f64, Vec<f32>) {
    const TARGET_SAMPLE_COUNT: usize = 4099;
    let step =
        ((invalid_mask.len() - count_invalid_voxels(invalid_mask)) / TARGET_SAMPLE_COUNT) | 1;
    let valid_values = values
        .iter()
        .zip(invalid_mask)
        .filter(|(_, is_invalid)| !**is_invalid)
        .map(|(&value, _)| value);
    let mut sample: Vec<f32> = valid_values.step_by(step).collect();
    (compute_median(&mut sample), sample)
}

/// Sets `invalid_mask` where `values` differ from `center` by more than `max_distance`, as at hot
/// pixels and metal implants.
pub fn mark_outliers(values: &[f32], center: f64, max_distance: f64, invalid_mask: &mut [bool]) {
    let voxels = invalid_mask.par_iter_mut().zip(values).with_min_len(1 << 14);
    voxels.for_each(|(is_invalid, &value)| {
        *is_invalid |= (f64::from(value) - center).abs() > max_distance
    });
}

/// Sets `mask` on the connected region of equal values around `seed_index`, by scanline flood fill.
fn flood_fill(values: &[f32], grid: Grid, seed_index: usize, mask: &mut [bool]) {
    let is_fillable =
        |mask: &[bool], index: usize| !mask[index] && values[index] == values[seed_index];
    let mut stack = vec![seed_index];
    while let Some(index) = stack.pop() {
        if mask[index] {
            continue;
        }
        let position = grid.unravel_index(index);
        let row_start = index - position[0];
        let span_start = (row_start..index)
            .rfind(|&index| !is_fillable(mask, index))
            .map_or(row_start, |index| index + 1);
        let span_end = (index..row_start + grid.width)
            .find(|&index| !is_fillable(mask, index))
            .unwrap_or(row_start + grid.width);
        mask[span_start..span_end].fill(true);
        for axis in [1, 2] {
            let stride = grid.strides()[axis];
            let previous_start = (position[axis] > 0).then(|| span_start - stride);
            let next_start = (position[axis] + 1 < grid.sizes()[axis]).then(|| span_start + stride);
            for adjacent_start in previous_start.into_iter().chain(next_start) {
                let is_span_start = |&index: &usize| {
                    is_fillable(mask, index)
                        && (index == adjacent_start || !is_fillable(mask, index - 1))
                };
                stack.extend(
                    (adjacent_start..adjacent_start + span_end - span_start).filter(is_span_start),
                );
            }
        }
    }
}
