//! The parallel-beam Radon transform and its adjoint. `shaders/radon.wgsl` has the equations.
//!
//! SIMD code computes the table indices and weights of a chunk of detectors or pixels. A stack of
//! slices shares them, with one slice per lane. For a single slice, gather instructions are slow, so
//! one 128-bit load per index fetches all coefficients.

use fearless_simd::dispatch;
use rayon::prelude::*;

use super::{CpuKernelContext, evaluate};
use crate::plan::PlanStep;

type F32x4 = [f32; 4];
type Chunk<T> = [T; CHUNK_LENGTH];
/// The values of several slices at one pixel or detector.
type SliceLanes = [f32; LANE_COUNT];

/// Detectors or pixels per chunk, so that all passes stay in L1 cache.
const CHUNK_LENGTH: usize = 64;
const LANE_COUNT: usize = 8;
/// Fewer slices are faster one at a time.
const MIN_STACK_SIZE: usize = 2;
/// The width of the zero border around a line or an image. Positions outside it are clamped to it.
const PADDING: usize = 3;

#[derive(Clone, Copy)]
struct ParallelBeam<'a> {
    /// The width of a slice.
    width: usize,
    /// The row length of the padded input.
    pitch: usize,
    axis_position: f32,
    directions: &'a [[f32; 2]],
}

pub fn run_radon(context: CpuKernelContext, step: &PlanStep, axis_position: f64, is_adjoint: bool) {
    let (input_grid, grid) = (step.sources[0].shape.grid, step.shape().grid);
    let [input, directions]: [&[f32]; 2] = [0, 1].map(|index| {
        let stored = step.sources[index].expect_stored();
        context.arena.get_slice(stored, 0..stored.shape.element_count())
    });
    let beam = ParallelBeam {
        width: if is_adjoint { grid.width } else { input_grid.width },
        pitch: input_grid.width + 2 * PADDING,
        axis_position: axis_position as f32,
        directions: directions.as_chunks().0,
    };
    let stack_size = if grid.depth < MIN_STACK_SIZE { 1 } else { LANE_COUNT };
    let slice_length = input_grid.width * input_grid.height;
    input.par_chunks(stack_size * slice_length).enumerate().for_each(|(stack_index, slices)| {
        let store_row = |lane: usize, row: usize, values: &[f32]| {
            let start = grid.linear_index([0, row, stack_index * stack_size + lane]);
            evaluate::apply_epilogue(context, step, start..start + grid.width, &values[..grid.width]);
        };
        let (rows, chunk_count) = (0..grid.height, grid.width.div_ceil(CHUNK_LENGTH));
        if stack_size == 1 {
            let padded = pad_slices::<1>(slices, slice_length, beam.pitch);
            let table = build_coefficients(padded.as_flattened(), beam.pitch, is_adjoint);
            return rows.into_par_iter().for_each(|row| {
                let mut sums = vec![[0.0; CHUNK_LENGTH]; chunk_count];
                dispatch!(context.simd_level, _ => for (index, sums) in sums.iter_mut().enumerate() {
                    match is_adjoint {
                        true => beam.back_project_slice(&table, [index * CHUNK_LENGTH, row], sums),
                        false => beam.project_slice(&table, [index * CHUNK_LENGTH, row], sums),
                    }
                });
                store_row(0, row, sums.as_flattened());
            });
        }
        let table = pad_slices(slices, slice_length, beam.pitch);
        rows.into_par_iter().for_each(|row| {
            let mut sums = vec![[[0.0; LANE_COUNT]; CHUNK_LENGTH]; chunk_count];
            dispatch!(context.simd_level, _ => for (index, sums) in sums.iter_mut().enumerate() {
                match is_adjoint {
                    true => beam.back_project_stack(&table, [index * CHUNK_LENGTH, row], sums),
                    false => beam.project_stack(&table, [index * CHUNK_LENGTH, row], sums),
                }
            });
            for lane in 0..slices.len() / slice_length {
                let values: Vec<f32> = sums.as_flattened().iter().map(|sum| sum[lane]).collect();
                store_row(lane, row, &values);
            }
        });
    });
}

/// Interleaves up to `N` `slices`, and surrounds them with [`PADDING`] zeros.
fn pad_slices<const N: usize>(slices: &[f32], slice_length: usize, pitch: usize) -> Vec<[f32; N]> {
    let width = pitch - 2 * PADDING;
    let mut padded = vec![[0.0; N]; pitch * (slice_length / width + 2 * PADDING)];
    for (lane, slice) in slices.chunks(slice_length).enumerate() {
        for (padded_row, row) in padded.chunks_mut(pitch).skip(PADDING).zip(slice.chunks(width)) {
            padded_row[PADDING..]
                .iter_mut()
                .zip(row)
                .for_each(|(lanes, &value)| lanes[lane] = value);
        }
    }
    padded
}

/// Collects, for each element of the `padded` slice, its value and the next two if `is_adjoint`, and
/// otherwise its bilinear interpolation coefficients of 1, x, y and xy.
fn build_coefficients(padded: &[f32], pitch: usize, is_adjoint: bool) -> Vec<F32x4> {
    if is_adjoint {
        return padded.array_windows().map(|&[a, b, c]| [a, b, c, 0.0]).collect();
    }
    let corners = padded.array_windows().zip(padded[pitch..].array_windows());
    corners.map(|(&[a, b], &[c, d])| [a, b - a, c - a, d - c - b + a]).collect()
}

/// Clamps `value` to `[0, max_index]` and returns its floor, as a float and as an integer.
#[inline(always)]
fn clamp_and_floor(value: f32, max_index: usize) -> (f32, u32) {
    let floor = value.max(0.0).min(max_index as f32).floor();
    // SAFETY: `floor` is in `[0, max_index]`, because `max` discards NaN. An `as` cast would not
    // vectorize.
    (floor, unsafe { floor.to_int_unchecked::<i32>() } as u32)
}

/// Computes the weight of linear interpolation at `distance`. Unlike `max`, this is one instruction.
#[inline(always)]
fn evaluate_tent(distance: f32) -> f32 {
    let weight = 1.0 - distance.abs();
    if weight > 0.0 { weight } else { 0.0 }
}

/// The table indices of a chunk, with `N` weights or fractions for each.
struct ChunkTaps<const N: usize> {
    indices: Chunk<u32>,
    weights: [Chunk<f32>; N],
}

impl<const N: usize> ChunkTaps<N> {
    const ZERO: Self = Self { indices: [0; CHUNK_LENGTH], weights: [[0.0; CHUNK_LENGTH]; N] };

    #[inline(always)]
    fn gather_vectors(&self, table: &[F32x4], gathered: &mut Chunk<F32x4>) {
        for (vector, &index) in gathered.iter_mut().zip(&self.indices) {
            *vector = table[index as usize];
        }
    }
}

impl ParallelBeam<'_> {
    /// Finds the pixels, and the fractions along x and y, at `step` along the rays of a chunk.
    #[inline(always)]
    fn locate_samples(
        self,
        [first_detector, view]: [usize; 2],
        step: usize,
        taps: &mut ChunkTaps<2>,
    ) {
        let ([cos, sin], center) = (self.directions[view], (self.width / 2) as f32);
        let start = [sin, cos]
            .map(|component| component * (step as f32 - center) + center + PADDING as f32);
        let first_offset = first_detector as f32 - self.axis_position;
        for i in 0..CHUNK_LENGTH {
            let offset = first_offset + i as i32 as f32;
            let (x, y) = (start[0] + cos * offset, start[1] - sin * offset);
            let ((left, column), (top, row)) =
                (clamp_and_floor(x, self.pitch - 2), clamp_and_floor(y, self.pitch - 2));
            (taps.weights[0][i], taps.weights[1][i]) = (x - left, y - top);
            taps.indices[i] = row.wrapping_mul(self.pitch as u32).wrapping_add(column);
        }
    }

    /// Finds the first of the three detectors of `view` that see each pixel of a chunk, and their
    /// weights.
    #[inline(always)]
    fn locate_detectors(
        self,
        [first_column, row]: [usize; 2],
        view: usize,
        taps: &mut ChunkTaps<3>,
    ) {
        let ([cos, sin], center) = (self.directions[view], (self.width / 2) as f32);
        let (first_x, y) = (first_column as f32 - center, row as f32 - center);
        let row_start = ((view + PADDING) * self.pitch) as u32;
        for i in 0..CHUNK_LENGTH {
            let x = first_x + i as i32 as f32;
            let detector = cos * x + (self.axis_position + PADDING as f32 - sin * y);
            let (first_detector, index) = clamp_and_floor(detector - 0.5, self.pitch - 3);
            let (detector_offset, ray_position) =
                (first_detector - detector, sin * x + (center + cos * y));
            let mut weights = [0.0; 3];
            for step_offset in [0.0, 1.0, 2.0] {
                let step = (ray_position - 0.5).floor() + step_offset;
                // A step outside the slice is moved out of reach.
                let ray_offset = if (step >= 0.0) & (step < self.width as f32) {
                    step - ray_position
                } else {
                    9.0
                };
                let dx = cos * detector_offset + sin * ray_offset;
                let dy = cos * ray_offset - sin * detector_offset;
                for (weight, tap) in weights.iter_mut().zip([0.0, 1.0, 2.0]) {
                    *weight += evaluate_tent(dx + tap * cos) * evaluate_tent(dy - tap * sin);
                }
            }
            taps.indices[i] = row_start.wrapping_add(index);
            [taps.weights[0][i], taps.weights[1][i], taps.weights[2][i]] = weights;
        }
    }

    #[inline(always)]
    fn project_slice(self, table: &[F32x4], position: [usize; 2], sums: &mut Chunk<f32>) {
        let (mut taps, mut gathered) = (ChunkTaps::ZERO, [[0.0; 4]; CHUNK_LENGTH]);
        for step in 0..self.width {
            self.locate_samples(position, step, &mut taps);
            taps.gather_vectors(table, &mut gathered);
            for i in 0..CHUNK_LENGTH {
                let [constant, x_slope, y_slope, xy_slope] = gathered[i];
                let (x, y) = (taps.weights[0][i], taps.weights[1][i]);
                sums[i] += constant + x * x_slope + y * (y_slope + x * xy_slope);
            }
        }
    }

    #[inline(always)]
    fn back_project_slice(self, table: &[F32x4], position: [usize; 2], sums: &mut Chunk<f32>) {
        let (mut taps, mut gathered) = (ChunkTaps::ZERO, [[0.0; 4]; CHUNK_LENGTH]);
        for view in 0..self.directions.len() {
            self.locate_detectors(position, view, &mut taps);
            taps.gather_vectors(table, &mut gathered);
            for i in 0..CHUNK_LENGTH {
                let ([a, b, c, _], weights) = (gathered[i], &taps.weights);
                sums[i] += weights[0][i] * a + weights[1][i] * b + weights[2][i] * c;
            }
        }
    }

    #[inline(always)]
    fn project_stack(
        self,
        table: &[SliceLanes],
        position: [usize; 2],
        sums: &mut Chunk<SliceLanes>,
    ) {
        let mut taps = ChunkTaps::ZERO;
        for step in 0..self.width {
            self.locate_samples(position, step, &mut taps);
            for (i, sum) in sums.iter_mut().enumerate() {
                let corners = &table[taps.indices[i] as usize..][..self.pitch + 2];
                let [a, b, c, d] =
                    [corners[0], corners[1], corners[self.pitch], corners[self.pitch + 1]];
                let (x, y, mut lanes) = (taps.weights[0][i], taps.weights[1][i], *sum);
                for lane in 0..LANE_COUNT {
                    let upper = a[lane] + x * (b[lane] - a[lane]);
                    lanes[lane] += upper + y * (c[lane] + x * (d[lane] - c[lane]) - upper);
                }
                *sum = lanes;
            }
        }
    }

    #[inline(always)]
    fn back_project_stack(
        self,
        table: &[SliceLanes],
        position: [usize; 2],
        sums: &mut Chunk<SliceLanes>,
    ) {
        let mut taps = ChunkTaps::ZERO;
        for view in 0..self.directions.len() {
            self.locate_detectors(position, view, &mut taps);
            for (i, sum) in sums.iter_mut().enumerate() {
                let detectors = &table[taps.indices[i] as usize..][..3];
                let ([a, b, c], weights, mut lanes) =
                    ([detectors[0], detectors[1], detectors[2]], &taps.weights, *sum);
                for lane in 0..LANE_COUNT {
                    lanes[lane] +=
                        weights[0][i] * a[lane] + weights[1][i] * b[lane] + weights[2][i] * c[lane];
                }
                *sum = lanes;
            }
        }
    }
}
