//! The null distribution of a statistic: standard normal, or Student's t.

use std::f64::consts::{LN_2, SQRT_2, TAU};
use std::ops::Range;

use libm::{erfc, lgamma};

/// Beyond this many degrees of freedom, the t distribution is normal to within rounding.
const MAX_DEGREES_OF_FREEDOM: f64 = 1e7;

/// The null distribution of each voxel of a map.
#[derive(Clone, Copy)]
pub enum StatisticDistribution {
    Normal,
    StudentT { dof: f64 },
}

impl StatisticDistribution {
    /// Returns the t distribution with `dof` degrees of freedom, or else the normal distribution.
    pub fn new(dof: Option<f64>) -> Self {
        dof.filter(|&dof| dof < MAX_DEGREES_OF_FREEDOM)
            .map_or(Self::Normal, |dof| Self::StudentT { dof })
    }

    /// Computes the probability of exceeding the non-negative `value`.
    pub fn compute_tail_probability(self, value: f64) -> f64 {
        match self {
            Self::Normal => 0.5 * erfc(value / SQRT_2),
            Self::StudentT { dof } => {
                0.5 * compute_incomplete_beta(dof / (dof + value * value), dof / 2.0, 0.5)
            }
        }
    }

    /// Finds the value that has the same tail probability as the non-negative `z_score`.
    pub fn convert_z_score(self, z_score: f64) -> f64 {
        if let Self::Normal = self {
            return z_score;
        }
        let probability = Self::Normal.compute_tail_probability(z_score);
        bisect_interval(0.0..1e6, |value| self.compute_tail_probability(value) > probability)
    }

    /// Computes the Euler characteristic densities per resel in 0 to 3 dimensions at the threshold
    /// `value` (Worsley et al., 1996).
    pub fn compute_euler_densities(self, value: f64) -> [f64; 4] {
        let square = value * value;
        let (decay, linear_factor, quadratic_factor) = match self {
            Self::Normal => ((-0.5 * square).exp(), 1.0, 1.0),
            Self::StudentT { dof } => (
                (1.0 + square / dof).powf((1.0 - dof) / 2.0),
                (lgamma((dof + 1.0) / 2.0) - lgamma(dof / 2.0)).exp() / (dof / 2.0).sqrt(),
                (dof - 1.0) / dof,
            ),
        };
        let roughness = (4.0 * LN_2 / TAU).sqrt();
        let scale = decay / TAU.sqrt();
        [
            self.compute_tail_probability(value),
            scale * roughness,
            scale * roughness.powi(2) * linear_factor * value,
            scale * roughness.powi(3) * (quadratic_factor * square - 1.0),
        ]
    }
}

/// Finds the point of `interval` below which the monotonic predicate `is_below` holds.
pub fn bisect_interval(mut interval: Range<f64>, is_below: impl Fn(f64) -> bool) -> f64 {
    for _ in 0..60 {
        let middle = interval.start.midpoint(interval.end);
        *if is_below(middle) { &mut interval.start } else { &mut interval.end } = middle;
    }
    interval.start.midpoint(interval.end)
}

/// Computes the regularized incomplete beta function at `x`, from its continued fraction.
fn compute_incomplete_beta(x: f64, a: f64, b: f64) -> f64 {
    const TERM_COUNT: u32 = 200;
    if x > (a + 1.0) / (a + b + 2.0) {
        return 1.0 - compute_incomplete_beta(1.0 - x, b, a);
    }
    let fraction = (0..TERM_COUNT).rev().map(f64::from).fold(1.0, |tail, m| {
        let odd_term = -(a + m) * (a + b + m) * x / ((a + 2.0 * m) * (a + 2.0 * m + 1.0));
        let even_term = (m + 1.0) * (b - m - 1.0) * x / ((a + 2.0 * m + 1.0) * (a + 2.0 * m + 2.0));
        1.0 + odd_term / (1.0 + even_term / tail)
    });
    (a * x.ln() + b * (-x).ln_1p() + lgamma(a + b) - lgamma(a) - lgamma(b)).exp() / (a * fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tail_probabilities_match_tabulated_quantiles() {
        for (dof, value, expected) in [
            (None, 3.090_232, 0.001),
            (Some(1.0), 1.0, 0.25),
            (Some(10.0), 4.143_700, 0.001),
            (Some(120.0), 1.979_930, 0.025),
            (Some(1e6), 3.090_240, 0.001),
        ] {
            let actual = StatisticDistribution::new(dof).compute_tail_probability(value);
            assert!((actual / expected - 1.0).abs() < 1e-5, "{actual} for dof {dof:?}");
        }
        assert!(
            (StatisticDistribution::new(Some(10.0)).convert_z_score(3.090_232) - 4.1437).abs()
                < 1e-4
        );
    }
}
