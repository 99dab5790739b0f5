//! Residual statistics of a reconstruction.

use std::fmt;

use pgdl_core::format_significant_digits;
use serde::Serialize;

use super::data_term::DataTerm;
use super::solver::Solution;

/// A poor fit has a residual RMS above this multiple of the noise sigma.
const POOR_FIT_SIGMA_FACTOR: f64 = 2.0;
/// A poor fit also has a residual RMS above this fraction of the RMS of the measurements.
const POOR_FIT_RELATIVE_MISFIT: f64 = 0.02;

/// The residual statistics of one frame, in the units of the measurements.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FitStatistics {
    /// The number of real values that were measured.
    pub count: usize,
    /// The standard deviation of the measurement noise.
    pub sigma: f64,
    /// The RMS of the residual. It should be close to `sigma`.
    pub misfit: f64,
    /// `misfit` divided by the RMS of the measurements.
    pub relative_misfit: f64,
    /// The share of the network's estimate in the result; the rest is the direct estimate. It is
    /// below 1 if the network predicted held-out measurements worse, and 0 for the direct method.
    pub network_weight: f64,
}

impl FitStatistics {
    pub(super) fn new(solution: &Solution, data: &DataTerm) -> Self {
        let residual_rms = data.compute_rms(&solution.residual);
        Self {
            count: data.count_measurements(),
            sigma: data.sigma * data.scale,
            misfit: residual_rms * data.scale,
            relative_misfit: residual_rms / data.compute_rms(&data.values).max(f64::MIN_POSITIVE),
            network_weight: solution.network_weight,
        }
    }

    /// Describes why a result of the network method deserves a warning, if it does.
    pub(super) fn describe_problem(&self) -> Option<String> {
        if self.is_poor() {
            return Some("the residual far exceeds the noise".into());
        }
        (self.network_weight < 1.0).then(|| {
            format!(
                "the network predicted held-out measurements worse than the direct method, so it makes \
                 up only {:.0}% of the result",
                100.0 * self.network_weight
            )
        })
    }

    /// Returns whether the residual far exceeds the noise, which suggests a wrong forward operator.
    pub fn is_poor(&self) -> bool {
        self.misfit > POOR_FIT_SIGMA_FACTOR * self.sigma
            && self.relative_misfit > POOR_FIT_RELATIVE_MISFIT
    }
}

impl fmt::Display for FitStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "residual RMS {} ({:.2}% of the data); noise sigma {}",
            format_significant_digits(self.misfit),
            100.0 * self.relative_misfit,
            format_significant_digits(self.sigma),
        )
    }
}
