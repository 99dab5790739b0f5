//! The solver's schedule. `docs/reconstruction.md` defines its terms, and how they were chosen.

use super::prior::{Contrast, NetworkChoice};

/// The denoiser's sigma falls during this fraction of the main phase, and then stays.
const RAMP_FRACTION: f64 = 0.4;
/// The held-out measurements are withheld from all but this many iterations.
const VALIDATED_COUNT: usize = 5;
/// The result is the mean of the final iterations, which have this weight, and of as many before them.
const FINAL_WEIGHT: f64 = 5.0;

/// The denoiser's sigma at the start of the warm-up, and at the start and the end of the main phase,
/// relative to the RMS of the image's detail.
const DETAIL_FACTORS: [f64; 3] = [10.0, 2.2, 0.3];
/// This multiple of the noise level is added in quadrature to the final sigma.
const NOISE_FACTOR: f64 = 1.1;
/// The image's range is at most this many sigmas, which the network's training covers.
const MAX_CONTRAST: f64 = 200.0;
/// The damping for noise-free measurements, relative to the typical eigenvalue.
const BASE_DAMPING: f64 = 0.005;
/// In a short run the dual variable stays as small as if it decayed by this much more per iteration.
const FINITE_RUN_DECAY: f64 = 0.12;

/// The main error of an operator's direct estimate, to which the schedule adapts.
#[derive(Clone, Copy, PartialEq)]
pub enum Artifact {
    Gaps,
    /// A blur, under noise that is white or not.
    Blur {
        is_noise_white: bool,
    },
    /// Copies of the object, from coherent aliasing.
    Ghosts,
    Streaks,
}

/// The parameters of one iteration.
#[derive(Clone, Copy)]
pub struct Iteration {
    /// The position of the denoiser's sigma on a logarithmic scale: -1 at the start of the warm-up, and
    /// from 0 to 1 in the main phase.
    position: f64,
    prior_weight: f64,
    dual_weight: f64,
    pub momentum: f64,
    /// The weight of this iteration's estimate in the running mean.
    pub mean_weight: f64,
    pub network: NetworkChoice,
    /// Whether the held-out measurements are still withheld.
    pub is_before_validation: bool,
}

/// Lists the iterations for an operator with `artifact`.
pub fn list_iterations(artifact: Artifact, is_volume: bool) -> Vec<Iteration> {
    use NetworkChoice::{Draft, Full, Slicewise};
    let (warm_up_count, main_count, prior_weight, dual_weight, momentum) = match artifact {
        Artifact::Gaps => (0, 15, 0.58, 0.86, 0.55),
        Artifact::Blur { is_noise_white: true } if is_volume => (0, 11, 0.225, 0.78, 0.55),
        Artifact::Blur { .. } => (0, 11, 0.45, 0.78, 0.55),
        Artifact::Ghosts => (20, 14, 0.5, 1.0, 0.1),
        Artifact::Streaks => (0, 15, 0.45, 0.85, 0.55),
    };
    // The 2D model keeps edges sharper than the 3D model, and their errors differ.
    let final_networks: &[NetworkChoice] = match artifact {
        Artifact::Blur { .. } => &[Slicewise; 3],
        Artifact::Ghosts => &[Slicewise, Full, Full],
        Artifact::Gaps | Artifact::Streaks => &[Slicewise, Slicewise, Full, Full],
    };
    let base = Iteration {
        position: 0.0,
        prior_weight,
        dual_weight,
        momentum,
        mean_weight: 1.0,
        network: Draft,
        is_before_validation: true,
    };
    // The draft network alone leaves ghosts.
    let full_interval = if is_volume { 3 } else { 2 };
    let warm_up = (0..warm_up_count).map(|index| Iteration {
        position: index as f64 / warm_up_count as f64 - 1.0,
        network: if index % full_interval == 0 { Full } else { Draft },
        ..base
    });
    let final_count = final_networks.len();
    let main_phase = (0..main_count).map(|index: usize| {
        let (final_rank, mean_rank) = (
            index.checked_sub(main_count - final_count),
            index.saturating_sub(main_count - 2 * final_count),
        );
        Iteration {
            position: (index as f64 / (RAMP_FRACTION * main_count as f64)).min(1.0),
            mean_weight: final_rank.map_or(((mean_rank + 1) as f64).recip(), |rank| {
                FINAL_WEIGHT / (FINAL_WEIGHT * (rank + 1) as f64 + final_count as f64)
            }),
            network: final_rank.map_or(Draft, |rank| final_networks[rank]),
            is_before_validation: index + VALIDATED_COUNT < main_count,
            ..base
        }
    });
    let mut iterations: Vec<Iteration> = warm_up.chain(main_phase).collect();
    iterations[0].momentum = 0.0;
    iterations
}

/// The scales of a problem, from which an iteration's sigma and damping follow.
pub struct ProblemScales<'a> {
    pub contrast: &'a Contrast,
    pub noise_sigma: f64,
    pub eigenvalue: f64,
    /// The number of measurements per unknown, up to 1.
    pub measured_fraction: f64,
    pub strength: f64,
}

impl Iteration {
    pub fn compute_denoiser_sigma(&self, scales: &ProblemScales) -> f64 {
        let [warm_up, first, last] =
            DETAIL_FACTORS.map(|factor| factor * scales.contrast.detail_rms);
        let last = last.hypot(NOISE_FACTOR * scales.noise_sigma / scales.eigenvalue.sqrt())
            / scales.strength.sqrt();
        let last = last.max(scales.contrast.range / MAX_CONTRAST);
        let (first, end) =
            (first.max(last), if self.position < 0.0 { warm_up.max(last) } else { last });
        first * (end / first).powf(self.position.abs())
    }

    /// Computes the damping. It is raised where the image is so well measured that more noise would reach
    /// the denoiser than its sigma, because the network would then remove none.
    pub fn compute_damping(&self, scales: &ProblemScales) -> f64 {
        let noise_ratio =
            scales.noise_sigma / scales.eigenvalue.sqrt() / self.compute_denoiser_sigma(scales);
        let min_damping = scales.measured_fraction.sqrt() * noise_ratio
            - (1.0 - self.dual_weight + FINITE_RUN_DECAY);
        ((self.prior_weight * noise_ratio.powi(2)).max(min_damping) + BASE_DAMPING)
            * scales.eigenvalue
            / scales.strength
    }

    /// Computes the factor on the dual variable between this iteration and the `next`.
    pub fn compute_dual_weight(&self, next: &Self, scales: &ProblemScales) -> f64 {
        self.dual_weight * next.compute_denoiser_sigma(scales) / self.compute_denoiser_sigma(scales)
    }
}
