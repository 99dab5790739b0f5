//! The spatial correlation of the noise, modeled as white noise blurred by a Gaussian.

use super::geometry::FrameGeometry;

/// The correlation of adjacent voxels in the error of an estimated background, which is that of a
/// blur of two voxels.
const BACKGROUND_ERROR_CORRELATION: f64 = 0.94;

/// The autocovariance of noise of variance 1, plus that of the background's error.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoiseCorrelation {
    /// The correlation of adjacent voxels along each grid axis. At lag `k` it is raised to `k^2`.
    pub coefficients: [f64; 3],
    /// The standard deviation of the background's error, relative to that of the noise.
    pub background_error: f64,
}

/// Sums `coefficient^(k^2) * compute_weight(k^2)` over all integer lags `k`.
fn sum_over_lags(coefficient: f64, compute_weight: impl Fn(f64) -> f64) -> f64 {
    let terms = (1..1000).map(|lag: i32| (coefficient.powi(lag * lag), f64::from(lag * lag)));
    let terms = terms.take_while(|&(correlation, _)| correlation > 1e-4);
    1.0 + 2.0 * terms.map(|(correlation, square)| correlation * compute_weight(square)).sum::<f64>()
}

impl NoiseCorrelation {
    /// Computes the standard deviation of the blur along each grid axis, in voxels.
    pub fn compute_blur_widths(&self) -> [f64; 3] {
        self.coefficients.map(|coefficient| (-0.25 / coefficient.ln()).sqrt())
    }

    /// Computes the variance of the response to a Gaussian filter of `width` local units, relative
    /// to that for white noise.
    pub fn compute_variance_inflation(&self, width: f64, geometry: &FrameGeometry) -> f64 {
        self.compute_derivative_inflation(width, geometry, None)
    }

    /// Like [`Self::compute_variance_inflation`], for the filter's derivative along the grid axis
    /// `derivative_axis`.
    pub fn compute_derivative_inflation(
        &self,
        width: f64,
        geometry: &FrameGeometry,
        derivative_axis: Option<usize>,
    ) -> f64 {
        let widths = geometry.convert_to_voxels(width);
        let compute_term = |coefficients: [f64; 3]| -> f64 {
            let compute_factor = |axis: usize| {
                sum_over_lags(coefficients[axis], |squared_lag| {
                    let exponent = squared_lag / (4.0 * widths[axis].powi(2));
                    let is_derivative = derivative_axis == Some(axis);
                    (-exponent).exp() * if is_derivative { 1.0 - 2.0 * exponent } else { 1.0 }
                })
            };
            (0..3).filter(|&axis| widths[axis] > 0.0).map(compute_factor).product()
        };
        compute_term(self.coefficients)
            + match self.background_error {
                0.0 => 0.0,
                error => error * error * compute_term([BACKGROUND_ERROR_CORRELATION; 3]),
            }
    }

    /// Computes the skewness of the response to a Gaussian filter of `width` local units, relative
    /// to that of the noise. The cumulants are those of a chi-square field, such as speckle, whose
    /// skewness averages out more slowly than that of blurred independent noise.
    pub fn compute_skewness_ratio(&self, width: f64, geometry: &FrameGeometry) -> f64 {
        /// With this blur in voxels, the cumulants along an axis are those of independent voxels.
        const MIN_BLUR_WIDTH: f64 = 0.21;
        let compute_factor = |(width, blur_width): (f64, f64)| {
            let ratio = (width / blur_width.max(MIN_BLUR_WIDTH)).powi(2);
            (1.0 + ratio).powf(0.75) / (1.0 + 0.75 * ratio)
        };
        let axes = geometry.convert_to_voxels(width).into_iter().zip(self.compute_blur_widths());
        axes.map(compute_factor).product()
    }

    /// Computes the standard deviation of the difference between the responses to two Gaussian
    /// filters of unit sum, with `widths` in local units.
    pub fn compute_difference_std(&self, widths: [f64; 2], geometry: &FrameGeometry) -> f64 {
        let compute_covariance = |first_width: f64, second_width: f64| {
            let rms_width = first_width.hypot(second_width) / 2f64.sqrt();
            let compute_kernel_sum =
                |width: f64| sum_over_lags((-0.25 / width.powi(2)).exp(), |_| 1.0);
            let kernel_sums = geometry.convert_to_voxels(rms_width).map(compute_kernel_sum);
            self.compute_variance_inflation(rms_width, geometry)
                / kernel_sums.iter().product::<f64>()
        };
        let [narrow, wide] = widths;
        let variance = compute_covariance(narrow, narrow) + compute_covariance(wide, wide)
            - 2.0 * compute_covariance(narrow, wide);
        variance.max(1e-12).sqrt()
    }
}
