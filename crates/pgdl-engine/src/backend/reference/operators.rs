//! The reference of the Fourier transform and of the projectors, as explicit sums.

use std::f64::consts::TAU;

use crate::Grid;
use crate::graph::{Fft, PointSource, ScanGeometry, Shape};

/// Adds the discrete Fourier transform of `input` to `output`.
pub fn add_fourier_sums(
    fft: Fft,
    (input, input_shape): (&[f64], Shape),
    (output, shape): (&mut [f64], Shape),
) {
    let sign = if fft.is_inverse { 1.0 } else { -1.0 };
    for (index, sums) in output.chunks_mut(shape.channel_count).enumerate() {
        let sample_start = index / shape.grid.voxel_count() * input_shape.grid.voxel_count();
        let mut position = shape.grid.unravel_index(index % shape.grid.voxel_count());
        let frequency = fft.get_sample_index(1, position[fft.axis]);
        for input_index in 0..input_shape.grid.sizes()[fft.axis] {
            position[fft.axis] = input_index;
            let start = (sample_start + input_shape.grid.linear_index(position))
                * input_shape.channel_count;
            let value = &input[start..][..input_shape.channel_count];
            let (real, imaginary) = (value[0], value.get(1).copied().unwrap_or(0.0));
            let turns =
                (frequency * fft.get_sample_index(0, input_index)) as f64 / fft.length as f64;
            let (sin, cos) = (sign * TAU * turns).sin_cos();
            let product = [real * cos - imaginary * sin, real * sin + imaginary * cos];
            for (sum, term) in sums.iter_mut().zip(product) {
                *sum += term / (fft.length as f64).sqrt();
            }
        }
    }
}

/// Calls `visit` with the voxel index, ray index and weight of each entry of the projection matrix.
pub fn visit_projection_weights(
    geometry: ScanGeometry,
    [image_grid, sinogram_grid]: [Grid; 2],
    directions: &[f64],
    mut visit: impl FnMut(usize, usize, f64),
) {
    for (ray_index, [detector, view, row]) in sinogram_grid.iter_positions().enumerate() {
        let direction = [directions[2 * view], directions[2 * view + 1]];
        let ray = Ray { direction, offset: detector as f64 - geometry.axis_position, row };
        let mut visit_voxel =
            |position, weight| visit(image_grid.linear_index(position), ray_index, weight);
        match geometry.source {
            None => ray.visit_bilinear_samples(image_grid.width, &mut visit_voxel),
            Some(source) => ray.visit_footprints(source, image_grid, &mut visit_voxel),
        }
    }
}

struct Ray {
    /// The cosine and sine of the view.
    direction: [f64; 2],
    /// The detector position, relative to the rotation axis.
    offset: f64,
    row: usize,
}

impl Ray {
    /// Converts coordinates along the detector and along the central ray to x and y.
    fn rotate_point(&self, [across, along]: [f64; 2]) -> [f64; 2] {
        let [cos, sin] = self.direction;
        [cos * across + sin * along, cos * along - sin * across]
    }

    fn visit_bilinear_samples(&self, width: usize, visit: &mut impl FnMut([usize; 3], f64)) {
        let center = (width / 2) as f64;
        let iter_linear_weights = |coordinate: f64| {
            [coordinate.floor(), coordinate.floor() + 1.0]
                .into_iter()
                .filter(|index| (0.0..width as f64).contains(index))
                .map(move |index| (index as usize, 1.0 - (index - coordinate).abs()))
        };
        for step in 0..width {
            let [x, y] = self.rotate_point([self.offset, step as f64 - center]);
            for (x, x_weight) in iter_linear_weights(center + x) {
                iter_linear_weights(center + y)
                    .for_each(|(y, y_weight)| visit([x, y, self.row], x_weight * y_weight));
            }
        }
    }

    fn visit_footprints(
        &self,
        source: PointSource,
        grid: Grid,
        visit: &mut impl FnMut([usize; 3], f64),
    ) {
        let major = usize::from(self.direction[0].abs() >= self.direction[1].abs());
        let (center, middle_row) = ((grid.width / 2) as f64, 0.5 * (grid.depth - 1) as f64);
        let origin = self.rotate_point([0.0, -source.distance]).map(|value| value + center);
        let [first_edge, vector, second_edge] =
            [-0.5, 0.0, 0.5].map(|shift| self.rotate_point([self.offset + shift, source.distance]));
        let height = self.row as f64 - middle_row;
        let squared_height = if source.is_cone { height * height } else { 0.0 };
        let path_length =
            (vector[0].powi(2) + vector[1].powi(2) + squared_height).sqrt() / vector[major].abs();
        let iter_covered_fractions = |[a, b]: [f64; 2], count: usize| {
            let compute_fraction = move |index: usize| {
                let overlap = a.max(b).min(index as f64 + 0.5) - a.min(b).max(index as f64 - 0.5);
                (overlap > 0.0).then(|| (index, overlap / (a - b).abs()))
            };
            (0..count).filter_map(compute_fraction)
        };
        for slab in 0..grid.width {
            let distance = slab as f64 - origin[major];
            let depth_ratio = distance / vector[major];
            let edges = [first_edge, second_edge]
                .map(|edge| origin[1 - major] + distance * edge[1 - major] / edge[major]);
            let row_height = if source.is_cone { depth_ratio } else { 1.0 };
            let row_edges = [-0.5, 0.5].map(|shift| middle_row + (height + shift) * row_height);
            let weight =
                path_length / if source.is_magnification_weighted { depth_ratio } else { 1.0 };
            for (minor, minor_fraction) in iter_covered_fractions(edges, grid.width) {
                for (z, z_fraction) in iter_covered_fractions(row_edges, grid.depth) {
                    let position = if major == 0 { [slab, minor, z] } else { [minor, slab, z] };
                    visit(position, weight * minor_fraction * z_fraction);
                }
            }
        }
    }
}
