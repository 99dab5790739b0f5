//! Models of the noise variance as a function of the signal, and model selection from binned
//! levels.

use bitcode::{Decode, Encode};

use super::cells::{CellEstimate, PiecewiseLinearCurve};
use super::magnitude::MagnitudeBias;
use super::{NoiseKind, smoothstep};
use crate::least_squares::apply_soft_l1_loss;

/// The reduction in chi-square that justifies an additional parameter.
const PARAMETER_PENALTY: f64 = 6.0;

/// The noise variance as a function of the signal.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub enum VarianceModel {
    /// The variance is independent of the signal.
    Constant { sigma: f64 },
    /// The variance is `gain * (signal - offset)`, and constant below `min_signal`.
    Poisson { gain: f64, offset: f64, min_signal: f64 },
    /// Rician or noncentral chi noise, with the standard deviation `sigma` in each real channel.
    Magnitude { sigma: f64, bias: MagnitudeBias },
}

impl VarianceModel {
    /// Multiplies sigma by `factor`.
    pub fn scale_sigma(self, factor: f64) -> Self {
        match self {
            Self::Constant { sigma } => Self::Constant { sigma: factor * sigma },
            Self::Poisson { gain, offset, min_signal } => {
                Self::Poisson { gain: factor * factor * gain, offset, min_signal }
            }
            Self::Magnitude { sigma, bias } => Self::Magnitude { sigma: factor * sigma, bias },
        }
    }

    /// Approximates the standard deviation of stabilized measurements whose expected value is `mean`.
    /// It is 1, except under about two photons.
    pub fn compute_stabilized_sigma(self, mean: f64) -> f64 {
        let Self::Poisson { gain, offset, .. } = self else { return 1.0 };
        (-(-1.27 * ((mean - offset) / gain).max(0.01)).exp_m1()).sqrt()
    }

    /// Computes the standard deviation of measurements whose expected value is `mean`.
    pub fn compute_standard_deviation(self, mean: f64) -> f64 {
        match self {
            Self::Constant { sigma } => sigma,
            Self::Poisson { gain, offset, min_signal } => {
                (gain * (mean.max(min_signal) - offset).max(0.01 * gain)).sqrt()
            }
            Self::Magnitude { sigma, bias } => {
                sigma * bias.compute_standard_deviation(mean / sigma)
            }
        }
    }
}

/// A frame's noise levels (log sigmas), binned by signal.
#[derive(Clone, Copy)]
pub struct BinnedNoiseLevels<'a> {
    /// The corrected levels, reduced where that preserves possible texture.
    pub bins: &'a [CellEstimate],
    /// The corrected levels without that reduction, which is no evidence of a magnitude image.
    pub unreduced_bins: &'a [CellEstimate],
    /// The estimator's uncorrected cells, sorted by signal.
    pub cells: &'a [CellEstimate],
    /// The correction to the log sigmas of `cells`, as a function of the signal.
    pub log_sigma_corrections: &'a PiecewiseLinearCurve,
}

/// A variance model and its robust chi-square.
#[derive(Clone, Copy, Debug)]
struct VarianceModelFit {
    variance_model: VarianceModel,
    chi_square: f64,
}

/// A fitted scale factor on sigma, and its robust chi-square.
struct ScaleFit {
    scale: f64,
    chi_square: f64,
}

impl BinnedNoiseLevels<'_> {
    /// Fits `sigma = scale * compute_relative_sigma(signal)` to the bins by iteratively reweighted
    /// least squares. The standard error of a bin below the fit is capped at `max_error`.
    fn fit_scale_factor(
        &self,
        max_error: f64,
        compute_relative_sigma: impl Fn(f64) -> f64,
    ) -> ScaleFit {
        let points: Vec<[f64; 2]> = self
            .bins
            .iter()
            .map(|bin| {
                [bin.log_sigma - compute_relative_sigma(bin.signal).ln(), bin.standard_error]
            })
            .collect();
        let standardize_points = |log_scale: f64| {
            points.iter().map(move |&[value, error]| {
                let error = if value < log_scale { error.min(max_error) } else { error };
                (value, error, (value - log_scale) / error)
            })
        };
        let update_log_scale = |log_scale: f64, _| {
            let weighted_values = standardize_points(log_scale).map(|(value, error, z_score)| {
                (value, (error * error * z_score.hypot(1.0)).recip())
            });
            let (sum, total_weight) =
                weighted_values.fold((0.0, 0.0), |(sum, total_weight), (value, weight)| {
                    (sum + weight * value, total_weight + weight)
                });
            sum / total_weight
        };
        let initial_log_scale =
            points.iter().map(|&[value, _]| value).sum::<f64>() / points.len() as f64;
        let log_scale = (0..12).fold(initial_log_scale, update_log_scale);
        let chi_square: f64 = standardize_points(log_scale)
            .map(|(_, _, z_score)| apply_soft_l1_loss(z_score).powi(2))
            .sum();
        ScaleFit {
            scale: log_scale.exp(),
            chi_square: if chi_square.is_nan() { f64::INFINITY } else { chi_square },
        }
    }

    /// Fits a Poisson model by grid search over its offset. Returns `None` if all bins have the
    /// same signal. `max_error` is passed to [`Self::fit_scale_factor`].
    fn fit_poisson(&self, max_error: f64) -> Option<VarianceModelFit> {
        let (low, high) = (self.bins[0].signal, self.bins[self.bins.len() - 1].signal);
        let fit_gain = |offset_exponent: i32| {
            let offset = low - (high - low) * 1.15f64.powi(offset_exponent);
            let ScaleFit { scale, chi_square } =
                self.fit_scale_factor(max_error, |signal| (signal - offset).sqrt());
            // Selection biases the darkest cells downwards by about half the noise's standard
            // deviation.
            let dark_signal = self.cells[self.cells.len() / 50].signal;
            let min_signal =
                (dark_signal + 0.5 * scale * (dark_signal - offset).max(0.0).sqrt()).max(low);
            let variance_model = VarianceModel::Poisson { gain: scale * scale, offset, min_signal };
            VarianceModelFit { variance_model, chi_square }
        };
        (-62..20)
            .filter(|_| high > low)
            .map(fit_gain)
            .min_by(|a, b| a.chi_square.total_cmp(&b.chi_square))
    }

    /// Fits the scale of a magnitude model whose signal axis is normalized by `sigma`.
    fn fit_magnitude(&self, sigma: f64, bias: MagnitudeBias) -> ScaleFit {
        self.fit_scale_factor(f64::MAX, |signal| bias.compute_standard_deviation(signal / sigma))
    }

    /// Returns the signal and the noise standard deviation of the darkest cluster of cells.
    fn find_noise_floor(&self) -> (f64, f64) {
        let measure_darkest_cells = |cell_count: usize| {
            let mean_cell = CellEstimate::compute_weighted_mean(&self.cells[..cell_count]);
            (
                self.cells[cell_count / 2].signal,
                (mean_cell.log_sigma + self.log_sigma_corrections.evaluate(mean_cell.signal)).exp(),
            )
        };
        // Mean shift iterations remove the selection bias of the darkest cells.
        (0..4).fold(
            measure_darkest_cells(self.cells.len().div_ceil(50)),
            |(floor_mean, floor_std), _| {
                let max_signal = floor_mean + 0.7 * floor_std;
                measure_darkest_cells(
                    self.cells.partition_point(|cell| cell.signal <= max_signal).max(1),
                )
            },
        )
    }

    /// Tests whether the darkest cells are the noise floor of a magnitude image, and if so returns
    /// its sigma and bias. The noise level must rise from the floor and saturate as the noncentral
    /// chi distribution predicts, with a lower chi-square than any other model.
    fn detect_magnitude(&self) -> Option<(f64, MagnitudeBias)> {
        let (floor_mean, floor_std) =
            Some(self.find_noise_floor()).filter(|&(mean, _)| mean > 0.0)?;
        let raw_coil_count =
            MagnitudeBias::from_background_ratio(floor_mean / floor_std).coil_count;
        let coil_count = 1.0 + smoothstep(1.2, 1.8, raw_coil_count) * (raw_coil_count - 1.0);
        let full_bias = MagnitudeBias { coil_count, correction_weight: 1.0 };
        let sigma = floor_mean / full_bias.add_bias(0.0);
        // Within the floor, the signals of the bins differ only by sampling error.
        let snap_to_floor = |bin: &CellEstimate| {
            if bin.signal <= floor_mean + 0.7 * floor_std {
                CellEstimate { signal: floor_mean, ..*bin }
            } else {
                *bin
            }
        };
        let bins: Vec<CellEstimate> = self.unreduced_bins.iter().map(snap_to_floor).collect();
        let levels = BinnedNoiseLevels { bins: &bins, ..*self };
        let chi_square = levels.fit_magnitude(sigma, full_bias).chi_square;
        let alternative_chi_squares = [
            levels.fit_scale_factor(f64::MAX, |_| 1.0).chi_square,
            levels.fit_scale_factor(f64::MAX, f64::sqrt).chi_square,
            levels.fit_poisson(f64::MAX).map_or(f64::MAX, |fit| fit.chi_square + PARAMETER_PENALTY),
        ];
        let best_alternative = alternative_chi_squares.into_iter().fold(f64::MAX, f64::min);
        let dispersion = chi_square / self.bins.len() as f64;
        // A single coil also predicts the floor's mean-to-deviation ratio, with no free parameter.
        let rayleigh_evidence = (-((raw_coil_count - 1.0) / 0.15).powi(2)).exp();
        let evidence = (best_alternative - chi_square) / dispersion.max(1.0) / PARAMETER_PENALTY
            + rayleigh_evidence;
        log::debug!(
            "magnitude model with {raw_coil_count:.2} coils: chi-square {chi_square:.1}, \
             alternatives {alternative_chi_squares:.1?}, evidence {evidence:.2}"
        );
        let plausibility =
            smoothstep(0.6, 0.8, raw_coil_count) * smoothstep(128.0, 64.0, raw_coil_count);
        let correction_weight =
            plausibility * smoothstep(3.0, 1.5, dispersion) * smoothstep(1.25, 1.65, evidence);
        (correction_weight > 0.0)
            .then_some((sigma, MagnitudeBias { coil_count, correction_weight }))
    }

    /// Selects the best-fitting variance model that `kind` permits. Unless `kind` is Rician, a
    /// magnitude model is considered only if the image `is_nonnegative`.
    pub fn select_variance_model(&self, kind: NoiseKind, is_nonnegative: bool) -> VarianceModel {
        let ScaleFit { scale: sigma, chi_square: constant_chi_square } =
            self.fit_scale_factor(f64::MAX, |_| 1.0);
        let is_automatic = matches!(kind, NoiseKind::Auto | NoiseKind::Correlated);
        // A slope from the dark bins must not be extrapolated over bins that may be texture.
        let poisson_fit = self.fit_poisson(0.15);
        log::debug!(
            "constant sigma {sigma:.4}: chi-square {constant_chi_square:.1}; {poisson_fit:.4?}"
        );
        let may_be_magnitude = is_automatic && is_nonnegative || kind == NoiseKind::Rician;
        match (may_be_magnitude.then(|| self.detect_magnitude()).flatten(), kind) {
            (Some((sigma, bias)), NoiseKind::Rician) if bias.correction_weight > 0.5 => {
                let bias = MagnitudeBias { correction_weight: 1.0, ..bias };
                return VarianceModel::Magnitude { sigma, bias };
            }
            (_, NoiseKind::Rician) => {
                let bias = MagnitudeBias::RICIAN;
                let sigma = (0..6).fold(sigma, |sigma, _| self.fit_magnitude(sigma, bias).scale);
                return VarianceModel::Magnitude { sigma, bias };
            }
            (Some((sigma, bias)), _) => return VarianceModel::Magnitude { sigma, bias },
            (None, _) => {}
        }
        let is_better_than_constant = |fit: &VarianceModelFit| {
            let [dark_sigma, bright_sigma] = [0, self.bins.len() - 1].map(|index| {
                fit.variance_model.compute_standard_deviation(self.bins[index].signal)
            });
            let is_significant = 1.5 * (fit.chi_square + PARAMETER_PENALTY) < constant_chi_square
                && bright_sigma > 1.14 * dark_sigma;
            is_automatic && is_significant
                || kind == NoiseKind::Poisson && bright_sigma > 1.05 * dark_sigma
        };
        poisson_fit
            .filter(is_better_than_constant)
            .map_or(VarianceModel::Constant { sigma }, |fit| fit.variance_model)
    }
}
