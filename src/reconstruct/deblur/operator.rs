//! The blur operator: circular convolution on a padded grid, followed by cropping.

use std::sync::Arc;

use num_complex::Complex32;
use pgdl_core::{ensure, ensure_memory};

use super::boundary::BoundaryCondition;
use super::psf::PsfKernel;
use crate::error::ReconstructError;
use crate::graph::{Fft, Graph, Shape, Tensor};
use crate::reconstruct::fourier::{RealFft, duplicate_for_complex, find_fast_length};
use crate::reconstruct::operator::run_graph;
use crate::{Device, Grid, Result};

/// The PSF removes the frequencies at which its power gain is below this.
const STOP_BAND_GAIN: f64 = 4e-4;

pub struct Convolution {
    /// The grid of the blurred image.
    pub output_grid: Grid,
    /// The grid of the unknown image, which has margins along the unconstrained axes.
    pub grid: Grid,
    /// The position of the blurred image in `grid`.
    crop_offset: [usize; 3],
    pub fft: RealFft,
    /// The complex spectrum of the PSF.
    transfer_function: Arc<[f32]>,
    /// Its squared magnitude, for both channels.
    eigenvalues: Arc<[f32]>,
}

impl Convolution {
    /// `margins` are the voxels before and after the image, along each axis, that it depends on.
    pub fn new(
        device: &Device,
        output_grid: Grid,
        kernel: &PsfKernel,
        margins: [[usize; 2]; 3],
        boundary_conditions: &[BoundaryCondition; 3],
    ) -> Result<Self> {
        let (mut periods, mut sizes, mut crop_offset) =
            (output_grid.sizes(), output_grid.sizes(), [0; 3]);
        for (axis, [before, after]) in margins.into_iter().enumerate() {
            if boundary_conditions[axis] != BoundaryCondition::Periodic && before + after > 0 {
                periods[axis] = find_fast_length(sizes[axis] + before + after);
            }
            if boundary_conditions[axis] == BoundaryCondition::Unconstrained && before + after > 0 {
                crop_offset[axis] = before + (periods[axis] - sizes[axis] - before - after) / 2;
                sizes[axis] = periods[axis];
            }
        }
        let fft = RealFft(periods.into());
        ensure!(
            periods.iter().all(|&period| period <= Fft::MAX_LENGTH),
            ReconstructError::AxisTooLong { grid: fft.0, max_length: Fft::MAX_LENGTH }
        );
        ensure_memory(32 * fft.0.voxel_count())?;
        let spectrum =
            fft.compute_spectrum(device, (&kernel.weights, kernel.grid), kernel.origin)?;
        Ok(Self {
            output_grid,
            grid: sizes.into(),
            crop_offset,
            fft,
            eigenvalues: duplicate_for_complex(spectrum.iter().map(Complex32::norm_sqr)),
            transfer_function: bytemuck::cast_slice(&spectrum).into(),
        })
    }

    pub fn get_transfer_function(&self) -> &[Complex32] {
        bytemuck::cast_slice(&self.transfer_function)
    }

    pub fn get_image_shape(&self) -> Shape {
        Shape::new(1, self.grid, 1)
    }

    pub fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        let spectrum = self.fft.add_forward(graph, image, [0; 3]);
        let transfer_function = self.fft.add_table(graph, &self.transfer_function);
        let blurred = graph.multiply_complex(spectrum, transfer_function);
        self.fft.add_inverse(graph, blurred, self.output_grid, self.crop_offset)
    }

    pub fn add_preconditioner(&self, graph: &mut Graph, image: Tensor, damping: Tensor) -> Tensor {
        self.fft.add_filter(graph, image, &self.eigenvalues, Some(damping))
    }

    /// Returns the part of `blurred` at the frequencies that the PSF removes.
    pub fn extract_stop_band(&self, device: &Device, blurred: &[f32]) -> Result<Vec<f32>> {
        let (shape, padded) =
            (Shape::new(1, self.fft.0, 1), self.pad_symmetric(blurred, self.fft.0));
        run_graph(device, shape, &padded, |graph, image| {
            let spectrum = self.fft.add_forward(graph, image, [0; 3]);
            let eigenvalues = self.fft.add_table(graph, &self.eigenvalues);
            let filtered = graph.map(spectrum * STOP_BAND_GAIN / (eigenvalues + STOP_BAND_GAIN));
            self.fft.add_inverse(graph, filtered, self.output_grid, self.crop_offset)
        })
    }

    /// Extends `values`, a blurred image, to `grid` by mirroring, with the edge voxel repeated.
    pub fn pad_symmetric(&self, values: &[f32], grid: Grid) -> Vec<f32> {
        let [columns, rows, planes] = [0, 1, 2].map(|axis| -> Vec<usize> {
            let (size, length) = (self.output_grid.sizes()[axis], grid.sizes()[axis]);
            // Without margins, the end of the padding precedes the image in the periodic grid.
            let start = if self.grid.sizes()[axis] == size { (length - size) / 2 } else { 0 };
            let mirror_index = |index: usize| {
                let offset =
                    ((index + start) % length) as isize - (start + self.crop_offset[axis]) as isize;
                let index = offset.rem_euclid(2 * size as isize) as usize;
                index.min(2 * size - 1 - index)
            };
            (0..length).map(mirror_index).collect()
        });
        let mut padded = Vec::with_capacity(grid.voxel_count());
        for (&z, &y) in planes.iter().flat_map(|z| rows.iter().map(move |y| (z, y))) {
            let row = &values[self.output_grid.linear_index([0, y, z])..];
            padded.extend(columns.iter().map(|&x| row[x]));
        }
        padded
    }

    /// Removes the margins of `image`.
    pub fn crop_margins(&self, image: &[f32]) -> Vec<f32> {
        let rows = Grid { width: 1, ..self.output_grid }.iter_positions().map(|position| {
            let start = self
                .grid
                .linear_index([0, 1, 2].map(|axis| position[axis] + self.crop_offset[axis]));
            &image[start..][..self.output_grid.width]
        });
        rows.collect::<Vec<_>>().concat()
    }
}
