//! The non-uniform FFT: interpolation of an oversampled FFT with the "exponential of a semicircle"
//! window (Barnett, Magland and af Klinteberg 2019).

use std::f64::consts::TAU;
use std::sync::Arc;

use crate::graph::{Graph, Shape, Tensor};
use crate::reconstruct::fourier::{add_centered_fft, duplicate_for_complex, find_fast_length};
use crate::reconstruct::operator::run_graph;
use crate::{Device, Grid, Result};

/// The width of the window in samples of the oversampled grid. The relative error is about 1e-4.
const TAP_COUNT: usize = 5;
/// The shape parameter of the window for twofold oversampling.
const WINDOW_SHARPNESS: f64 = 2.3 * TAP_COUNT as f64;
/// The samples are stored in rows of this length, which threads share.
const ROW_LENGTH: usize = 256;
const DENSITY_ITERATION_COUNT: usize = 8;

/// Evaluates the window at `distance` samples from its center.
fn evaluate_window(distance: f64) -> f64 {
    let square = (2.0 * distance / TAP_COUNT as f64).powi(2);
    if square < 1.0 { (WINDOW_SHARPNESS * ((1.0 - square).sqrt() - 1.0)).exp() } else { 0.0 }
}

/// Computes the Fourier transform of the window at `frequency`, in cycles per sample.
fn transform_window(frequency: f64) -> f64 {
    const NODE_COUNT: usize = 64;
    let step = TAP_COUNT as f64 / NODE_COUNT as f64;
    let nodes = (0..NODE_COUNT).map(|node| (node as f64 + 0.5) * step - 0.5 * TAP_COUNT as f64);
    nodes
        .map(|distance| step * evaluate_window(distance) * (TAU * frequency * distance).cos())
        .sum()
}

pub struct Nufft {
    grid: Grid,
    /// The periods of the oversampled FFT, and its grid, which overlaps them by the window.
    oversampled: [Grid; 2],
    pub sample_grid: Grid,
    /// The samples are sorted by position. This is each one's index in the trajectory.
    pub trajectory_indices: Vec<usize>,
    /// The frequency of each sorted sample, in cycles per field of view.
    pub frequencies: Vec<[f32; 3]>,
    points: Arc<[f32]>,
    cell_starts: Arc<[f32]>,
    /// The reciprocal of the window's transform at each voxel.
    deapodization: Arc<[f32]>,
}

impl Nufft {
    /// The sample indices must be exact in `f32`.
    pub const MAX_SAMPLE_COUNT: usize = 1 << 24;

    /// `frequencies` are in cycles per field of view, and at most half of the size of `grid`.
    pub fn new(grid: Grid, frequencies: &[[f32; 3]]) -> Self {
        let periods =
            grid.sizes().map(|size| if size > 1 { find_fast_length(2 * size) } else { 1 });
        let extended =
            Grid::from(periods.map(|period| if period > 1 { period + 2 * TAP_COUNT } else { 1 }));
        let locate_sample = |frequency: &[f32; 3]| {
            [0, 1, 2].map(|axis| {
                let position = f64::from(frequency[axis]) * periods[axis] as f64
                    / grid.sizes()[axis] as f64
                    + (extended.sizes()[axis] / 2) as f64;
                ((position - 0.5 * TAP_COUNT as f64).ceil().max(0.0) as usize, position)
            })
        };
        let cells: Vec<usize> = frequencies
            .iter()
            .map(|frequency| {
                extended.linear_index(locate_sample(frequency).map(|(first, _)| first))
            })
            .collect();
        let mut trajectory_indices: Vec<usize> = (0..cells.len()).collect();
        trajectory_indices.sort_by_key(|&index| cells[index]);
        let frequencies: Vec<[f32; 3]> =
            trajectory_indices.iter().map(|&index| frequencies[index]).collect();
        let sample_grid = Grid::plane(ROW_LENGTH, cells.len().div_ceil(ROW_LENGTH));
        let mut points = Vec::new();
        for location in frequencies.iter().map(locate_sample) {
            points.extend(location.map(|(first, _)| first as f32));
            for (first, position) in location {
                points.extend(
                    (first..first + TAP_COUNT)
                        .map(|tap| evaluate_window(tap as f64 - position) as f32),
                );
            }
        }
        points.resize(sample_grid.voxel_count() * 3 * (TAP_COUNT + 1), 0.0);
        let mut cell_starts = vec![0.0; extended.voxel_count() + 1];
        cells.iter().for_each(|&cell| cell_starts[cell + 1] += 1.0);
        (1..cell_starts.len()).for_each(|cell| cell_starts[cell] += cell_starts[cell - 1]);
        let [xs, ys, zs] = [0, 1, 2].map(|axis| -> Vec<f64> {
            let (size, period) = (grid.sizes()[axis], periods[axis] as f64);
            let compute_factor = |index: usize| {
                (period / size as f64).sqrt()
                    / transform_window((index as f64 - (size / 2) as f64) / period)
            };
            if size > 1 { (0..size).map(compute_factor).collect() } else { vec![1.0] }
        });
        Self {
            grid,
            oversampled: [periods.into(), extended],
            sample_grid,
            trajectory_indices,
            frequencies,
            points: points.into(),
            cell_starts: cell_starts.into(),
            deapodization: duplicate_for_complex(
                grid.iter_positions().map(|[x, y, z]| (xs[x] * ys[y] * zs[z]) as f32),
            ),
        }
    }

    fn add_interpolation(&self, graph: &mut Graph, spectra: Tensor) -> Tensor {
        let points =
            graph.constant(Shape::new(1, self.sample_grid, 3 * (TAP_COUNT + 1)), &self.points);
        let cell_starts =
            graph.constant(Shape::matrix(self.cell_starts.len(), 1), &self.cell_starts);
        graph.interpolate(spectra, points, cell_starts)
    }

    /// Adds the Fourier sums of the complex `images`, scaled like an orthonormal FFT.
    pub fn add_forward(&self, graph: &mut Graph, images: Tensor) -> Tensor {
        let deapodization = graph.constant(Shape::new(1, self.grid, 2), &self.deapodization);
        let images = graph.map(images * deapodization);
        let spectra = add_centered_fft(graph, images, self.oversampled, false);
        self.add_interpolation(graph, spectra)
    }

    /// Computes the area of each sample that is 1 in `mask`, in Cartesian samples, by the iteration
    /// of Pipe and Menon (1999).
    pub fn compute_sample_areas(&self, device: &Device, mask: &[f32]) -> Result<Vec<f32>> {
        let [periods, extended] = self.oversampled;
        let axis_count = periods.sizes().iter().filter(|&&period| period > 1).count() as i32;
        let kernel_area = transform_window(0.0).powi(2 * axis_count)
            * self.grid.voxel_count() as f64
            / periods.voxel_count() as f64;
        let shape = Shape::new(1, self.sample_grid, 2);
        let areas = run_graph(
            device,
            shape,
            &duplicate_for_complex(mask.iter().copied()),
            |graph, mask| {
                (0..DENSITY_ITERATION_COUNT).fold(mask, |areas, _| {
                    let spread =
                        graph.apply_adjoint(areas, shape.with_grid(extended), |graph, grid| {
                            self.add_interpolation(graph, grid)
                        });
                    let density = self.add_interpolation(graph, spread);
                    graph.map(areas * kernel_area / (density + 1e-9))
                })
            },
        )?;
        Ok(areas.into_iter().step_by(2).collect())
    }

    /// Counts the samples per Cartesian sample, by linear weights. The result is at least 1.
    pub fn compute_densities(&self) -> Vec<f32> {
        let (sizes, mut densities) = (self.grid.sizes(), vec![0.0f32; self.grid.voxel_count()]);
        for (frequency, corner) in self
            .frequencies
            .iter()
            .flat_map(|frequency| (0..8).map(move |corner| (frequency, corner)))
        {
            let bins = [0, 1, 2].map(|axis| frequency[axis].floor() + (corner >> axis & 1) as f32);
            let position = [0, 1, 2].map(|axis| {
                (bins[axis] as isize + (sizes[axis] / 2) as isize).rem_euclid(sizes[axis] as isize)
                    as usize
            });
            densities[self.grid.linear_index(position)] +=
                (0..3).map(|axis| 1.0 - (frequency[axis] - bins[axis]).abs()).product::<f32>();
        }
        densities.into_iter().map(|density| density.max(1.0)).collect()
    }
}
