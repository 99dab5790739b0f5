//! Noise estimation, and detection of invalid voxels (those that contain no measurement).
//!
//! A [network](crate::nn::Network::NoiseEstimator) separates noise from texture. The DCT
//! coefficients of the lowest-energy blocks then refine its estimates of the noise level and
//! spectrum. The result is a [`Noise`].

mod block_sample;
mod blocks;
pub(crate) mod cells;
mod chunk_placement;
mod coefficient_energies;
mod count_conservation;
pub(crate) mod dct;
mod estimate;
pub(crate) mod filling;
mod filter_responses;
pub(crate) mod hot_pixels;
pub(crate) mod invalid_mask;
mod level_correction;
mod magnitude;
pub(crate) mod phase;
pub(crate) mod series_model;
mod spectrum;
mod spectrum_fit;
mod transform;
mod variance_model;
mod variation;

use std::fmt;

use pgdl_core::{ensure, format_significant_digits};
use pgdl_image::statistics::compute_quantiles;
use rayon::prelude::*;
use serde::Serialize;

pub(crate) use self::chunk_placement::ChunkPlacement;
pub(crate) use self::count_conservation::conserve_local_counts;
pub(crate) use self::estimate::{
    NoiseEstimationInput, estimate_noise, estimate_sparse_poisson_noise,
};
use self::magnitude::MagnitudeBias;
use self::spectrum::NoiseSpectrum;
pub(crate) use self::transform::StabilizingTransform;
pub(crate) use self::variance_model::VarianceModel;
pub(crate) use self::variation::NoiseMapCalibration;
use crate::backend::rows::sample_normal;
use crate::{Error, Grid, Result};

/// Prior knowledge about an image's noise.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    strum::EnumMessage,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum NoiseKind {
    /// Estimate the noise model from the image; remove magnitude bias only on clear evidence
    #[default]
    Auto,
    /// Zero-mean noise, so no bias is removed
    Gaussian,
    /// A magnitude image, as in MRI; the bias at low intensities is removed
    Rician,
    /// Photon counts, so no bias is removed
    Poisson,
    /// Like auto, but treat uniform correlated fluctuations as noise even if they may be texture
    Correlated,
    /// Uncorrelated Gaussian noise with a constant sigma
    White,
}

/// Checks that `sigma` is non-negative, and small enough that sums do not overflow `f32`.
pub(crate) fn validate_sigma(sigma: Option<f64>) -> Result<()> {
    let sigma = sigma.unwrap_or(0.0);
    ensure!(
        (0.0..=1e36).contains(&sigma),
        Error::from_parameter("sigma", "a value between 0 and 1e36", format_args!("{sigma:e}"))
    );
    Ok(())
}

/// The distribution of the noise, which determines how its variance depends on the signal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, bitcode::Encode, bitcode::Decode)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoiseDistribution {
    /// The variance is independent of the signal.
    Gaussian,
    /// The image is the magnitude of a complex image with Gaussian noise.
    Rician,
    /// The image is the root sum of squares of several complex images.
    #[serde(rename = "noncentral-chi")]
    NoncentralChi {
        /// The effective number of coils.
        coils: f64,
    },
    /// The variance is `gain * (signal - offset)`. Read-out noise lowers the offset.
    Poisson {
        /// The signal per photon.
        gain: f64,
        /// The signal at which the variance would be zero.
        offset: f64,
    },
}

/// A summary of the noise in one frame, or in the frames of a series.
#[derive(Clone, Debug, PartialEq, Serialize, bitcode::Encode, bitcode::Decode)]
pub struct Noise {
    /// How the variance depends on the signal.
    #[serde(flatten)]
    pub distribution: NoiseDistribution,
    /// The standard deviation in the image's units: at the mean signal for Poisson noise, and in
    /// each real channel for a magnitude image.
    pub sigma: f64,
    variation: Option<[f64; 2]>,
    correlation: Option<[f64; 3]>,
    /// For a wrapped phase image, the interval of its values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<[f32; 2]>,
    #[serde(skip)]
    pub(crate) variance_model: VarianceModel,
    #[serde(skip)]
    pub(crate) mean_signal: f64,
    #[serde(skip)]
    spectrum: Option<NoiseSpectrum>,
}

/// Interpolates with a cubic Hermite polynomial from 0 at `x == zero_edge` to 1 at `x == one_edge`.
pub(crate) fn smoothstep(zero_edge: f64, one_edge: f64, x: f64) -> f64 {
    let t = ((x - zero_edge) / (one_edge - zero_edge)).clamp(0.0, 1.0);
    t * t * (3.0 - 2.0 * t)
}

/// Computes the number of voxels per independent sample of a squared noise value, for a Gaussian
/// autocorrelation with the coefficients `correlation` between adjacent voxels.
pub(crate) fn compute_correlation_volume(correlation: [f64; 3]) -> f64 {
    let sum_squares = |rho: f64| (-4i32..=4).map(|lag| rho.powi(2 * lag * lag)).sum::<f64>();
    correlation.into_iter().map(sum_squares).product()
}

impl Noise {
    /// Describes white Gaussian noise with the constant standard deviation `sigma`.
    pub const fn new_white(sigma: f64) -> Self {
        Self {
            distribution: NoiseDistribution::Gaussian,
            sigma,
            variation: None,
            correlation: None,
            phase: None,
            variance_model: VarianceModel::Constant { sigma },
            mean_signal: 0.0,
            spectrum: None,
        }
    }

    /// Describes uncorrelated noise that follows `variance_model` at every voxel.
    pub(crate) fn from_variance_model(variance_model: VarianceModel, mean_signal: f64) -> Self {
        let (distribution, sigma) = match variance_model {
            VarianceModel::Constant { sigma } => (NoiseDistribution::Gaussian, sigma),
            VarianceModel::Poisson { gain, offset, .. } => (
                NoiseDistribution::Poisson { gain, offset },
                variance_model.compute_standard_deviation(mean_signal),
            ),
            VarianceModel::Magnitude { sigma, bias } => match bias.coil_count {
                ..1.5 => (NoiseDistribution::Rician, sigma),
                coils => (NoiseDistribution::NoncentralChi { coils }, sigma),
            },
        };
        Self { distribution, variance_model, mean_signal, ..Self::new_white(sigma) }
    }

    /// Describes uncorrelated noise with a known `sigma`: Rician if `kind` says so, else Gaussian.
    pub(crate) fn from_sigma(sigma: f64, kind: NoiseKind) -> Self {
        match kind {
            NoiseKind::Rician => Self::from_variance_model(
                VarianceModel::Magnitude { sigma, bias: MagnitudeBias::RICIAN },
                0.0,
            ),
            _ => Self::new_white(sigma),
        }
    }

    /// Completes the description of a series with its `sigma_factors` at the voxels that are not
    /// `is_excluded`, and with the spectrum of `component_noise`.
    pub(crate) fn describe_series(
        &mut self,
        sigma_factors: &[f32],
        is_excluded: &[bool],
        component_noise: &Self,
    ) {
        let (median, mut factors) =
            invalid_mask::compute_median_and_sample(sigma_factors, is_excluded);
        let [low, high] =
            compute_quantiles(&mut factors, [0.05, 0.95]).map(|factor| factor / median);
        self.sigma *= median;
        self.variation = (high > 1.15 * low).then_some([low, high]);
        (self.correlation, self.spectrum) =
            (component_noise.correlation, component_noise.spectrum.clone());
    }

    /// Describes the noise of a series in one of its frames, whose mean is `mean_signal`.
    pub(crate) fn with_mean_signal(&self, mean_signal: f64) -> Self {
        let [old_sigma, new_sigma] = [self.mean_signal, mean_signal]
            .map(|mean| Self::from_variance_model(self.variance_model, mean).sigma);
        Self { sigma: self.sigma * (new_sigma / old_sigma), mean_signal, ..self.clone() }
    }

    /// Describes this noise after the variance-stabilizing transform, which keeps its sigma factors
    /// and its spectrum.
    pub(crate) fn to_stabilized(&self) -> Self {
        let (correlation, spectrum) = (self.correlation, self.spectrum.clone());
        Self { variation: Some(self.variation()), correlation, spectrum, ..Self::new_white(1.0) }
    }

    /// Returns the entry of `frames` with the largest sigma, or `None` if no sigma is positive.
    pub fn find_max_sigma(frames: &[Self]) -> Option<&Self> {
        frames.iter().filter(|noise| noise.sigma > 0.0).max_by(|a, b| a.sigma.total_cmp(&b.sigma))
    }

    /// Returns whether the noise is white and Gaussian, with a constant sigma.
    pub fn is_white(&self) -> bool {
        self.distribution == NoiseDistribution::Gaussian
            && self.variation.is_none()
            && self.correlation.is_none()
    }

    /// Returns whether preprocessing and postprocessing for this noise use no neighboring voxels.
    pub(crate) fn is_pointwise(&self) -> bool {
        self.spectrum.is_none()
            && self.variation.is_none()
            && !matches!(self.variance_model, VarianceModel::Poisson { .. })
    }

    /// Returns the correlation coefficients of adjacent voxels along x, y and z.
    pub fn correlation(&self) -> [f64; 3] {
        self.correlation.unwrap_or([0.0; 3])
    }

    /// Returns the 5th and 95th percentiles of the factor by which sigma varies across the image,
    /// in addition to its dependence on the signal.
    pub fn variation(&self) -> [f64; 2] {
        self.variation.unwrap_or([1.0; 2])
    }

    /// Computes `a - b`; for a wrapped phase image, along the shorter arc.
    pub(crate) fn compute_difference(&self, a: f32, b: f32) -> f32 {
        self.phase.map_or(a - b, |[low, high]| phase::wrap_difference(a - b, high - low))
    }

    /// Decorrelates stationary noise in `values`, preserving its standard deviation.
    pub(crate) fn apply_whitening_filter(&self, values: &mut [f32], grid: Grid) {
        self.spectrum
            .as_ref()
            .inspect(|spectrum| spectrum.apply_filter(values, grid, |power| power.sqrt().recip()));
    }

    /// Applies the inverse of [`Noise::apply_whitening_filter`].
    pub(crate) fn apply_coloring_filter(&self, values: &mut [f32], grid: Grid) {
        self.spectrum.as_ref().inspect(|spectrum| spectrum.apply_filter(values, grid, f32::sqrt));
    }

    /// Samples Gaussian noise with the estimated spectrum and unit variance, seeded by `key`.
    pub(crate) fn sample_unit_noise(&self, grid: Grid, key: u32) -> Vec<f32> {
        let indices = (0..grid.voxel_count() as u32).into_par_iter();
        let mut noise: Vec<f32> = indices.map(|index| sample_normal([key, 1], index)).collect();
        if let Some(spectrum) = self.spectrum.clone() {
            NoiseSpectrum { regularization: 0.0, ..spectrum }.apply_filter(
                &mut noise,
                grid,
                f32::sqrt,
            );
        }
        noise
    }
}

/// Formats a summary such as "Rician noise of sigma 6.1, correlated by 0.31, 0.28".
impl fmt::Display for Noise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sigma = format_significant_digits(self.sigma);
        if self.phase.is_some() {
            write!(f, "wrapped phase with ")?;
        }
        match self.distribution {
            NoiseDistribution::Gaussian => write!(f, "Gaussian noise of sigma {sigma}")?,
            NoiseDistribution::Rician => write!(f, "Rician noise of sigma {sigma}")?,
            NoiseDistribution::NoncentralChi { coils } => {
                write!(f, "magnitude noise of sigma {sigma} from about {coils:.0} coils")?
            }
            NoiseDistribution::Poisson { gain, .. } => {
                write!(f, "Poisson noise of gain {}", format_significant_digits(gain))?
            }
        }
        if let Some([low, high]) = self.variation {
            write!(f, ", varying by x{low:.2} to x{high:.2}")?;
        }
        if self.correlation.is_some() {
            let [x, y, z] = self.correlation();
            write!(f, ", correlated by {x:.2}, {y:.2}")?;
            if z != 0.0 {
                write!(f, ", {z:.2}")?;
            }
        }
        Ok(())
    }
}
