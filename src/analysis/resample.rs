//! Resizes images by separable linear interpolation, with antialiasing.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use crate::Grid;
use crate::filter::add_scaled;

/// The weights that resample a range of one axis to a new length.
pub struct AxisResampler {
    outputs: Vec<OutputTaps>,
}

/// The input voxels that contribute to one output voxel.
struct OutputTaps {
    nearest_index: usize,
    first_index: usize,
    weights: Vec<f32>,
}

impl AxisResampler {
    /// Maps the voxels of `input_range` to `output_length` voxels that cover the same extent. When
    /// reducing, each output is the mean of its extent.
    pub fn new(input_range: Range<usize>, output_length: usize) -> Self {
        let step = input_range.len() as f64 / output_length as f64;
        let centers =
            (0..output_length).map(|index| input_range.start as f64 + (index as f64 + 0.5) * step);
        Self::from_centers(input_range.clone(), centers, step.max(1.0))
    }

    /// Averages `input_range` over an interval of `width` around each of `centers`. Voxel `i` spans
    /// `i` to `i + 1`, so a `width` of 1 interpolates linearly.
    fn from_centers(
        input_range: Range<usize>,
        centers: impl Iterator<Item = f64>,
        width: f64,
    ) -> Self {
        let half_width = 0.5 * width;
        let compute_taps = |center: f64| {
            let start = (center - half_width).max(input_range.start as f64);
            let end = (center + half_width).min(input_range.end as f64);
            let compute_overlap = |index: usize| {
                (end.min(index as f64 + 1.0) - start.max(index as f64)) / (end - start)
            };
            let indices = start as usize..end.ceil() as usize;
            OutputTaps {
                nearest_index: center as usize,
                first_index: indices.start,
                weights: indices.map(|index| compute_overlap(index) as f32).collect(),
            }
        };
        Self { outputs: centers.map(compute_taps).collect() }
    }

    /// Creates the resamplers that map all of `input_grid` to `output_grid`.
    pub fn from_grids(input_grid: Grid, output_grid: Grid) -> [Self; 3] {
        [0, 1, 2].map(|axis| Self::new(0..input_grid.sizes()[axis], output_grid.sizes()[axis]))
    }

    /// Creates the resamplers that enlarge `input_grid` to `output_grid`. The input position `p`
    /// corresponds to the output position `offsets + strides * p`.
    pub fn from_strides(
        input_grid: Grid,
        output_grid: Grid,
        strides: [usize; 3],
        offsets: [f64; 3],
    ) -> [Self; 3] {
        [0, 1, 2].map(|axis| {
            let input_length = input_grid.sizes()[axis];
            let compute_center = |index: usize| {
                let position = (index as f64 - offsets[axis]) / strides[axis] as f64;
                position.clamp(0.0, (input_length - 1) as f64) + 0.5
            };
            let centers = (0..output_grid.sizes()[axis]).map(compute_center);
            Self::from_centers(0..input_length, centers, 1.0)
        })
    }

    /// Reverses the order of the output voxels.
    pub fn into_reversed(mut self) -> Self {
        self.outputs.reverse();
        self
    }

    /// Resamples `values` on `grid` with one resampler per axis, taking the nearest voxel.
    pub fn select_nearest<T: Copy>(resamplers: &[Self; 3], values: &[T], grid: Grid) -> Vec<T> {
        let output_grid = Grid::from(resamplers.each_ref().map(|axis| axis.outputs.len()));
        let get_value = |position: [usize; 3]| {
            let source =
                [0, 1, 2].map(|axis| resamplers[axis].outputs[position[axis]].nearest_index);
            values[grid.linear_index(source)]
        };
        output_grid.iter_positions().map(get_value).collect()
    }

    /// Resamples `values` on `grid` with one resampler per axis.
    pub fn interpolate_image(resamplers: &[Self; 3], values: &[f32], mut grid: Grid) -> Vec<f32> {
        let mut values = Cow::Borrowed(values);
        // The pass along x does not vectorize, so it runs on the smaller image.
        let is_enlarging = resamplers[0].outputs.len() > grid.width;
        for axis in if is_enlarging { [0, 1, 2] } else { [2, 1, 0] } {
            let resampler = &resamplers[axis];
            let output;
            (output, grid) = resampler.interpolate_axis(&values, grid, axis);
            values = output.into();
        }
        values.into_owned()
    }

    fn interpolate_axis(&self, values: &[f32], grid: Grid, axis: usize) -> (Vec<f32>, Grid) {
        let mut sizes = grid.sizes();
        sizes[axis] = self.outputs.len();
        let output_grid = Grid::from(sizes);
        let mut output = vec![0.0; output_grid.voxel_count()];
        let rows = output.par_chunks_mut(output_grid.width).enumerate().with_min_len(64);
        rows.for_each(|(row_index, output_row)| {
            let mut position = output_grid.unravel_index(row_index * output_grid.width);
            if axis == 0 {
                let input_row = &values[grid.linear_index(position)..];
                for (sum, taps) in output_row.iter_mut().zip(&self.outputs) {
                    let terms = taps.weights.iter().zip(&input_row[taps.first_index..]);
                    *sum = terms.map(|(weight, value)| weight * value).sum();
                }
                return;
            }
            let taps = &self.outputs[position[axis]];
            for (index, weight) in (taps.first_index..).zip(&taps.weights) {
                position[axis] = index;
                add_scaled(output_row, &values[grid.linear_index(position)..], *weight);
            }
        });
        (output, output_grid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linear_ramp_is_preserved_when_reducing_and_enlarging() {
        let create_ramp = |grid: Grid| -> Vec<f32> {
            let normalize = |index: usize, length: usize| (index as f32 + 0.5) / length as f32;
            let compute_value = |[x, y, z]: [usize; 3]| {
                normalize(x, grid.width) + 2.0 * normalize(y, grid.height)
                    - normalize(z, grid.depth)
            };
            grid.iter_positions().map(compute_value).collect()
        };
        let (input_grid, output_grid) = (Grid::volume(12, 5, 6), Grid::volume(4, 13, 6));
        let resamplers = AxisResampler::from_grids(input_grid, output_grid);
        let actual =
            AxisResampler::interpolate_image(&resamplers, &create_ramp(input_grid), input_grid);
        let pairs = actual.iter().zip(create_ramp(output_grid));
        for ([_, y, _], (actual, expected)) in output_grid.iter_positions().zip(pairs) {
            // The first and last rows lie outside the centers of the input voxels.
            assert!(y == 0 || y == 12 || (actual - expected).abs() < 1e-5, "{actual}, {expected}");
        }
    }
}
