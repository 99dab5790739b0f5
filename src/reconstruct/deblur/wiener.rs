//! The Wiener filter, for an image whose power spectrum decays with the cube of the frequency, or is
//! flat like that of point sources.

use std::f32::consts::PI;
use std::sync::Arc;

use pgdl_image::statistics::sum_deterministic;

use super::operator::Convolution;
use crate::graph::Shape;
use crate::noise::Noise;
use crate::reconstruct::data_term::NoiseCorrelation;
use crate::reconstruct::fourier::duplicate_for_complex;
use crate::reconstruct::operator::run_graph;
use crate::{Device, Grid, Result};

/// Mirrored margins do not satisfy the blur model, and cause ringing under weaker regularization.
const MIN_REGULARIZATION: f64 = 0.1;
/// The penalty of the flat spectrum, which applies from 0.02 cycles per voxel on.
const FLAT_PENALTY: f32 = 0.01;
/// The noise power is at least this fraction of its peak, because the PSF is least reliable at the
/// frequencies where correlated noise vanishes.
const MIN_RELATIVE_NOISE_POWER: f32 = 0.3;

pub struct WienerFilter {
    /// The ratio of noise to image power in each bin of the spectrum.
    noise_ratios: Vec<f32>,
    /// The geometric mean of the blur's power gain in the band where the image sinks into the noise.
    pub cutoff_gain: f64,
    /// The mean fraction of each frequency that the filter restores.
    pub passed_fraction: f64,
    pub correlation: Option<NoiseCorrelation>,
}

impl WienerFilter {
    /// Fits the filter to `blurred`, by a grid search for the maximum marginal likelihood of its
    /// periodogram. The noise is at least `noise`.
    pub fn fit_to_image(
        device: &Device,
        convolution: &Convolution,
        blurred: &[f32],
        noise: &Noise,
    ) -> Result<Self> {
        let fft = convolution.fft;
        let noise_powers = compute_noise_powers(device, convolution, noise)?;
        let get_noise_power = |bin: usize| noise_powers.as_ref().map_or(1.0, |powers| powers[bin]);
        let squared_frequencies: Vec<f32> = fft.iter_squared_frequencies().collect();
        // The ratio of noise to image power at a regularization of 1.
        let compute_ratio = |bin: usize, is_flat: bool| {
            let penalty = squared_frequencies[bin] * squared_frequencies[bin].sqrt();
            get_noise_power(bin) * if is_flat { (1e3 * penalty).min(FLAT_PENALTY) } else { penalty }
        };
        let (windowed, window_energy) = apply_sine_window(blurred, convolution.output_grid);
        let spectrum =
            fft.compute_spectrum(device, (&windowed, convolution.output_grid), [0; 3])?;
        let white_power = (noise.sigma * noise.sigma).max(1e-20) * window_energy;
        // For a sample of bins: the observed power, and the signal power of both spectra, all
        // relative to the noise.
        let bins: Vec<usize> = (1..spectrum.len()).step_by((spectrum.len() >> 12) | 1).collect();
        let get_gain = |bin: usize| f64::from(convolution.get_transfer_function()[bin].norm_sqr());
        let compute_powers = |&bin: &usize| {
            let observed = f64::from(spectrum[bin].norm_sqr() / get_noise_power(bin)) / white_power;
            (
                observed,
                [false, true].map(|is_flat| get_gain(bin) / f64::from(compute_ratio(bin, is_flat))),
            )
        };
        let powers: Vec<_> = bins.iter().map(compute_powers).collect();
        let compute_negative_log_likelihood = |(is_flat, regularization): (bool, f64)| {
            let [mut log_sum, mut ratio_sum] = [0.0; 2];
            for (observed, signals) in &powers {
                let variance = 1.0 + signals[usize::from(is_flat)] / regularization;
                (log_sum, ratio_sum) = (log_sum + variance.ln(), ratio_sum + observed / variance);
            }
            let scale = (ratio_sum / powers.len() as f64).max(1.0);
            log_sum + powers.len() as f64 * scale.ln() + ratio_sum / scale
        };
        let candidates = (0..40)
            .map(|exponent| MIN_REGULARIZATION * 1.5f64.powi(exponent))
            .flat_map(|regularization| [(false, regularization), (true, regularization)]);
        let scored =
            candidates.map(|candidate| (compute_negative_log_likelihood(candidate), candidate));
        let (is_flat, regularization) = scored
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or((false, 1.0), |(_, candidate)| candidate);
        let noise_ratios: Vec<f32> = (0..spectrum.len())
            .map(|bin| regularization as f32 * compute_ratio(bin, is_flat))
            .collect();

        let [mut total_weight, mut log_gain, mut log_power] = [f64::MIN_POSITIVE, 0.0, 0.0];
        let mut passed_fraction = 0.0;
        for &bin in &bins {
            let passed = get_gain(bin) / (get_gain(bin) + f64::from(noise_ratios[bin]));
            let weight = passed * passed * (1.0 - passed);
            passed_fraction += passed / bins.len() as f64;
            total_weight += weight;
            log_gain += weight * get_gain(bin).max(1e-30).ln();
            log_power += weight * f64::from(get_noise_power(bin)).ln();
        }
        let band_power = (log_power / total_weight).exp();
        let correlation = noise_powers.map(|powers| {
            let gains =
                duplicate_for_complex(powers.into_iter().map(|power| band_power as f32 / power));
            NoiseCorrelation::Spectrum { fft, gains, band_power }
        });
        Ok(Self {
            noise_ratios,
            cutoff_gain: (log_gain / total_weight).exp(),
            passed_fraction,
            correlation,
        })
    }

    /// Deconvolves `blurred`, with the regularization divided by `strength`. The result has margins.
    pub fn deconvolve_image(
        &self,
        device: &Device,
        convolution: &Convolution,
        blurred: &[f32],
        strength: f64,
    ) -> Result<Vec<f32>> {
        let fft = convolution.fft;
        let bins = convolution.get_transfer_function().iter().zip(&self.noise_ratios);
        let gains: Vec<_> = bins
            .map(|(gain, ratio)| gain.conj() / (gain.norm_sqr() + ratio / strength as f32))
            .collect();
        run_graph(
            device,
            Shape::new(1, fft.0, 1),
            &convolution.pad_symmetric(blurred, fft.0),
            |graph, image| {
                let spectrum = fft.add_forward(graph, image, [0; 3]);
                let gains = fft.add_table(graph, &Arc::from(bytemuck::cast_slice(&gains)));
                let filtered = graph.multiply_complex(spectrum, gains);
                fft.add_inverse(graph, filtered, convolution.grid, [0; 3])
            },
        )
    }
}

/// Computes the power of `noise` in each bin relative to its variance, unless it is uncorrelated.
fn compute_noise_powers(
    device: &Device,
    convolution: &Convolution,
    noise: &Noise,
) -> Result<Option<Vec<f32>>> {
    if noise.correlation() == [0.0; 3] {
        return Ok(None);
    }
    let grid = Grid::from(convolution.fft.0.sizes().map(|size| size.min(33)));
    let mut response = vec![0.0; grid.voxel_count()];
    response[grid.linear_index(grid.sizes().map(|size| size / 2))] = 1.0;
    noise.apply_coloring_filter(&mut response, grid);
    let spectrum = convolution.fft.compute_spectrum(device, (&response, grid), [0; 3])?;
    // Row offsets have a narrow peak, which must not raise the floor.
    let mut powers: Vec<f32> = spectrum.iter().map(|value| value.norm_sqr()).collect();
    let peak = powers.iter().map(|power| power * power).sum::<f32>() / powers.iter().sum::<f32>();
    powers
        .iter_mut()
        .for_each(|power| *power = power.max((MIN_RELATIVE_NOISE_POWER * peak).min(1.0)));
    Ok(Some(powers))
}

/// Subtracts the mean from `image` and applies a separable sine window against spectral leakage
/// from the boundaries. Also returns the window's sum of squares.
fn apply_sine_window(image: &[f32], grid: Grid) -> (Vec<f32>, f64) {
    let build_window = |length: usize| {
        (0..length).map(|index| (PI * (index as f32 + 0.5) / length as f32).sin()).collect()
    };
    let windows @ [window_x, window_y, window_z]: &[Vec<f32>; 3] = &grid.sizes().map(build_window);
    let mean = (sum_deterministic(image, f64::from) / image.len() as f64) as f32;
    let windowed = grid
        .iter_positions()
        .zip(image)
        .map(|([x, y, z], value)| (value - mean) * window_x[x] * window_y[y] * window_z[z]);
    let axis_energies =
        windows.iter().map(|window| sum_deterministic(window, |weight| f64::from(weight * weight)));
    (windowed.collect(), axis_energies.product())
}
