//! The SENSE operator: multiplication by each coil's sensitivity, and then the Fourier encoding.

use std::sync::Arc;

use bytemuck::cast_slice;
use num_complex::Complex32;

use super::encoding::Encoding;
use crate::graph::{Graph, Shape, Tensor};
use crate::reconstruct::data_term::DataTerm;
use crate::reconstruct::fourier::{add_centered_fft, duplicate_for_complex};
use crate::reconstruct::frame_problem::Modality;
use crate::reconstruct::operator::LinearOperator;
use crate::reconstruct::schedule::Artifact;
use crate::reconstruct::validation::is_index_selected;
use crate::{Device, Result};

/// Samples below this frequency, in cycles per voxel, are too informative to be held out.
const MIN_HELD_OUT_FREQUENCY: f32 = 0.1;

pub struct SenseOperator {
    encoding: Encoding,
    /// The complex maps of all coils, multiplied by the image's estimated phase.
    maps: Arc<[f32]>,
    /// The power of two by which `maps` were divided, so that their squares stay within `f32`.
    map_scale: f64,
    /// Each voxel's squared sensitivity, summed over coils.
    coil_powers: Vec<f32>,
    /// The mean of the positive `coil_powers`.
    mean_power: f64,
    mismatch_cause: &'static str,
}

/// Sums the products of `coil_images` and the conjugate `maps` over the coils.
pub fn combine_coils(
    coil_images: &[Complex32],
    maps: &[Complex32],
    voxel_count: usize,
) -> Vec<Complex32> {
    let mut image = vec![Complex32::ZERO; voxel_count];
    for (coil_image, map) in coil_images.chunks(voxel_count).zip(maps.chunks(voxel_count)) {
        image
            .iter_mut()
            .zip(coil_image.iter().zip(map))
            .for_each(|(sum, (value, sensitivity))| *sum += value * sensitivity.conj());
    }
    image
}

impl SenseOperator {
    pub fn new(encoding: Encoding, maps: &[Complex32], mismatch_cause: &'static str) -> Self {
        let DataTerm { values, scale: map_scale, .. } =
            DataTerm::from_weights(cast_slice(maps).to_vec(), Vec::new());
        let maps = cast_slice(&values);
        let coil_powers: Vec<f32> = combine_coils(maps, maps, encoding.grid.voxel_count())
            .iter()
            .map(|power| power.re)
            .collect();
        let support_size = coil_powers.iter().filter(|&&power| power > 0.0).count();
        let total_power = coil_powers.iter().copied().map(f64::from).sum::<f64>();
        let mean_power = if support_size > 0 { total_power / support_size as f64 } else { 1.0 };
        Self { encoding, maps: values.into(), map_scale, coil_powers, mean_power, mismatch_cause }
    }

    /// Returns whether each frequency is either measured exactly or not at all.
    fn is_projection(&self) -> bool {
        self.count_coils() == 1 && self.encoding.nufft.is_none()
    }

    fn count_coils(&self) -> usize {
        self.maps.len() / (2 * self.coil_powers.len())
    }

    /// Applies the adjoint to `kspace` times the `weights` of its samples, and divides each voxel by its
    /// coil power to the power of `exponent`. Yields `None` for a voxel without sensitivity.
    pub fn combine_weighted(
        &self,
        device: &Device,
        (kspace, weights): (&[f32], &[f32]),
        exponent: f32,
    ) -> Result<impl Iterator<Item = Option<Complex32>>> {
        let coil_images = self.encoding.compute_coil_images(device, cast_slice(kspace), weights)?;
        let image = combine_coils(&coil_images, cast_slice(&self.maps), self.coil_powers.len());
        let min_power = (1e-6 * self.mean_power) as f32;
        let voxels = image.into_iter().zip(&self.coil_powers);
        Ok(voxels.map(move |(value, &power)| {
            (power > 0.0).then(|| value / power.max(min_power).powf(exponent))
        }))
    }
}

impl LinearOperator for SenseOperator {
    fn image_shape(&self) -> Shape {
        Shape::new(1, self.encoding.grid, 2)
    }

    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        let maps =
            graph.constant(Shape::new(self.count_coils(), self.encoding.grid, 2), &self.maps);
        let coil_images = graph.multiply_complex(image, maps);
        self.encoding.add_forward(graph, coil_images)
    }

    /// Divides by the coil power or, for a trajectory, by the density of the samples in k-space.
    fn add_preconditioner(&self, graph: &mut Graph, image: Tensor, damping: Tensor) -> Tensor {
        let Some(nufft) = &self.encoding.nufft else {
            let powers = graph
                .constant(image.shape(), &duplicate_for_complex(self.coil_powers.iter().copied()));
            return graph.map(image / (powers + damping));
        };
        let grids = [self.encoding.grid; 2];
        let densities =
            graph.constant(image.shape(), &duplicate_for_complex(nufft.compute_densities()));
        let spectrum = add_centered_fft(graph, image, grids, false);
        let scaled = graph.map(spectrum / (densities * self.mean_power + damping));
        add_centered_fft(graph, scaled, grids, true)
    }

    /// Several coils, or the dense center of a trajectory, measure most of any change.
    fn add_null_space_part(&self, _graph: &mut Graph, image: Tensor) -> Option<Tensor> {
        self.is_projection().then_some(image)
    }

    fn typical_eigenvalue(&self) -> f64 {
        self.mean_power
    }

    fn cg_step_count(&self) -> usize {
        if self.is_projection() { 1 } else { 4 }
    }
}

impl Modality for SenseOperator {
    /// Computes the zero-filled or, for a trajectory, the density-compensated reconstruction.
    fn reconstruct_direct(
        &self,
        device: &Device,
        data: &DataTerm,
        _strength: f64,
    ) -> Result<Vec<f32>> {
        let weights =
            data.weights.iter().step_by(2).take(self.encoding.get_sample_grid().voxel_count());
        let mask: Vec<f32> = weights.map(|&weight| (weight > 0.0).into()).collect();
        let areas = self.encoding.compute_sample_areas(device, &mask)?;
        let image = self
            .combine_weighted(device, (&data.values, &areas), 1.0)?
            .map(Option::unwrap_or_default);
        Ok(image.flat_map(|value| [value.re, value.im]).collect())
    }

    fn extract_output_image(&self, image: &[f32]) -> Vec<f32> {
        let voxels = cast_slice::<_, Complex32>(image).iter().zip(&self.coil_powers);
        voxels
            .map(
                |(value, &power)| {
                    if power > 0.0 { value.norm_sqr().sqrt() / self.map_scale as f32 } else { 0.0 }
                },
            )
            .collect()
    }

    /// Coils of a total power of 1 add no noise, so only the positions count.
    fn compute_measured_fraction(&self, data: &DataTerm) -> f64 {
        (data.count_measurements() as f64 / self.maps.len() as f64).min(1.0)
    }

    fn get_artifact(&self) -> Artifact {
        Artifact::Ghosts
    }

    fn is_held_out(&self, index: usize) -> bool {
        let sample = index / 2 % self.encoding.get_sample_grid().voxel_count();
        is_index_selected(sample)
            && self.encoding.compute_squared_radius(sample) > MIN_HELD_OUT_FREQUENCY.powi(2)
    }

    fn describe_mismatch(&self) -> &'static str {
        self.mismatch_cause
    }
}
