//! The safeguard: cross-validation of the network's estimate against the direct one.

use super::data_term::DataTerm;
use super::operator::compute_dot_product;

/// One in this many measurements is held out.
pub const HOLD_OUT_INTERVAL: usize = 40;
/// The network loses if its excess error exceeds this many standard errors.
const MAX_Z_SCORE: f64 = 3.0;

/// Selects one in [`HOLD_OUT_INTERVAL`] indices, pseudo-randomly.
pub fn is_index_selected(index: usize) -> bool {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = (index as u64 + 1).wrapping_mul(GOLDEN_RATIO);
    ((hash ^ hash >> 29).wrapping_mul(GOLDEN_RATIO) >> 32).is_multiple_of(HOLD_OUT_INTERVAL as u64)
}

/// The index and the square root of the weight of each held-out measurement.
pub struct HeldOutSet(Vec<(usize, f32)>);

impl HeldOutSet {
    /// Selects the measurements of `data` that are `is_held_out`, unless they are the majority.
    pub fn new(data: &DataTerm, is_held_out: impl Fn(usize) -> bool) -> Self {
        let weights = data.weights.iter().copied().enumerate();
        let selected = weights.filter(|&(index, weight)| weight > 0.0 && is_held_out(index));
        let entries: Vec<_> = selected.map(|(index, weight)| (index, weight.sqrt())).collect();
        Self(if 2 * entries.len() < data.count_measurements() { entries } else { Vec::new() })
    }

    pub fn remove_from(&self, data: &DataTerm) -> DataTerm {
        let mut data = data.clone();
        self.0.iter().for_each(|&(index, _)| data.weights[index] = 0.0);
        data
    }

    /// Returns the weighted entries of `residual` that are held out.
    pub fn select_errors(&self, residual: &[f32]) -> Vec<f32> {
        self.0.iter().map(|&(index, scale)| scale * residual[index]).collect()
    }

    /// Returns 1, unless the `network_errors` are significantly larger than the `direct_errors`. Then
    /// returns the weight of the network in the blend with the least error, which is at most the
    /// direct estimate's. No noise level enters.
    pub fn select_network_weight(direct_errors: &[f32], network_errors: &[f32]) -> f64 {
        let pairs = || direct_errors.iter().zip(network_errors);
        let excesses: Vec<f32> =
            pairs().map(|(direct, network)| network * network - direct * direct).collect();
        let sum: f64 = excesses.iter().copied().map(f64::from).sum();
        let variance =
            compute_dot_product(&excesses, &excesses) - sum * sum / excesses.len().max(1) as f64;
        log::debug!("held-out excess error {sum:.3e}, standard error {:.3e}", variance.sqrt());
        if sum <= MAX_Z_SCORE * variance.max(0.0).sqrt() {
            return 1.0;
        }
        let changes: Vec<f32> = pairs().map(|(direct, network)| direct - network).collect();
        (compute_dot_product(direct_errors, &changes) / compute_dot_product(&changes, &changes))
            .clamp(0.0, 1.0)
    }
}
