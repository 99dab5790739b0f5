//! Kernels that the reference and CPU back ends share. They are generic over the float type and
//! compute one row at a time.

mod chunk;
mod complex;
mod copy;
mod phantom;
mod procedural_noise;
mod random;
mod real;

pub use random::sample_normal;
pub use real::Real;

use pgdl_core::mirror_index;

use crate::Grid;
use crate::graph::{Kernel, PaddingMode, Shape, StencilTap};

/// Computes row `row_index` of the result of `kernel`, which has `shape`, into `output`.
#[inline(always)]
pub(crate) fn compute_row<T: Real>(
    kernel: &Kernel,
    inputs: &[(&[T], Shape)],
    shape: Shape,
    row_index: usize,
    output: &mut [T],
) {
    let (input, input_shape) = inputs[0];
    let [y, z, sample] = shape.row_position(row_index);
    let get_sample_input =
        || &input[sample * input.len() / shape.batch_size..][..input.len() / shape.batch_size];
    match kernel {
        Kernel::Stencil(taps, padding_mode) => {
            apply_stencil(input, shape, taps, *padding_mode, [y, z, sample], output)
        }
        Kernel::PeriodicFilter { window } => apply_periodic_filter(
            input,
            shape,
            inputs[1].0,
            inputs[1].1,
            *window,
            [y, z, sample],
            output,
        ),
        Kernel::PixelUnshuffle => {
            copy::unshuffle_pixels(input, input_shape, shape, [y, z, sample], output)
        }
        Kernel::PixelShuffle => {
            copy::shuffle_pixels(input, input_shape, shape, [y, z, sample], output)
        }
        Kernel::OffsetCopy(offsets) => {
            copy::copy_with_offsets(inputs, offsets, shape, [y, z, sample], output)
        }
        &Kernel::Gather { source_axes } => {
            copy::gather_elements(inputs[0], inputs[1].0, source_axes, shape, [y, z], output)
        }
        &Kernel::ComplexProduct { is_conjugate } => {
            let [values, factors] =
                [input, inputs[1].0].map(|all| &all[row_index * output.len()..]);
            complex::multiply_complex(values, factors, is_conjugate, output)
        }
        Kernel::Interpolation { is_adjoint: false } => {
            let (points, point_length) = (inputs[1].0, inputs[1].1.channel_count);
            let points = points[shape.grid.linear_index([0, y, z]) * point_length..]
                .chunks_exact(point_length);
            complex::interpolate_points((get_sample_input(), input_shape.grid), points, output)
        }
        Kernel::Interpolation { is_adjoint: true } => {
            let row = (shape.grid, [y, z]);
            complex::spread_points(get_sample_input(), inputs[1], inputs[2].0, row, output)
        }
        Kernel::Noise => {
            let get_key = |index: usize| get_sample_input()[index].as_() as u32;
            let keys = [get_key(0), get_key(1)];
            let first_voxel = shape.grid.linear_index([0, y, z]) as u32;
            for (x, value) in output.iter_mut().enumerate() {
                *value = sample_normal(keys, first_voxel.wrapping_add(x as u32));
            }
        }
        Kernel::Phantom(quantity) => {
            phantom::render_row(get_sample_input(), *quantity, [y, z], output)
        }
        _ => unreachable!("kernel `{}` has no shared row implementation", kernel.name()),
    }
}

/// Computes row `[y, z, sample]` of [`Kernel::PeriodicFilter`] into `output`.
#[inline(always)]
fn apply_periodic_filter<T: Real>(
    input: &[T],
    shape: Shape,
    weights: &[T],
    weights_shape: Shape,
    window: Grid,
    [y, z, sample]: [usize; 3],
    output: &mut [T],
) {
    let (grid, period) = (shape.grid, weights_shape.grid);
    let first_phase =
        weights_shape.row_index([y % period.height, z % period.depth, sample]) * period.width;
    let phases = weights[first_phase * window.voxel_count()..].chunks_exact(window.voxel_count());
    output.fill(T::zero());
    for (phase, phase_weights) in phases.take(period.width).enumerate() {
        for (tap, &weight) in
            phase_weights.iter().enumerate().filter(|(_, weight)| **weight != T::zero())
        {
            let tap_position = window.unravel_index(tap);
            let compute_source_index = |axis: usize, index: usize| {
                let offset = tap_position[axis] as isize - window.sizes()[axis] as isize / 2;
                mirror_index(index as isize + offset, grid.sizes()[axis])
            };
            let source_row = &input[shape.row_index([
                compute_source_index(1, y),
                compute_source_index(2, z),
                sample,
            ]) * grid.width..];
            for x in (phase..grid.width).step_by(period.width) {
                output[x] += weight * source_row[compute_source_index(0, x)];
            }
        }
    }
}

/// Computes row `[y, z, sample]` of [`Kernel::Stencil`] into `output`.
#[inline(always)]
fn apply_stencil<T: Real>(
    input: &[T],
    shape: Shape,
    taps: &[StencilTap],
    padding_mode: PaddingMode,
    [y, z, sample]: [usize; 3],
    output: &mut [T],
) {
    let Shape { grid, channel_count, .. } = shape;
    output.fill(T::zero());
    for &StencilTap { offset: [dx, dy, dz], weight } in taps {
        let y = padding_mode.resolve_index(y as isize + dy, grid.height);
        let Some((y, z)) = y.zip(padding_mode.resolve_index(z as isize + dz, grid.depth)) else {
            continue;
        };
        let source_row = &input[shape.row_index([y, z, sample]) * output.len()..][..output.len()];
        let weight = T::from_f64(weight);
        let accumulate_weighted = |sums: &mut [T], values: &[T]| {
            sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * value);
        };
        let border_length = dx.unsigned_abs().min(grid.width) * channel_count;
        let (border, edge_voxel) = if dx < 0 {
            accumulate_weighted(&mut output[border_length..], source_row);
            (&mut output[..border_length], &source_row[..channel_count])
        } else {
            accumulate_weighted(output, &source_row[border_length..]);
            (
                &mut output[source_row.len() - border_length..],
                &source_row[source_row.len() - channel_count..],
            )
        };
        if padding_mode == PaddingMode::Nearest {
            border
                .chunks_exact_mut(channel_count)
                .for_each(|voxel| accumulate_weighted(voxel, edge_voxel));
        }
    }
}
