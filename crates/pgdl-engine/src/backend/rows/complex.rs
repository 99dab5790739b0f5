//! Kernels on complex tensors: products, and interpolation at scattered points.

use super::Real;
use crate::Grid;
use crate::graph::Shape;

/// Fills `row` with the products of `values` and `factors`, or their conjugates if `is_conjugate`.
#[inline(always)]
pub fn multiply_complex<T: Real>(values: &[T], factors: &[T], is_conjugate: bool, row: &mut [T]) {
    let sign = if is_conjugate { -T::one() } else { T::one() };
    let operands = values.as_chunks().0.iter().zip(factors.as_chunks().0);
    for (product, (&[a, b], &[c, d])) in row.as_chunks_mut().0.iter_mut().zip(operands) {
        *product = [a * c - sign * b * d, b * c + sign * a * d];
    }
}

/// Splits a `point` of [`Graph::interpolate`](crate::graph::Graph::interpolate) into the first
/// voxel of its window, and its weights along each axis within `grid`.
#[inline(always)]
fn decode_point<T: Real>(point: &[T], grid: Grid) -> ([usize; 3], [&[T]; 3]) {
    let (origin, tap_count) = ([0, 1, 2].map(|axis| point[axis].as_()), point.len() / 3 - 1);
    let get_weights = |axis: usize| {
        &point[3 + axis * tap_count..][..tap_count.min(grid.sizes()[axis] - origin[axis])]
    };
    (origin, [0, 1, 2].map(get_weights))
}

/// Interpolates `values`, which cover `grid`, at the first `points`, with one per voxel of `row`.
#[inline(always)]
pub fn interpolate_points<T: Real>(
    (values, grid): (&[T], Grid),
    points: std::slice::ChunksExact<T>,
    row: &mut [T],
) {
    for (sum, point) in row.as_chunks_mut().0.iter_mut().zip(points) {
        let ([x, y, z], [x_weights, y_weights, z_weights]) = decode_point(point, grid);
        let [mut real, mut imaginary] = [T::zero(); 2];
        for (z, &z_weight) in (z..).zip(z_weights) {
            for (y, &y_weight) in (y..).zip(y_weights) {
                let voxels = values[2 * grid.linear_index([x, y, z])..].as_chunks().0;
                for (&[re, im], &x_weight) in voxels.iter().zip(x_weights) {
                    let weight = x_weight * y_weight * z_weight;
                    (real, imaginary) = (real + weight * re, imaginary + weight * im);
                }
            }
        }
        *sum = [real, imaginary];
    }
}

/// Fills row `[y, z]` of `grid` with the adjoint of [`interpolate_points`] applied to `values`.
#[inline(always)]
pub fn spread_points<T: Real>(
    values: &[T],
    (points, points_shape): (&[T], Shape),
    cell_starts: &[T],
    (grid, [y, z]): (Grid, [usize; 2]),
    row: &mut [T],
) {
    let point_length = points_shape.channel_count;
    let tap_count = point_length / 3 - 1;
    row.fill(T::zero());
    for z_tap in 0..tap_count.min(z + 1) {
        for y_tap in 0..tap_count.min(y + 1) {
            let first_cell = grid.linear_index([0, y - y_tap, z - z_tap]);
            let [start, end] =
                [first_cell, first_cell + grid.width].map(|cell| cell_starts[cell].as_());
            for index in start..end {
                let point = &points[index * point_length..][..point_length];
                let ([x, ..], [x_weights, y_weights, z_weights]) = decode_point(point, grid);
                let weight = y_weights[y_tap] * z_weights[z_tap];
                let [re, im] = [0, 1].map(|part| weight * values[2 * index + part]);
                let sums = row[2 * x..].as_chunks_mut().0.iter_mut();
                for ([real, imaginary], &x_weight) in sums.zip(x_weights) {
                    (*real, *imaginary) = (*real + x_weight * re, *imaginary + x_weight * im);
                }
            }
        }
    }
}
