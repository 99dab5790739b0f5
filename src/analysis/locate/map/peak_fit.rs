//! Fits Gaussians to the peaks of a statistical map.

use crate::analysis::locate::GaussianFit;
use crate::analysis::locate::fitting::{Baseline, Decomposition, Gaussian, Refinement};
use crate::analysis::locate::geometry::FrameGeometry;

/// The width from which a fit starts, and the largest width, in local units.
const INITIAL_WIDTH: f64 = 2.0;
const MAX_WIDTH: f64 = 12.0;
/// The z-score that a peak must retain once the Gaussians of higher peaks are subtracted.
const MIN_SCORE: f64 = 3.0;

/// Fits Gaussians on a background of 0 to `values`, whose noise has variance 1 and `correlation`.
/// Returns a fit for each of `peak_indices` that is the nearest peak to a valid Gaussian's center,
/// and within one standard deviation of it. Amplitudes are multiplied by `scale`.
pub fn fit_peaks(
    values: Vec<f32>,
    peak_indices: &[usize],
    correlation: [f64; 3],
    scale: f64,
    geometry: &FrameGeometry,
) -> Vec<Option<GaussianFit>> {
    let build_candidate = |&index: &usize| {
        let center = geometry.coordinates.map_index_to_local(index);
        Gaussian::new_isotropic(
            values[index].into(),
            center,
            INITIAL_WIDTH,
            geometry.dimension_count,
        )
    };
    let candidates: Vec<Gaussian> = peak_indices.iter().map(build_candidate).collect();
    let mut decomposition = Decomposition::new(geometry, values, Baseline::Zero, MAX_WIDTH);
    decomposition.correlation.coefficients = correlation;
    decomposition.add_candidates(
        &candidates,
        MIN_SCORE * decomposition.compute_variance_inflation(INITIAL_WIDTH).sqrt(),
    );
    decomposition.refit_components(Refinement::Structure, 3);

    let mut fits: Vec<Option<GaussianFit>> = vec![None; candidates.len()];
    for component in decomposition.measure_components(scale, |_| 1.0) {
        let gaussian = component.gaussian;
        let nearest = (candidates.iter().enumerate())
            .filter(|(_, peak)| peak.amplitude * gaussian.amplitude > 0.0)
            .map(|(index, peak)| (gaussian.whiten_point(peak.center).length_squared(), index))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((..1.0, index)) = nearest {
            fits[index] = fits[index].or(component.fit);
        }
    }
    fits
}
