//! Tests the significance of components with a matched filter.

use rayon::prelude::*;

use super::Search;
use crate::analysis::locate::fitting::{Decomposition, Gaussian};
use crate::analysis::locate::image::null_distribution::{StratifiedNull, compute_gamma_quantile};
use crate::analysis::locate::image::scale_space::FILTER_WIDTHS;

/// The radius of a matched filter, in its standard deviations.
const TEMPLATE_RADIUS: f64 = 3.0;
/// Over a component, the frame minus its background must have this fraction of its amplitude.
const MIN_VISIBLE_FRACTION: f64 = 0.3;

impl Search<'_> {
    /// Removes the components that are not significant, and returns their number.
    pub(super) fn remove_insignificant_components(&mut self) -> usize {
        if self.decomposition.components.is_empty() {
            return 0;
        }
        let null = StratifiedNull::estimate(&self.decomposition);
        let is_significant: Vec<bool> = (self.decomposition.components.par_iter())
            .map(|component| self.test_component(&component.gaussian, &null).1)
            .collect();
        self.decomposition.retain_components(&is_significant)
    }

    /// Applies a matched filter for the component `gaussian` to the frame minus the background and
    /// the other components. Returns the z-score, and whether the component is significant.
    pub fn test_component(&self, gaussian: &Gaussian, null: &StratifiedNull) -> (f64, bool) {
        let Decomposition { geometry, corrected, residual, .. } = &self.decomposition;
        // The threshold does not allow for filters that are narrower than the first.
        let width = gaussian.compute_width().max(FILTER_WIDTHS[0]);
        let is_narrow = gaussian.compute_width() < width;
        let template = if is_narrow { gaussian.with_width(width) } else { *gaussian };
        let sign = gaussian.amplitude.signum();
        let mut terms = Vec::new();
        let [mut weight_sum, mut null_signal_sum, mut own_sum, mut visible_sum] = [0.0; 4];
        template.visit_voxels(TEMPLATE_RADIUS, geometry, |index, weight| {
            if residual[index].is_nan() {
                return;
            }
            let own_value = match is_narrow {
                true => gaussian.evaluate(geometry.coordinates.map_index_to_local(index)),
                false => gaussian.amplitude * weight,
            };
            let value = f64::from(residual[index]) + own_value;
            terms.push((sign * weight, value));
            weight_sum += weight;
            null_signal_sum += weight * (f64::from(self.settings.frame.values[index]) - value);
            own_sum += weight * own_value;
            visible_sum += weight * f64::from(corrected[index]);
        });
        if terms.is_empty() {
            return (0.0, false);
        }
        let center_index = geometry.find_nearest_voxel(gaussian.center);
        let sigma = self.noise.compute_sigma(center_index, (null_signal_sum / weight_sum) as f32);
        let distribution = null.get_distribution(sigma);
        let inflation = self.decomposition.compute_variance_inflation(width).sqrt()
            * self.get_clutter_factor(width);
        let (mut sum, mut energy) = (0.0, 0.0);
        for (weight, value) in &mut terms {
            let centered_value = *value / sigma - distribution.mean;
            (sum, energy) =
                (sum + *weight * centered_value / inflation, energy + *weight * *weight);
            *value = centered_value / inflation.max(distribution.std);
        }
        let score = sum / energy.sqrt();
        // Correlation slows the convergence to a normal distribution, which the saddlepoint
        // approximation for independent voxels does not allow for.
        let correlation = &self.decomposition.correlation;
        let skewness = match correlation.coefficients == [0.0; 3] {
            true => 0.0,
            false => distribution.skewness * correlation.compute_skewness_ratio(width, geometry),
        };
        let is_significant = score > compute_gamma_quantile(self.threshold, skewness)
            && visible_sum / own_sum > MIN_VISIBLE_FRACTION
            && distribution.is_significant(&terms, self.threshold);
        (sign * score, is_significant)
    }
}
