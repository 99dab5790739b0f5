//! Denoising of complex images, whose noise is Gaussian and leaves no magnitude bias.

use std::f64::consts::{PI, TAU};

use num_complex::Complex32;
use pgdl_core::ensure;
use pgdl_image::statistics::{compute_quantiles, find_min_max};
use rayon::prelude::*;

use super::{DenoiseOptions, Denoised, Denoiser};
use crate::error::DenoiseError;
use crate::inference::SliceLayout;
use crate::io::ComplexImage;
use crate::noise::{NoiseKind, dct, smoothstep};
use crate::{Image, Result};

/// The standard deviation, in pixels, of the in-plane Gaussian that gives the smooth phase.
const PHASE_FILTER_SIGMA: f64 = 2.0;
/// The phase counts as rough from the first, and fully at the second ratio of the energy off the
/// positive real axis to the magnitude's noise variance. In pure noise the ratio is 3.5.
const ROUGH_ENERGY_RATIOS: [f64; 2] = [5.0, 9.0];

/// A real image, or a complex one whose smooth phase is removed.
pub struct DenoiseInput {
    real: Image,
    imaginary: Option<Image>,
}

impl From<Image> for DenoiseInput {
    fn from(real: Image) -> Self {
        Self { real, imaginary: None }
    }
}

impl DenoiseInput {
    /// Creates a complex input from its parts, which must have the same shape.
    pub fn from_complex_parts(real: Image, imaginary: &Image) -> Result<Self> {
        Self::from_complex_image(&ComplexImage::new(real, imaginary)?)
    }

    /// Creates a complex input from a `magnitude` and a `phase` of the same shape. A wrapped phase may
    /// have any unit, and an unwrapped one must be in radians.
    pub fn from_magnitude_and_phase(magnitude: &Image, phase: &Image) -> Result<Self> {
        let phase = phase.reorder_to_match(magnitude)?;
        let negative_count = magnitude.samples().iter().filter(|&&value| value < 0.0).count();
        ensure!(
            20 * negative_count <= magnitude.samples().len(),
            DenoiseError::NegativePolarMagnitudes { negative_count }
        );
        let radians_per_unit = TAU as f32 / estimate_period(phase.samples())?;
        // A phase is often undefined outside a mask, where the magnitude is not.
        let convert_sample = |(&radius, angle): (&f32, &f32)| {
            Complex32::from_polar(
                radius,
                if angle.is_finite() { angle * radians_per_unit } else { 0.0 },
            )
        };
        let samples: Vec<Complex32> =
            magnitude.samples().iter().zip(phase.samples()).map(convert_sample).collect();
        Self::from_complex_image(&ComplexImage::from_samples(
            magnitude.header().without_alpha(),
            &samples,
        )?)
    }

    fn from_complex_image(image: &ComplexImage) -> Result<Self> {
        let [real, imaginary] = remove_smooth_phase(image)?;
        Ok(Self { real, imaginary: Some(imaginary) })
    }

    /// Returns the real part, which holds nearly all the signal.
    pub fn real(&self) -> &Image {
        &self.real
    }

    /// For a complex input, creates a copy of `denoiser` that removes no magnitude bias.
    pub fn build_denoiser(&self, denoiser: &Denoiser) -> Option<Denoiser> {
        let options = denoiser.options();
        let is_zero_mean =
            matches!(options.noise, NoiseKind::Gaussian | NoiseKind::White | NoiseKind::Correlated);
        (self.imaginary.is_some() && !is_zero_mean).then(|| {
            Denoiser::new(
                denoiser.network().device(),
                DenoiseOptions { noise: NoiseKind::Gaussian, ..options.clone() },
            )
        })
    }
}

/// Estimates the period of `phase`: its range if it wraps, and otherwise 2 pi.
fn estimate_period(phase: &[f32]) -> Result<f32> {
    let pairs = phase.array_windows().step_by(phase.len() >> 20 | 1);
    let pairs = pairs.filter(|[a, b]| a.is_finite() && b.is_finite());
    let mut values: Vec<f32> = pairs.clone().map(|&[value, _]| value).collect();
    let [low, high] = compute_quantiles(&mut values, [2e-4, 1.0 - 2e-4]);
    let range = (high - low) as f32;
    ensure!(range > 0.0, DenoiseError::ConstantPhase);
    let wrap_count =
        pairs.filter(|[a, b]| (0.8 * range..1.1 * range).contains(&(a - b).abs())).count();
    let is_radians = 1000 * wrap_count < values.len() || (range / TAU as f32 - 1.0).abs() < 0.02;
    Ok(if is_radians { TAU as f32 } else { range })
}

/// Replaces `real` by the magnitude where the signal is off the positive real axis, because the phase
/// is too rough to be removed. `apply_filter` smooths a frame.
fn use_magnitude_where_rough(
    real: &mut [f32],
    imaginary: &mut [f32],
    apply_filter: impl Fn(Vec<f32>) -> Vec<f32>,
) {
    let magnitudes: Vec<f32> = real.iter().zip(&*imaginary).map(|(re, im)| re.hypot(*im)).collect();
    // The steps between adjacent magnitudes bound the noise. They are scaled to avoid overflow.
    let scale = find_min_max(magnitudes.iter().copied().filter(|x| x.is_finite())).1.recip();
    let compute_step =
        |index: usize| scale * (magnitudes[index] - magnitudes[index.saturating_sub(1)]);
    let noise_variances =
        apply_filter((0..real.len()).map(|index| 0.5 * compute_step(index).powi(2)).collect());
    let energies = apply_filter(
        real.iter()
            .zip(&*imaginary)
            .map(|(re, im)| (scale * re.min(0.0)).powi(2) + (scale * im).powi(2))
            .collect(),
    );
    for index in 0..real.len() {
        let ratio = energies[index].max(0.0) / noise_variances[index].max(1e-12);
        let [low, high] = ROUGH_ENERGY_RATIOS;
        let weight = smoothstep(low, high, ratio.into()) as f32;
        if weight > 0.0 {
            real[index] += weight * (magnitudes[index] - real[index]);
            imaginary[index] *= 1.0 - weight * (1.0 - ratio.sqrt().recip());
        }
    }
}

/// Removes the smooth phase from each slice of `image`, because it differs between the shots of a
/// series. Returns the real and the imaginary part.
fn remove_smooth_phase(image: &ComplexImage) -> Result<[Image; 2]> {
    let (grid, layout) = (image.real().grid(), SliceLayout::from_header(image.real().header()));
    let axes =
        layout.with_default_slice_axis(layout.get_through_plane_axis().unwrap_or(2)).spatial_axes();
    let apply_filter = |mut values: Vec<f32>| {
        values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 0.0);
        dct::apply_gaussian_filter(&mut values, grid, axes, PHASE_FILTER_SIGMA);
        values
    };
    let center_weight = (2.0 * PI * PHASE_FILTER_SIGMA.powi(2)).recip() as f32;
    let (mut real, mut imaginary) = (image.real().samples().to_vec(), image.imaginary().to_vec());
    let frames =
        real.par_chunks_mut(grid.voxel_count()).zip(imaginary.par_chunks_mut(grid.voxel_count()));
    frames.for_each(|(real, imaginary)| {
        let [smooth_real, smooth_imaginary] =
            [&*real, &*imaginary].map(|part| apply_filter(part.to_vec()));
        for index in 0..real.len() {
            // Without its own voxel, the phase is independent of that voxel's noise.
            let value = Complex32::new(real[index], imaginary[index]);
            let carrier =
                Complex32::new(smooth_real[index], smooth_imaginary[index]) - center_weight * value;
            let demodulated = value * Complex32::cis(-carrier.arg());
            // Adding zero turns -0 into 0.
            (real[index], imaginary[index]) = (demodulated.re + 0.0, demodulated.im + 0.0);
        }
        use_magnitude_where_rough(real, imaginary, apply_filter);
    });
    Ok([image.real().with_samples(real)?, image.real().with_samples(imaginary)?])
}

impl Denoiser {
    /// Runs [`Denoiser::denoise_with_progress`] on each part of `input`. The result for a complex
    /// input is the magnitude.
    pub fn denoise_input(
        &mut self,
        input: &DenoiseInput,
        mut report_progress: impl FnMut(f64),
    ) -> Result<Denoised> {
        let Some(imaginary) = &input.imaginary else {
            return self.denoise_with_progress(&input.real, report_progress);
        };
        let mut complex_denoiser = input.build_denoiser(self);
        let denoiser = complex_denoiser.as_mut().unwrap_or(self);
        let real = denoiser
            .denoise_with_progress(&input.real, |fraction| report_progress(0.5 * fraction))?;
        let imaginary = denoiser
            .denoise_with_progress(imaginary, |fraction| report_progress(0.5 + 0.5 * fraction))?;
        let parts = real.image.samples().iter().zip(imaginary.image.samples());
        let magnitude = real.image.with_samples(parts.map(|(re, im)| re.hypot(*im)).collect())?;
        Ok(Denoised { image: magnitude, ..real })
    }
}
