//! Weighted samples in single precision, with one array per field so that their loops vectorize.

use std::f32::consts::{LN_2, LOG2_E};

use glam::{DVec3, Vec3};

use super::{Gaussian, SUPPORT_RADIUS};

/// Voxels, or weighted means of blocks of voxels.
pub struct Samples {
    /// The local point to which `coordinates` are relative, which preserves their precision.
    origin: DVec3,
    coordinates: [Vec<f32>; 3],
    /// Each value over its standard deviation under white noise.
    pub standardized_values: Vec<f32>,
    /// The reciprocal of each standard deviation.
    pub inverse_sigmas: Vec<f32>,
}

impl Samples {
    /// Allocates for `capacity` samples near the local point `origin`.
    pub fn with_capacity(origin: DVec3, capacity: usize) -> Self {
        let [x, y, z, standardized_values, inverse_sigmas] =
            std::array::from_fn(|_| Vec::with_capacity(capacity));
        Self { origin, coordinates: [x, y, z], standardized_values, inverse_sigmas }
    }

    #[inline]
    pub fn push(&mut self, point: DVec3, value: f32, inverse_sigma: f32) {
        let offset = (point - self.origin).as_vec3();
        (0..3).for_each(|axis| self.coordinates[axis].push(offset[axis]));
        self.standardized_values.push(value * inverse_sigma);
        self.inverse_sigmas.push(inverse_sigma);
    }

    pub fn len(&self) -> usize {
        self.inverse_sigmas.len()
    }

    pub fn iter_values(&self) -> impl Iterator<Item = f32> {
        let pairs = self.standardized_values.iter().zip(&self.inverse_sigmas);
        pairs.map(|(standardized_value, inverse_sigma)| standardized_value / inverse_sigma)
    }

    /// Computes the constant that fits best to the `standardized` values, one for each sample.
    pub fn regress_constant(&self, standardized: &[f32]) -> f64 {
        let weights = &self.inverse_sigmas;
        compute_dot_product(weights, standardized) / compute_dot_product(weights, weights)
    }

    /// Yields the offset of each sample from the local point `center`.
    fn iter_offsets(&self, center: DVec3) -> impl Iterator<Item = Vec3> {
        let (center, [x, y, z]) = ((center - self.origin).as_vec3(), &self.coordinates);
        x.iter().zip(y).zip(z).map(move |((&x, &y), &z)| Vec3::new(x, y, z) - center)
    }

    /// Yields the offset of each sample from the center of `gaussian`, in standard deviations.
    pub fn iter_whitened_offsets(&self, gaussian: &Gaussian) -> impl Iterator<Item = Vec3> {
        let [x_row, y_row, z_row] = [0, 1, 2].map(|row| gaussian.whitening.row(row).as_vec3());
        self.iter_offsets(gaussian.center).map(move |offset| {
            let y = y_row.y * offset.y + y_row.z * offset.z;
            Vec3::new(x_row.dot(offset), y, z_row.z * offset.z)
        })
    }

    /// Evaluates `gaussian` with an amplitude of 1, over the standard deviation of each sample.
    pub fn compute_profile(&self, gaussian: &Gaussian) -> Vec<f32> {
        (self.iter_whitened_offsets(gaussian).zip(&self.inverse_sigmas))
            .map(|(offset, inverse_sigma)| {
                evaluate_profile(offset.length_squared()) * inverse_sigma
            })
            .collect()
    }

    /// Appends one column per parameter of `gaussian` to `jacobian`: the derivatives of its
    /// standardized values. `profile` is the result of [`Self::compute_profile`].
    pub fn append_derivatives(
        &self,
        gaussian: &Gaussian,
        profile: &[f32],
        jacobian: &mut Vec<f32>,
    ) {
        let iter_terms = || self.iter_offsets(gaussian.center).zip(profile);
        let scaled_whitening = gaussian.whitening * gaussian.amplitude;
        let scaled_precision = gaussian.whitening.transpose() * scaled_whitening;
        jacobian.extend_from_slice(profile);
        for axis in 0..gaussian.dimension_count {
            let slopes = scaled_precision.col(axis).as_vec3();
            jacobian.extend(iter_terms().map(|(offset, value)| value * slopes.dot(offset)));
        }
        if gaussian.is_isotropic {
            let slope = -scaled_whitening.x_axis.x as f32;
            jacobian.extend(
                iter_terms().map(|(offset, value)| value * slope * offset.length_squared()),
            );
            return;
        }
        for &(row, column) in gaussian.get_whitening_entries() {
            let (slopes, axis) = (-scaled_whitening.row(row).as_vec3(), Vec3::AXES[column]);
            jacobian.extend(
                iter_terms().map(|(offset, value)| value * slopes.dot(offset) * axis.dot(offset)),
            );
        }
    }
}

/// Computes `exp(-squared_distance / 2)` to a relative error of about 1e-6. Unlike [`f32::exp`], it
/// vectorizes.
#[inline]
fn evaluate_profile(squared_distance: f32) -> f32 {
    /// Adding this rounds to an integer, which the low bits of the sum then hold.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32;
    /// The Taylor coefficients of `2^x`, from the highest degree.
    const COEFFICIENTS: [f32; 7] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, LN_2, 1.0];
    let exponent = -0.5 * LOG2_E * squared_distance;
    let biased = exponent + ROUNDING_BIAS;
    let fraction = exponent - (biased - ROUNDING_BIAS);
    let mantissa = COEFFICIENTS[1..]
        .iter()
        .fold(COEFFICIENTS[0], |sum, coefficient| sum * fraction + coefficient);
    let bits = mantissa.to_bits().wrapping_add(biased.to_bits() << (f32::MANTISSA_DIGITS - 1));
    if squared_distance <= (SUPPORT_RADIUS * SUPPORT_RADIUS) as f32 {
        f32::from_bits(bits)
    } else {
        0.0
    }
}

/// Computes the inner product of `first` and `second`, which have the same length.
#[inline]
pub fn compute_dot_product(first: &[f32], second: &[f32]) -> f64 {
    first.iter().zip(second).fold(0f32, |sum, (a, b)| sum.algebraic_add(a * b)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profile_matches_the_exponential_function() {
        for squared_distance in (0..=3000).map(|step| step as f32 / 100.0) {
            let expected = (-0.5 * f64::from(squared_distance)).exp();
            let actual = f64::from(evaluate_profile(squared_distance));
            assert!((actual / expected - 1.0).abs() < 2e-6, "{actual} at {squared_distance}");
        }
        assert_eq!([31.0, 1e30, f32::NAN].map(evaluate_profile), [0.0; 3]);
    }
}
