//! The Fourier encoding of coil images, on a Cartesian grid or along a trajectory.

use std::sync::Arc;

use num_complex::Complex32;

use super::nufft::Nufft;
use crate::graph::{Graph, Shape, Tensor};
use crate::reconstruct::fourier::add_centered_fft;
use crate::reconstruct::operator::run_graph;
use crate::{Device, Grid, Result};

/// The map from an image to the k-space samples of one coil.
#[derive(Clone)]
pub struct Encoding {
    pub grid: Grid,
    /// `None` for Cartesian samples.
    pub nufft: Option<Arc<Nufft>>,
}

impl Encoding {
    /// Returns the grid of the samples of one coil.
    pub fn get_sample_grid(&self) -> Grid {
        self.nufft.as_ref().map_or(self.grid, |nufft| nufft.sample_grid)
    }

    /// Returns the frequency of sample `index`, in cycles per field of view.
    pub fn get_frequency(&self, index: usize) -> [f32; 3] {
        match &self.nufft {
            Some(nufft) => nufft.frequencies.get(index).copied().unwrap_or_default(),
            None => {
                let position = self.grid.unravel_index(index);
                [0, 1, 2].map(|axis| position[axis] as f32 - (self.grid.sizes()[axis] / 2) as f32)
            }
        }
    }

    /// Computes the squared radial frequency of sample `index`, in cycles per voxel.
    pub fn compute_squared_radius(&self, index: usize) -> f32 {
        self.get_frequency(index)
            .into_iter()
            .zip(self.grid.sizes())
            .map(|(frequency, size)| (frequency / size as f32).powi(2))
            .sum()
    }

    /// Adds the orthonormal Fourier transform of `coil_images`.
    pub fn add_forward(&self, graph: &mut Graph, coil_images: Tensor) -> Tensor {
        match &self.nufft {
            Some(nufft) => nufft.add_forward(graph, coil_images),
            None => add_centered_fft(graph, coil_images, [self.grid; 2], false),
        }
    }

    /// Computes each coil's image: the adjoint of its `kspace`, times the `weights` of the samples.
    pub fn compute_coil_images(
        &self,
        device: &Device,
        kspace: &[Complex32],
        weights: &[f32],
    ) -> Result<Vec<Complex32>> {
        let weighted: Vec<Complex32> = kspace
            .iter()
            .zip(weights.iter().cycle())
            .map(|(sample, weight)| sample * weight)
            .collect();
        let shape = Shape::new(kspace.len() / weights.len(), self.get_sample_grid(), 2);
        let images = run_graph(device, shape, bytemuck::cast_slice(&weighted), |graph, kspace| {
            graph.apply_adjoint(kspace, shape.with_grid(self.grid), |graph, images| {
                self.add_forward(graph, images)
            })
        })?;
        Ok(bytemuck::pod_collect_to_vec(&images))
    }

    /// Computes the area of k-space that each sample represents. Those that are 0 in `mask` have none.
    pub fn compute_sample_areas(&self, device: &Device, mask: &[f32]) -> Result<Vec<f32>> {
        self.nufft
            .as_ref()
            .map_or_else(|| Ok(mask.to_vec()), |nufft| nufft.compute_sample_areas(device, mask))
    }
}
