//! Turns the k-space of one frame into an inverse problem: its coil maps, phase and noise.

use std::f32::consts::TAU;

use bytemuck::cast_slice;
use num_complex::Complex32;
use pgdl_image::statistics::estimate_robust_std;

use super::encoding::Encoding;
use super::sense::{SenseOperator, combine_coils};
use super::{coils, espirit};
use crate::graph::Shape;
use crate::reconstruct::fourier::add_centered_fft;
use crate::reconstruct::frame_problem::FrameProblem;
use crate::reconstruct::operator::run_graph;
use crate::reconstruct::{DataTerm, Prior};
use crate::{Device, Grid, Result};

/// The standard deviation of the Gaussian window for the phase estimate, in k-space samples.
const PHASE_WINDOW_SIGMA: f32 = 4.0;
/// The noise is estimated from this fraction of the samples, those with the highest frequencies.
const NOISE_SAMPLE_FRACTION: f64 = 0.2;
/// The image is shifted by half of its field of view if its energy near the center of an axis is below
/// the first fraction of that near its ends, or below the second if another axis is shifted.
const MAX_CENTRAL_ENERGY_RATIOS: [f32; 2] = [0.05, 0.5];
/// A split image has at least this energy at both ends of the axis, relative to the mean along it.
const MIN_EDGE_ENERGY_RATIO: f64 = 0.5;

pub struct Acquisition {
    encoding: Encoding,
    /// The samples of each coil, divided by `scale`.
    kspace: Vec<Complex32>,
    scale: f64,
    /// 1 for each sample that was acquired, and 0 for the others.
    mask: Vec<f32>,
    /// The acquired samples, from the highest frequency to the lowest.
    sorted_samples: Vec<usize>,
}

impl Acquisition {
    /// Returns `None` if all of `kspace` is 0.
    pub fn new(encoding: Encoding, kspace: &[Complex32]) -> Option<Self> {
        let DataTerm { values, scale, .. } =
            DataTerm::from_weights(cast_slice(kspace).to_vec(), Vec::new());
        let mut kspace: Vec<Complex32> = cast_slice(&values).to_vec();
        if encoding.nufft.is_none() {
            if let count @ 1.. = super::spikes::remove_spikes(&mut kspace, encoding.grid) {
                log::warn!("spikes in k-space are treated as unsampled; count: {count}");
            }
            super::axes::center_echo(&mut kspace, encoding.grid);
        }
        let sample_count = encoding.get_sample_grid().voxel_count();
        let is_acquired = |index: usize| {
            kspace[index..].iter().step_by(sample_count).any(|&sample| sample != Complex32::ZERO)
        };
        let mask: Vec<f32> = (0..sample_count).map(|index| is_acquired(index).into()).collect();
        let mut sorted_samples: Vec<usize> =
            (0..sample_count).filter(|&index| mask[index] > 0.0).collect();
        sorted_samples
            .sort_by_cached_key(|&index| !encoding.compute_squared_radius(index).to_bits());
        (!sorted_samples.is_empty()).then_some(Self {
            encoding,
            kspace,
            scale,
            mask,
            sorted_samples,
        })
    }

    fn count_coils(&self) -> usize {
        self.kspace.len() / self.mask.len()
    }

    /// Returns the outermost samples, or the same number just inside them if `is_inner`.
    fn get_noise_samples(&self, is_inner: bool) -> &[usize] {
        let count = (NOISE_SAMPLE_FRACTION * self.sorted_samples.len() as f64).ceil() as usize;
        self.sorted_samples.chunks(count).nth(is_inner.into()).unwrap_or_default()
    }

    fn compute_covariance(&self, samples: &[usize]) -> nalgebra::DMatrix<Complex32> {
        coils::compute_covariance(&self.kspace, self.count_coils(), samples)
    }

    /// Computes the coil images from the samples, with `areas`, in the window of the phase estimate.
    fn compute_smooth_images(&self, device: &Device, areas: &[f32]) -> Result<Vec<Complex32>> {
        let mut weights = areas.to_vec();
        for &index in &self.sorted_samples {
            let exponent = -0.5
                * self
                    .encoding
                    .get_frequency(index)
                    .iter()
                    .map(|frequency| (frequency / PHASE_WINDOW_SIGMA).powi(2))
                    .sum::<f32>();
            weights[index] *= if exponent > -30.0 { exponent.exp() } else { 0.0 };
        }
        self.encoding.compute_coil_images(device, &self.kspace, &weights)
    }

    /// Recognizes a Cartesian image whose origin is at index 0 of some axes, from a missing `ifftshift`,
    /// and centers it. Returns whether there was one.
    fn center_image(&mut self, coil_images: &[Complex32]) -> bool {
        let grid = self.encoding.grid;
        let profiles = super::axes::compute_energy_profiles(coil_images, grid);
        let ratios = profiles.map(|profile| {
            let (size, band) = (profile.len(), profile.len() / 16);
            let sum_near = |center: usize| {
                (center + size - band..center + size + band)
                    .map(|index| profile[index % size])
                    .sum::<f64>()
            };
            // Separate objects also leave the center empty, but do not continue across the edge.
            let is_continuous = profile[0].min(profile[size - 1])
                >= MIN_EDGE_ENERGY_RATIO * profile.iter().sum::<f64>() / size as f64;
            if band > 0 && is_continuous {
                (sum_near(size / 2) / sum_near(0)) as f32
            } else {
                f32::MAX
            }
        });
        let [max_ratio, max_other_ratio] = MAX_CENTRAL_ENERGY_RATIOS;
        if !ratios.iter().any(|&ratio| ratio < max_ratio) {
            return false;
        }
        log::info!("the image was split across the edges, as by a missing ifftshift; centering it");
        let compute_turns = |axis: usize, index: usize| {
            let (size, center) = (grid.sizes()[axis], grid.sizes()[axis] / 2);
            f32::from(ratios[axis] < max_other_ratio)
                * ((index + size - center) * center % size) as f32
                / size as f32
        };
        let phasors: Vec<_> = grid
            .iter_positions()
            .map(|position| {
                Complex32::cis(
                    TAU * (0..3).map(|axis| compute_turns(axis, position[axis])).sum::<f32>(),
                )
            })
            .collect();
        self.kspace
            .iter_mut()
            .zip(phasors.iter().cycle())
            .for_each(|(sample, phasor)| *sample *= phasor);
        true
    }

    /// Estimates the maps from the calibration region, which gridding provides for a trajectory.
    fn estimate_maps(
        &self,
        device: &Device,
        areas: &[f32],
        smooth_images: &[Complex32],
    ) -> Result<Vec<Complex32>> {
        let (grid, coil_count) = (self.encoding.grid, self.count_coils());
        let (calibration, region) = if self.encoding.nufft.is_some() {
            let region =
                Grid::from(grid.sizes().map(|size| size.min(espirit::MAX_CALIBRATION_SIZE)));
            let images = self.encoding.compute_coil_images(device, &self.kspace, areas)?;
            let samples = run_graph(
                device,
                Shape::new(coil_count, grid, 2),
                cast_slice(&images),
                |graph, images| add_centered_fft(graph, images, [grid, region], false),
            )?;
            (cast_slice(&samples).to_vec(), region)
        } else {
            espirit::crop_calibration_region(&self.kspace, &self.mask, grid)?
        };
        let noise_variance =
            self.compute_covariance(self.get_noise_samples(false)).trace().re / coil_count as f32;
        Ok(espirit::estimate_maps((&calibration, region), noise_variance, smooth_images, grid))
    }

    /// Decorrelates the coils of the samples and `maps`, if the outer k-space is flat and so shows their
    /// noise.
    fn whiten_coils(&mut self, maps: &mut Vec<Complex32>) {
        let [outer, inner] =
            [false, true].map(|is_inner| self.compute_covariance(self.get_noise_samples(is_inner)));
        if inner.trace().re < 1.5 * outer.trace().re
            && self.get_noise_samples(false).len() > 30 * self.count_coils()
            && let Some(matrix) = coils::build_whitening(outer)
        {
            log::debug!("decorrelating the noise of the coils");
            (self.kspace, *maps) =
                (coils::mix_coils(&self.kspace, &matrix), coils::mix_coils(maps, &matrix));
        }
    }

    /// Estimates the noise from a high-pass image, in which edges are sparse. Takes the smaller estimate
    /// of the real and the imaginary part, because one part may contain no edges.
    fn estimate_sigma(&self, device: &Device, operator: &SenseOperator) -> Result<f64> {
        let (samples, mut weights) = (self.get_noise_samples(false), vec![0.0; self.mask.len()]);
        // A taper keeps edges from ringing across the image. Its mean square is 3/8.
        let count = samples.len() as f32;
        let gain = (self.encoding.grid.voxel_count() as f32 / (0.375 * count)).sqrt();
        for (rank, &index) in samples.iter().enumerate() {
            weights[index] = gain * (0.25 * TAU * (rank as f32 + 0.5) / count).cos().powi(2);
        }
        let image = operator.combine_weighted(device, (cast_slice(&self.kspace), &weights), 0.5)?;
        let (real, imaginary): (Vec<_>, Vec<_>) =
            image.flatten().map(|value| (value.re, value.im)).unzip();
        Ok(estimate_robust_std(&real).min(estimate_robust_std(&imaginary)))
    }

    /// Builds the problem. The `maps` of several coils, and `sigma`, are estimated if they are `None`.
    pub fn into_problem(
        mut self,
        device: &Device,
        maps: Option<&[Complex32]>,
        sigma: Option<f64>,
    ) -> Result<FrameProblem> {
        if maps.is_none()
            && let Some(matrix) =
                coils::build_compression(self.compute_covariance(&self.sorted_samples))
        {
            self.kspace = coils::mix_coils(&self.kspace, &matrix);
        }
        let areas = self.encoding.compute_sample_areas(device, &self.mask)?;
        let mut smooth_images = self.compute_smooth_images(device, &areas)?;
        if maps.is_none() && self.encoding.nufft.is_none() && self.center_image(&smooth_images) {
            smooth_images = self.compute_smooth_images(device, &areas)?;
        }
        let voxel_count = self.encoding.grid.voxel_count();
        let (mut maps, mismatch_cause) = match maps {
            Some(maps) => (
                maps.to_vec(),
                "the maps may belong to another scan, or differ from the k-space by an fftshift",
            ),
            None if self.count_coils() == 1 => (
                vec![Complex32::ONE; voxel_count],
                "the k-space may have spikes, or a wrong trajectory",
            ),
            None => (
                self.estimate_maps(device, &areas, &smooth_images)?,
                "the coil maps do not explain the data, as when the object moved or exceeds the field of view",
            ),
        };
        let smooth_image = combine_coils(&smooth_images, &maps, voxel_count);
        let phasors: Vec<_> = smooth_image
            .iter()
            .map(
                |value| {
                    if value.norm().is_normal() { value / value.norm() } else { Complex32::ONE }
                },
            )
            .collect();
        maps.iter_mut()
            .zip(phasors.iter().cycle())
            .for_each(|(sensitivity, phasor)| *sensitivity *= phasor);
        self.whiten_coils(&mut maps);
        let operator = SenseOperator::new(self.encoding.clone(), &maps, mismatch_cause);
        let sigma = sigma.map_or_else(
            || self.estimate_sigma(device, &operator),
            |sigma| Ok((sigma / self.scale).min(1e3)),
        )?;
        let weights = self
            .mask
            .iter()
            .flat_map(|&weight| [weight; 2])
            .collect::<Vec<_>>()
            .repeat(self.count_coils());
        let data = DataTerm {
            values: cast_slice(&self.kspace).to_vec(),
            scale: self.scale,
            weights,
            sigma,
            correlation: None,
            saturation_mask: None,
        };
        Ok(FrameProblem { modality: Box::new(operator), data, prior: Prior::default() })
    }
}
