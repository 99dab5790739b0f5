//! Kernels that only move elements: slicing, concatenation and pixel shuffles.

use super::Real;
use crate::graph::Shape;

/// Fills one row of a [`Kernel::OffsetCopy`](crate::graph::Kernel::OffsetCopy) of `shape`.
#[inline(always)]
pub fn copy_with_offsets<T: Real>(
    inputs: &[(&[T], Shape)],
    offsets: &[[isize; 5]],
    shape: Shape,
    row_position: [usize; 3],
    row: &mut [T],
) {
    row.fill(T::zero());
    for (&(input, input_shape), offset) in inputs.iter().zip(offsets) {
        // The output indices along each axis that this input covers.
        let [channels, columns, row_ranges @ ..] = [0, 1, 2, 3, 4].map(|axis| {
            let clamp_index =
                |index: isize| index.clamp(0, shape.extents()[axis] as isize) as usize;
            clamp_index(-offset[axis])
                ..clamp_index(input_shape.extents()[axis] as isize - offset[axis])
        });
        if !row_ranges.iter().zip(&row_position).all(|(range, index)| range.contains(index)) {
            continue;
        }
        let source_position =
            [0, 1, 2].map(|axis| row_position[axis].strict_add_signed(offset[2 + axis]));
        let first_voxel = input_shape.row_index(source_position) * input_shape.grid.width;
        for x in columns {
            let start = (first_voxel + x.strict_add_signed(offset[1])) * input_shape.channel_count
                + channels.start.strict_add_signed(offset[0]);
            row[x * shape.channel_count..][channels.clone()]
                .copy_from_slice(&input[start..][..channels.len()]);
        }
    }
}

/// Fills one row of a pixel unshuffle of `shape`.
#[inline(always)]
pub fn unshuffle_pixels<T: Real>(
    input: &[T],
    input_shape: Shape,
    shape: Shape,
    [y, z, sample]: [usize; 3],
    row: &mut [T],
) {
    let block_depth = input_shape.grid.depth / shape.grid.depth;
    let pair_length = 2 * input_shape.channel_count;
    for pair in 0..2 * block_depth {
        let source_row =
            input_shape.row_index([2 * y + pair % 2, block_depth * z + pair / 2, sample]);
        let source = &input[source_row * shape.grid.width * pair_length..];
        let destination = &mut row[pair * pair_length..];
        copy_strided_runs(source, pair_length, destination, shape.channel_count, pair_length);
    }
}

/// Fills one row of a pixel shuffle of `shape`.
#[inline(always)]
pub fn shuffle_pixels<T: Real>(
    input: &[T],
    input_shape: Shape,
    shape: Shape,
    [y, z, sample]: [usize; 3],
    row: &mut [T],
) {
    let block_depth = shape.grid.depth / input_shape.grid.depth;
    let pair_length = 2 * shape.channel_count;
    let first_voxel =
        input_shape.row_index([y / 2, z / block_depth, sample]) * input_shape.grid.width;
    let pair = y % 2 + 2 * (z % block_depth);
    let source = &input[first_voxel * input_shape.channel_count + pair * pair_length..];
    copy_strided_runs(source, input_shape.channel_count, row, pair_length, pair_length);
}

/// Copies `run_length` elements at each multiple of the strides, until `destination` ends.
#[inline(always)]
fn copy_strided_runs<T: Copy>(
    source: &[T],
    source_stride: usize,
    destination: &mut [T],
    destination_stride: usize,
    run_length: usize,
) {
    let runs = destination.chunks_mut(destination_stride).zip(source.chunks(source_stride));
    match run_length {
        // A constant length avoids a call of `memcpy` for each pair of single-channel voxels.
        2 => runs.for_each(|(to, from)| to[..2].copy_from_slice(&from[..2])),
        _ => runs.for_each(|(to, from)| to[..run_length].copy_from_slice(&from[..run_length])),
    }
}

/// Fills one row of a [`Kernel::Gather`](crate::graph::Kernel::Gather) of `shape`.
#[inline(always)]
pub fn gather_elements<T: Real>(
    (input, input_shape): (&[T], Shape),
    mut indices: &[T],
    source_axes: [usize; 3],
    shape: Shape,
    [y, z]: [usize; 2],
    row: &mut [T],
) {
    let [channels, columns, rows, planes] =
        [0, 1, 2, 3].map(|axis| indices.split_off(..shape.extents()[axis]).unwrap_or_default());
    let strides =
        source_axes.map(|axis| input_shape.grid.strides()[axis] * input_shape.channel_count);
    let to_index = |index: T| (index >= T::zero()).then(|| index.as_());
    row.fill(T::zero());
    let Some((y, z)) = to_index(rows[y]).zip(to_index(planes[z])) else { return };
    for (channel, &source_channel) in channels.iter().enumerate() {
        let Some(source_channel) = to_index(source_channel) else { continue };
        let line = &input[y * strides[1] + z * strides[2] + source_channel..];
        for (voxel, &x) in row.chunks_exact_mut(channels.len()).zip(columns) {
            voxel[channel] = to_index(x).map_or(T::zero(), |x| line[x * strides[0]]);
        }
    }
}
